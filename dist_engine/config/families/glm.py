"""GLM-4.5 to 4.7, and those that are built like DeepSeek: GLM-4.7-Flash like V3, and GLM-5 like V3.2."""

from msgspec import structs

from dist_engine.config.families.common import Family, MtpHead, gqa_layer, rotary_dim
from dist_engine.config.families.deepseek import (
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    deepseek_v3_experts,
    deepseek_v32_layer,
    layer_by_mlp_type,
)
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec
from dist_engine.errors import Refusal


def _glm4_moe(config: Json, index: int) -> LayerSpec:
    moe = deepseek_v3_experts(config)
    dense = index < config["first_k_dense_replace"]
    return gqa_layer(config, moe=None if dense else moe, rope=read_rope(config, rotary_dim(config)))


def _has_indexer(config: Json, index: int) -> bool:
    """Whether a layer has an indexer, by a list of all layers or else by a period."""
    listed = config.get("indexer_types") or config.get("index_topk_pattern")
    if listed:
        return {"full": True, "F": True, "shared": False, "S": False}[listed[index]]
    # The first `index_skip_topk_offset` layers all have one, and the period counts from the last of those.
    since_offset = max(index - config["index_skip_topk_offset"] + 1, 0)
    period = max(config["index_topk_freq"], 1)
    return since_offset % period == 0


def _glm5(config: Json, index: int) -> LayerSpec:
    layer = deepseek_v32_layer(config, index, interleaved_indexer=True)
    if not _has_indexer(config, 0):
        raise Refusal("config.json has the first layer reuse an earlier layer's top-k indices, and there is none.")
    return layer if _has_indexer(config, index) else structs.replace(layer, indexer=None)


GLM4_MOE = Family(
    model_type="glm4_moe",
    implementation="glm4_moe:Glm4Moe",
    mtp=MtpHead("mtp:Glm4MoeMtp"),
    read_layer=_glm4_moe,
    max_positions=131072,
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
    },
    fixed={"partial_rotary_factor": None},
    extras=lambda config: {"qk_norm": bool(config.get("use_qk_norm"))},
)
GLM4_MOE_LITE = Family(
    model_type="glm4_moe_lite",
    implementation="deepseek:Deepseek",
    mtp=DEEPSEEK_V3.mtp,
    read_layer=layer_by_mlp_type,
    max_positions=202752,
    defaults={
        **DEEPSEEK_V3.defaults,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "rms_norm_eps": 1e-5,
    },
    fixed=DEEPSEEK_V3.fixed,
)
GLM5 = Family(
    model_type="glm_moe_dsa",
    implementation="deepseek:Deepseek",
    mtp=DEEPSEEK_V3.mtp,
    read_layer=_glm5,
    max_positions=202752,
    defaults={
        **DEEPSEEK_V32.defaults,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "rms_norm_eps": 1e-5,
        "index_n_heads": 32,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    },
    fixed=DEEPSEEK_V3.fixed | {"rope_interleave": (True,), "indexer_rope_interleave": (True,)},
)
