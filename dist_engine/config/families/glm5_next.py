"""GLM-5.3-Flash, whose layers are mostly KDA, and whose residual is several streams."""

from msgspec import structs

from dist_engine.config.families.common import Family, MtpHead, MultimodalFamily
from dist_engine.config.families.deepseek import deepseek_v32_layer
from dist_engine.config.families.glm import GLM5
from dist_engine.config.hf_config import Json, not_obeyed
from dist_engine.config.model import LayerSpec, ModelSpec, RecurrenceSpec, StreamsSpec
from dist_engine.errors import Refusal

# The keys of the published `linear_attn_config`, and transformers' own for them.
_KDA_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
STREAM_DEFAULTS: Json = {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20}
# No column rotates, so no key about RoPE counts.
_NO_ROPE: Json = {"rope_parameters": {}}


def _respelled(config: Json) -> Json:
    published = config.get("linear_attn_config") or {}
    config = config | _NO_ROPE
    return config | {key: published[name] for name, key in _KDA_KEYS.items() if name in published}


def _kda(config: Json) -> RecurrenceSpec:
    heads = config["linear_num_heads"]
    dim = config["linear_head_dim"]
    taps = config["linear_conv_kernel_dim"]
    bound = config["linear_lower_bound"]
    if min(heads, dim) < 1 or taps < 2 or bound is None:
        raise Refusal("config.json's linear attention needs sizes above 0, two taps or more, and a gate_lower_bound.")
    return RecurrenceSpec(
        kind="kda", key_heads=heads, value_heads=heads, key_dim=dim, value_dim=dim, conv_taps=taps, min_log_decay=bound
    )


def _layer(config: Json, index: int) -> LayerSpec:
    layer = deepseek_v32_layer(config, index, interleaved_indexer=True)
    layer_types = config.get("layer_types")
    is_kda = layer_types[index] == "linear_attention" if layer_types else index % 4 != 3
    if is_kda:
        attention = structs.replace(layer.attention, top_k=None)
        return structs.replace(layer, attention=attention, indexer=None, recurrence=_kda(config))

    indexer_types = config.get("indexer_types")
    if indexer_types and indexer_types[index] != "full":
        raise not_obeyed(f"indexer_types[{index}]", indexer_types[index])
    pool_size = config["index_kpool"]
    if pool_size < 2 or config["index_topk"] % pool_size:
        raise Refusal("config.json's index_kpool must be above 1, and divide index_topk.")
    assert layer.indexer is not None
    indexer = structs.replace(layer.indexer, top_k=config["index_topk"] // pool_size, pool_size=pool_size)
    unfinished_pool = pool_size - 1
    attention = structs.replace(layer.attention, top_k=config["index_topk"] + unfinished_pool)
    return structs.replace(layer, attention=attention, indexer=indexer)


def streams_and_clamp(config: Json) -> Json:
    """The fields of a model with mHC and a clamped SwiGLU."""
    streams = StreamsSpec(
        count=config["hc_mult"], sinkhorn_iterations=config["hc_sinkhorn_iters"], eps=config["hc_eps"]
    )
    if streams.count < 1:
        raise Refusal("config.json's hc_mult must be at least 1.")
    return {"streams": streams, "activation": "clamped_silu"}


def _mtp_head(config: Json, target: ModelSpec) -> ModelSpec:
    """Sparse attention and experts, on one residual stream."""
    sparse_layer = next(layer for layer in target.layers if layer.indexer)
    layer = structs.replace(sparse_layer, moe=target.layers[-1].moe)
    return structs.replace(target, layers=(layer,), streams=None)


TEXT = Family(
    model_type="glm5_next_text",
    implementation="glm5_next:Glm5Next",
    mtp=MtpHead("mtp:DeepseekMtp", _mtp_head),
    supports_lora=False,
    nondeterministic_part="KDA layers",
    read_layer=_layer,
    max_positions=1048576,
    defaults={
        **GLM5.defaults,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "index_kpool": 16,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
        **STREAM_DEFAULTS,
    },
    fixed={
        **GLM5.fixed,
        "hidden_act": ("silu", "swish"),
        "swiglu_limit": (10,),
        "qk_rope_head_dim": (0,),
        "mhc": (True,),
        "mla_use_nope": (True,),
        "index_kpool_compress": (True,),
        "index_kpool_always_select_tail": (True,),
        "index_topk_freq": (1,),
        "index_topk_pattern": (),
    },
    extras=streams_and_clamp,
    respelled=_respelled,
)
GLM5_NEXT = MultimodalFamily("glm5_next", (TEXT,))
