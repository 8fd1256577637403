"""Mistral, Mixtral, Ministral, Mistral 4, and the text models of Mistral 3."""

from dataclasses import replace

from msgspec import structs

from dist_engine.config.families.common import Family, MultimodalFamily, gqa_layer, head_dim, mixtral_experts, slides
from dist_engine.config.families.deepseek import deepseek_experts, mla_layer
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec

_QUERY_SCALING = ("llama_4_scaling_beta",)


def _mistral(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, config["sliding_window"] if slides(config, index, default=True) else None)


def _ministral3(config: Json, index: int) -> LayerSpec:
    rope = read_rope(config, head_dim(config), obeyed=_QUERY_SCALING)
    return gqa_layer(config, config.get("sliding_window"), rope=rope)


def _mistral4(config: Json, index: int) -> LayerSpec:
    """DeepSeek's layer, in which YaRN does not scale the scores.

    Mistral's own config says so with `apply_scale: false`. config.json has no such key, so transformers scales them.
    """
    layer = mla_layer(config, index, deepseek_experts(config), config["rope_interleave"], _QUERY_SCALING)
    scale = (config["qk_nope_head_dim"] + layer.rope.dim) ** -0.5
    return structs.replace(layer, attention=structs.replace(layer.attention, scale=scale))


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
MISTRAL4 = Family(
    model_type="mistral4",
    implementation="deepseek:Deepseek",
    read_layer=_mistral4,
    max_positions=1048576,
    defaults={
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "norm_topk_prob": True,
        "rope_interleave": True,
        "rope_parameters": _YARN | {"factor": 128.0, "original_max_position_embeddings": 8192},
    },
    fixed={
        "partial_rotary_factor": None,  # which only repeats qk_rope_head_dim
        "n_group": (1,),  # it scores a group otherwise than DeepSeek's softmax router does
        "mlp_bias": (False,),
    },
)
MISTRAL3 = MultimodalFamily("mistral3", (MISTRAL, MINISTRAL, MINISTRAL3, MISTRAL4))
MIXTRAL = Family(
    model_type="mixtral",
    implementation="mixtral:Mixtral",
    read_layer=_mixtral,
    max_positions=131072,
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
)
