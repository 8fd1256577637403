"""MiniMax-M2 to M2.7."""

from msgspec import structs

from dist_engine.config.families.common import Family, gqa_layer, local_experts, rotary_dim
from dist_engine.config.hf_config import Json, not_obeyed, read_rope
from dist_engine.config.model import LayerSpec


def _minimax_m2(config: Json, index: int) -> LayerSpec:
    if (kinds := config.get("attn_type_list")) and kinds[index] != 1:  # 0 is lightning attention
        raise not_obeyed(f"attn_type_list[{index}]", kinds[index])
    # MiniMax's files give `rotary_dim`, which their own code reads and transformers' does not.
    rope = read_rope(config, config.get("rotary_dim") or rotary_dim(config))
    return gqa_layer(config, moe=structs.replace(local_experts(config), scoring="sigmoid"), rope=rope)


_FIXED: Json = {"use_qk_norm": (True,), "qk_norm_type": ("per_layer",), "partial_rotary_factor": None}
_FIXED |= {"scoring_func": ("sigmoid",), "use_routing_bias": (True,), "shared_intermediate_size": (0,)}

MINIMAX_M2 = Family(
    *("minimax_m2", "minimax_m2:MiniMaxM2", _minimax_m2, 196608),
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6},
    fixed=_FIXED,
)
