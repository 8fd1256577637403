"""MiniMax-M2 to M2.7."""

from msgspec import structs

from dist_engine.config.families.common import Family, gqa_layer, mixtral_experts, rotary_dim
from dist_engine.config.hf_config import Json, not_obeyed, read_rope
from dist_engine.config.model import LayerSpec


def _minimax_m2(config: Json, index: int) -> LayerSpec:
    attention_types = config.get("attn_type_list")
    if attention_types and attention_types[index] != 1:  # 0 is lightning attention
        raise not_obeyed(f"attn_type_list[{index}]", attention_types[index])
    # MiniMax's files give `rotary_dim`, which their own code reads and transformers' does not.
    rope = read_rope(config, config.get("rotary_dim") or rotary_dim(config))
    return gqa_layer(config, moe=structs.replace(mixtral_experts(config), scoring="sigmoid"), rope=rope)


MINIMAX_M2 = Family(
    model_type="minimax_m2",
    implementation="minimax_m2:MiniMaxM2",
    read_layer=_minimax_m2,
    max_positions=196608,
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6},
    fixed={
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "partial_rotary_factor": None,
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "shared_intermediate_size": (0,),
    },
)
