"""Mistral and Mixtral."""

from dist_engine.config.families.common import Family, gqa_layer, local_experts, slides
from dist_engine.config.hf_config import Json
from dist_engine.config.model import LayerSpec


def _mistral(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, config["sliding_window"] if slides(config, index, True) else None)


def _mixtral(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, config.get("sliding_window"), local_experts(config))


MISTRAL = Family("mistral", "mistral:Mistral", _mistral, 131072, {"num_key_value_heads": 8, "sliding_window": 4096})
MIXTRAL = Family(
    *("mixtral", "mixtral:Mixtral", _mixtral, 131072),
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
)
