"""DeepSeek-V4: a window and pooled entries under one softmax, several residual streams, and experts in every layer."""

from msgspec import structs

from dist_engine.config.families.common import Family, MtpHead
from dist_engine.config.families.deepseek import deepseek_experts
from dist_engine.config.families.glm5_next import STREAM_DEFAULTS, streams_and_clamp
from dist_engine.config.hf_config import Json, not_obeyed, overridden, read_rope
from dist_engine.config.model import (
    AttentionSpec,
    CompressedAttentionSpec,
    IndexerSpec,
    LayerSpec,
    ModelSpec,
    PoolingSpec,
    Rope,
)
from dist_engine.errors import Refusal

# transformers' names for the three kinds of layer, by the published `compress_ratios`.
_WINDOW_ONLY = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_KIND_BY_RATIO = {0: _WINDOW_ONLY, 4: _SPARSE, 128: _HEAVY}
_POOL_SIZES = {_SPARSE: 4, _HEAVY: 128}


def _respelled(config: Json) -> Json:
    """One spelling for what the published config and transformers' own spell differently."""
    quantization = config.get("quantization_config")
    if quantization and config.get("expert_dtype"):
        quantization = {"expert_dtype": config["expert_dtype"]} | quantization
    return config | {"layer_kinds": _layer_kinds(config), "layer_types": None, "quantization_config": quantization}


def _layer_kinds(config: Json) -> list[str]:
    if config.get("layer_types"):
        return config["layer_types"]
    ratios = config.get("compress_ratios")
    if not ratios:
        return [_SPARSE if index > 2 and index % 2 else _HEAVY for index in range(config["num_hidden_layers"])]
    if not set(ratios) <= _KIND_BY_RATIO.keys():
        raise not_obeyed("compress_ratios", ratios)
    return [_KIND_BY_RATIO[ratio] for ratio in ratios]


def _rope(config: Json, is_pooled: bool) -> Rope:
    """Layers that pool have their own base, and only they are scaled. YaRN changes no magnitude."""
    saved = config.get("rope_parameters") or {}
    if "main" in saved:
        parameters = saved["compress" if is_pooled else "main"]
    elif is_pooled:
        unchanged_magnitude = {"attention_factor": 1.0} if "factor" in saved else {}
        parameters = unchanged_magnitude | saved | {"rope_theta": config["compress_rope_theta"]}
    else:
        parameters = {}
    config = overridden(config, {"rope_parameters": parameters})
    fraction = config.get("partial_rotary_factor")
    dim = int(config["head_dim"] * fraction) if fraction else config.get("qk_rope_head_dim", config["head_dim"] // 8)
    return read_rope(config, dim, interleaved=True)


def _pooling(config: Json, kind: str) -> PoolingSpec | None:
    if kind == _WINDOW_ONLY:
        return None
    size = (config.get("compress_rates") or _POOL_SIZES)[kind]
    if size < 2 or size.bit_count() != 1:
        raise Refusal(f"config.json's compress_rates must be powers of two above 1, and one is {size}.")
    is_sparse = kind == _SPARSE
    indexer_dim = config["index_head_dim"] if is_sparse else 0
    return PoolingSpec(size=size, overlaps=is_sparse, head_dim=config["head_dim"], indexer_dim=indexer_dim)


def _layer_of_kind(config: Json, kind: str, routes_by_token_id: bool) -> LayerSpec:
    heads = config["num_attention_heads"]
    if heads % config["o_groups"] or not config["sliding_window"]:
        raise Refusal("config.json needs a sliding_window, and o_groups that divide num_attention_heads.")
    pooling = _pooling(config, kind)
    rope = _rope(config, is_pooled=pooling is not None)
    indexer = None
    if pooling and pooling.indexer_dim:
        indexer = IndexerSpec(
            num_heads=config["index_n_heads"],
            head_dim=pooling.indexer_dim,
            top_k=config["index_topk"],
            rope=rope,
            pool_size=pooling.size,
            caches_only_pools=True,
        )
        if min(indexer.top_k, indexer.num_heads) < 1 or indexer.head_dim < rope.dim:
            raise Refusal("config.json needs index_topk and index_n_heads above 0, and an index_head_dim for RoPE.")
    compressed = CompressedAttentionSpec(
        q_lora_rank=config["q_lora_rank"],
        output_groups=config["o_groups"],
        output_rank=config["o_lora_rank"],
        pooling=pooling,
    )
    attention = AttentionSpec(
        num_heads=heads,
        num_kv_heads=1,
        head_dim=config["head_dim"],
        scale=config["head_dim"] ** -0.5,
        window=config["sliding_window"],
        sinks=True,
        top_k=indexer.top_k if indexer else None,
        compressed=compressed,
    )
    moe = structs.replace(
        deepseek_experts(config, grouped=False), scoring="sqrt_softplus", by_token_id=routes_by_token_id
    )
    return LayerSpec(attention=attention, rope=rope, intermediate_size=0, moe=moe, indexer=indexer)


def _layer(config: Json, index: int) -> LayerSpec:
    kind = config["layer_kinds"][index]
    if kind not in _KIND_BY_RATIO.values():
        raise not_obeyed(f"layer_types[{index}]", kind)
    mlp_types = config.get("mlp_layer_types")
    routes_by_token_id = mlp_types[index] == "hash_moe" if mlp_types else index < config["num_hash_layers"]
    return _layer_of_kind(config, kind, routes_by_token_id)


def _mtp_head(config: Json, target: ModelSpec) -> ModelSpec:
    """A layer with only the window, on all the residual streams."""
    return structs.replace(target, layers=(_layer_of_kind(config, _WINDOW_ONLY, routes_by_token_id=False),))


DEEPSEEK_V4 = Family(
    model_type="deepseek_v4",
    implementation="deepseek_v4:DeepseekV4",
    mtp=MtpHead("mtp:DeepseekV4Mtp", _mtp_head),
    supports_lora=False,
    nondeterministic_part="compressed attention",
    read_layer=_layer,
    max_positions=1048576,
    defaults={
        **STREAM_DEFAULTS,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rope_theta": 160000.0,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "num_hash_layers": 3,
    },
    fixed={
        "partial_rotary_factor": None,
        "hidden_act": ("silu", "swish"),
        "swiglu_limit": (10,),
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
        "norm_topk_prob": (True,),
        "n_shared_experts": (1,),
        "num_key_value_heads": (1,),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "expert_dtype": ("fp4", "fp8"),
        "compress_rate_csa": (4,),
        "compress_rate_hca": (128,),
    },
    extras=streams_and_clamp,
    respelled=_respelled,
)
