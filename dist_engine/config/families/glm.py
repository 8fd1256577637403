"""GLM-4.5 to 4.7, and GLM-5, which is built like DeepSeek-V3.2."""

from msgspec import structs

from dist_engine.config.families.common import Family, gqa_layer, rotary_dim
from dist_engine.config.families.deepseek import DEEPSEEK_V3, DEEPSEEK_V32, deepseek_experts, sparse_layer
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec
from dist_engine.errors import Refusal


def _glm4_moe(config: Json, index: int) -> LayerSpec:
    moe = structs.replace(deepseek_experts(config), scoring="sigmoid")
    dense = index < config["first_k_dense_replace"]
    return gqa_layer(config, moe=None if dense else moe, rope=read_rope(config, rotary_dim(config)))


def _has_indexer(config: Json, index: int) -> bool:
    if listed := config.get("indexer_types") or config.get("index_topk_pattern"):
        return {"full": True, "F": True, "shared": False, "S": False}[listed[index]]
    return max(index - config["index_skip_topk_offset"] + 1, 0) % max(config["index_topk_freq"], 1) == 0


def _glm5(config: Json, index: int) -> LayerSpec:
    layer = sparse_layer(config, index, interleaved_indexer=True)
    if not _has_indexer(config, 0):
        raise Refusal("config.json has the first layer reuse an earlier layer's picks, and there is none.")
    return layer if _has_indexer(config, index) else structs.replace(layer, indexer=None)


_DEFAULTS: Json = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
_DEFAULTS |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.0}
_DEFAULTS |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True}

GLM4_MOE = Family(
    *("glm4_moe", "glm4_moe:Glm4Moe", _glm4_moe, 131072, _DEFAULTS),
    fixed={"partial_rotary_factor": None},
    extras=lambda config: {"qk_norm": bool(config.get("use_qk_norm"))},
)

_GLM5: Json = DEEPSEEK_V32.defaults | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
_GLM5 |= {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
_GLM5 |= {"index_n_heads": 32, "index_topk_freq": 1, "index_skip_topk_offset": 2}

GLM5 = Family(
    *("glm_moe_dsa", "deepseek:Deepseek", _glm5, 202752, _GLM5),
    fixed=DEEPSEEK_V3.fixed | {"rope_interleave": (True,), "indexer_rope_interleave": (True,)},
)
