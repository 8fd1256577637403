"""gpt-oss."""

from msgspec import structs

from dist_engine.config.families.common import Family, gqa_layer, mixtral_experts, slides
from dist_engine.config.hf_config import Json
from dist_engine.config.model import LayerSpec


def _gpt_oss(config: Json, index: int) -> LayerSpec:
    window = config["sliding_window"] if slides(config, index, default=index % 2 == 0) else None
    layer = gqa_layer(config, window, mixtral_experts(config))
    return structs.replace(layer, attention=structs.replace(layer.attention, sinks=True))


_YARN: Json = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}

GPT_OSS = Family(
    model_type="gpt_oss",
    implementation="gpt_oss:GptOss",
    read_layer=_gpt_oss,
    max_positions=131072,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "rope_parameters": _YARN,
    },
    fixed={"swiglu_limit": (7,), "swiglu_alpha": (1.702,)},
)
