"""Granite 3, and the sizes of Granite 4 that have attention in every layer."""

from msgspec import structs

from dist_engine.config.families.common import Family, gqa_layer, head_dim, mixtral_experts
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec
from dist_engine.errors import Refusal


def _granite(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, scale=config.get("attention_multiplier", 1.0))


def _granite_moe(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, moe=mixtral_experts(config), scale=config.get("attention_multiplier", 1.0))


def _granite4(config: Json, index: int) -> LayerSpec:
    layer_types = config.get("layer_types") or config.get("layers_block_type")
    if not layer_types or layer_types[index] in ("mamba", "linear_attention"):
        raise Refusal(
            f"Layer {index} of this Granite 4 model is a Mamba layer, and Mamba is not supported.",
            "Use a size with attention in every layer, such as granite-4.0-micro: those have no 'h' in their name.",
        )
    if config.get("position_embedding_type") != "rope":  # no positions at all, which is RoPE on no columns
        config = config | {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.0}}
    rope = read_rope(config, head_dim(config))
    moe = mixtral_experts(config) if config["num_local_experts"] else None
    layer = gqa_layer(config, moe=moe, rope=rope, scale=config.get("attention_multiplier", 1.0))
    return structs.replace(layer, intermediate_size=config["shared_intermediate_size"])


def _multipliers(config: Json) -> Json:
    return {
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "logits_scale": 1 / config.get("logits_scaling", 1.0),
    }


GRANITE = Family(
    model_type="granite",
    implementation="granite:Granite",
    read_layer=_granite,
    max_positions=2048,
    extras=_multipliers,
)
GRANITE_MOE = Family(
    model_type="granitemoe",
    implementation="granite:GraniteMoe",
    read_layer=_granite_moe,
    max_positions=2048,
    extras=_multipliers,
)
GRANITE4 = Family(
    model_type="granitemoehybrid",
    implementation="granite:Granite4",
    read_layer=_granite4,
    max_positions=2048,
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024},
    extras=_multipliers,
)
