"""Phi-3 and Phi-4."""

from dist_engine.config.families.common import Family, gqa_layer, rotary_dim
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec


def _phi3(config: Json, index: int) -> LayerSpec:
    rope = read_rope(config, rotary_dim(config), renamed={"su": "longrope", "yarn": "longrope"})
    return gqa_layer(config, config.get("sliding_window"), rope=rope)


PHI3 = Family(
    model_type="phi3",
    implementation="phi3:Phi3",
    read_layer=_phi3,
    max_positions=4096,
    defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    fixed={"partial_rotary_factor": None},
)
