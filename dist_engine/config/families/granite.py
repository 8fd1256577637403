"""Granite."""

from dist_engine.config.families.common import Family, gqa_layer, local_experts
from dist_engine.config.hf_config import Json
from dist_engine.config.model import LayerSpec


def _granite_moe(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, moe=local_experts(config), scale=config.get("attention_multiplier", 1.0))


def _multipliers(config: Json) -> Json:
    return {
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "logits_scale": 1 / config.get("logits_scaling", 1.0),
    }


GRANITE_MOE = Family("granitemoe", "granite:GraniteMoe", _granite_moe, 2048, extras=_multipliers)
