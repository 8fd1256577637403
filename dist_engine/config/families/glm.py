"""GLM-4.5 to 4.7."""

from msgspec import structs

from dist_engine.config.families.common import Family, gqa_layer, rotary_dim
from dist_engine.config.families.deepseek import deepseek_experts
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec


def _glm4_moe(config: Json, index: int) -> LayerSpec:
    moe = structs.replace(deepseek_experts(config), scoring="sigmoid")
    dense = index < config["first_k_dense_replace"]
    return gqa_layer(config, moe=None if dense else moe, rope=read_rope(config, rotary_dim(config)))


_DEFAULTS: Json = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
_DEFAULTS |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.0}
_DEFAULTS |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True}

GLM4_MOE = Family(
    *("glm4_moe", "glm4_moe:Glm4Moe", _glm4_moe, 131072, _DEFAULTS),
    fixed={"partial_rotary_factor": None},
    extras=lambda config: {"qk_norm": bool(config.get("use_qk_norm"))},
)
