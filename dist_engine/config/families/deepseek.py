"""DeepSeek-V2, V3, R1 and V3.2, and Kimi K2 to K2.7, whose text model is DeepSeek-V3."""

import math

from msgspec import structs

from dist_engine.config.families.common import Family, MtpHead, MultimodalFamily
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import AttentionSpec, IndexerSpec, LayerSpec, MLASpec, MoESpec, Rope
from dist_engine.errors import Refusal


def deepseek_experts(config: Json, grouped: bool = True) -> MoESpec:
    """Experts under the keys that DeepSeek introduced. If `grouped`, a token's come from its best groups."""
    return MoESpec(
        count=config["n_routed_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        normalize=config.get("norm_topk_prob", False),
        shared_width=config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
        scale=config["routed_scaling_factor"],
        groups=config["n_group"] if grouped else 1,
        active_groups=config["topk_group"] if grouped else 1,
    )


def _yarn_mscale(rope: Rope, key: str, default: float) -> float:
    """YaRN's factor on magnitudes, as DeepSeek's own code computes it from `mscale` or `mscale_all_dim`."""
    weight = rope.scaling.get(key)
    if weight is None:
        weight = default
    return 1 + 0.1 * weight * math.log(max(rope.scaling["factor"], 1))


def mla_layer(config: Json, index: int, moe: MoESpec, interleaved: bool, obeyed: tuple[str, ...] = ()) -> LayerSpec:
    """`obeyed` is as for `read_rope`."""
    mla = MLASpec(
        q_lora_rank=config["q_lora_rank"],
        kv_lora_rank=config["kv_lora_rank"],
        nope_dim=config["qk_nope_head_dim"],
        value_dim=config["v_head_dim"],
    )
    rope = read_rope(config, config["qk_rope_head_dim"], interleaved, obeyed=obeyed)
    scale = (mla.nope_dim + rope.dim) ** -0.5
    if rope.kind != "default":
        mscale_all_dim = _yarn_mscale(rope, "mscale_all_dim", default=0.0)
        scale *= mscale_all_dim**2
        if rope.kind == "yarn" and not rope.scaling.get("attention_factor"):
            # transformers would ignore either key where the other is absent.
            rope.scaling["attention_factor"] = _yarn_mscale(rope, "mscale", default=1.0) / mscale_all_dim
    attention = AttentionSpec(
        num_heads=config["num_attention_heads"],
        num_kv_heads=1,
        head_dim=mla.kv_lora_rank + rope.dim,
        scale=scale,
        mla=mla,
    )
    return LayerSpec(
        attention=attention,
        rope=rope,
        intermediate_size=config["intermediate_size"],
        moe=moe if index >= config["first_k_dense_replace"] else None,
    )


def _deepseek_v2(config: Json, index: int) -> LayerSpec:
    grouped = config.get("topk_method") == "group_limited_greedy"
    return mla_layer(config, index, deepseek_experts(config, grouped), interleaved=True)


def deepseek_v3_experts(config: Json) -> MoESpec:
    return structs.replace(deepseek_experts(config), scoring="sigmoid")


def _deepseek_v3(config: Json, index: int) -> LayerSpec:
    return mla_layer(config, index, deepseek_v3_experts(config), interleaved=config["rope_interleave"])


def layer_by_mlp_type(config: Json, index: int) -> LayerSpec:
    """V3's layer, for a family whose `mlp_layer_types` outrank `first_k_dense_replace`."""
    layer = _deepseek_v3(config, index)
    mlp_types = config.get("mlp_layer_types")
    if not mlp_types:
        return layer
    return structs.replace(layer, moe=deepseek_v3_experts(config) if mlp_types[index] == "sparse" else None)


def deepseek_v32_layer(config: Json, index: int, interleaved_indexer: bool = False) -> LayerSpec:
    """V3's layer with sparse attention, and an indexer."""
    top_k = config["index_topk"]
    heads = config["index_n_heads"]
    dim = config["index_head_dim"]
    if min(top_k, heads) < 1 or dim < config["qk_rope_head_dim"] or not config["q_lora_rank"]:
        raise Refusal(
            "config.json describes no usable indexer. It needs index_topk, index_n_heads and q_lora_rank of "
            "at least 1, and an index_head_dim of at least qk_rope_head_dim."
        )
    layer = layer_by_mlp_type(config, index)
    # The scale is 1, since a positive factor on all scores does not change the top k.
    rope = structs.replace(layer.rope, interleaved=interleaved_indexer)
    indexer = IndexerSpec(num_heads=heads, head_dim=dim, top_k=top_k, rope=rope)
    return structs.replace(layer, attention=structs.replace(layer.attention, top_k=top_k), indexer=indexer)


_V2_DEFAULTS: Json = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_shared_experts": 2,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 1.0,
}
_V3_DEFAULTS: Json = {
    **_V2_DEFAULTS,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "rope_interleave": True,
}

_MTP = MtpHead("mtp:DeepseekMtp")

DEEPSEEK_V2 = Family(
    model_type="deepseek_v2",
    implementation="deepseek:Deepseek",
    mtp=_MTP,
    read_layer=_deepseek_v2,
    max_positions=2048,
    defaults=_V2_DEFAULTS,
    fixed={
        "topk_method": ("greedy", "group_limited_greedy"),
        "scoring_func": ("softmax",),
        "norm_topk_prob": (False,),
    },
)
DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    implementation="deepseek:Deepseek",
    mtp=_MTP,
    read_layer=_deepseek_v3,
    max_positions=4096,
    defaults=_V3_DEFAULTS,
    fixed={"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",), "mlp_bias": (False,)},
)
DEEPSEEK_V32 = Family(
    model_type="deepseek_v32",
    implementation="deepseek:Deepseek",
    mtp=_MTP,
    read_layer=deepseek_v32_layer,
    max_positions=163840,
    defaults=_V3_DEFAULTS | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64},
    fixed={
        **DEEPSEEK_V3.fixed,
        "rope_interleave": (True,),
        "indexer_rope_interleave": (False,),
        "index_topk_freq": (1,),
        "index_topk_pattern": (),
        "indexer_types": (),
    },
)
KIMI_K25 = MultimodalFamily("kimi_k25", (DEEPSEEK_V3,), text_alias="kimi_k2")
