"""Mistral, Mixtral, Ministral, and the text models of Mistral 3."""

from dataclasses import replace

from dist_engine.config.families.common import Family, MultimodalFamily, gqa_layer, head_dim, mixtral_experts, slides
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec


def _mistral(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, config["sliding_window"] if slides(config, index, default=True) else None)


def _ministral3(config: Json, index: int) -> LayerSpec:
    rope = read_rope(config, head_dim(config), obeyed=("llama_4_scaling_beta",))
    return gqa_layer(config, config.get("sliding_window"), rope=rope)


def _mixtral(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, config.get("sliding_window"), mixtral_experts(config))


_YARN: Json = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}

MISTRAL = Family(
    model_type="mistral",
    implementation="mistral:Mistral",
    read_layer=_mistral,
    max_positions=131072,
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
)
MINISTRAL = replace(MISTRAL, model_type="ministral")
MINISTRAL3 = Family(
    model_type="ministral3",
    implementation="mistral:Mistral",
    read_layer=_ministral3,
    max_positions=262144,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "rope_parameters": _YARN,
    },
)
MISTRAL3 = MultimodalFamily("mistral3", (MISTRAL, MINISTRAL, MINISTRAL3))
MIXTRAL = Family(
    model_type="mixtral",
    implementation="mixtral:Mixtral",
    read_layer=_mixtral,
    max_positions=131072,
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
)
