"""Reads a config.json into a `ModelSpec`. A family is its model class, its defaults and how its keys describe a layer.

transformers' config classes would do this, but they import torch, which would hold back every rank's
start by seconds. A test compares the defaults here with theirs.
"""

import re

import msgspec

from dist_engine.config.families import (
    deepseek,
    deepseek_v4,
    gemma,
    glm,
    glm5_next,
    gpt_oss,
    granite,
    llama,
    minimax,
    mistral,
    nemotron,
    phi,
    qwen,
    qwen3_5,
    qwen4_exp,
)
from dist_engine.config.families.common import Family, MultimodalFamily
from dist_engine.config.hf_config import Json, longest_context, overridden, refuse_unread_keys, text_model
from dist_engine.config.model import ModelSpec
from dist_engine.config.quantization_config import read_quantization
from dist_engine.errors import Refusal, quote

FAMILIES: dict[str, Family | MultimodalFamily] = {
    "DeepseekV2ForCausalLM": deepseek.DEEPSEEK_V2,
    "DeepseekV3ForCausalLM": deepseek.DEEPSEEK_V3,
    "DeepseekV32ForCausalLM": deepseek.DEEPSEEK_V32,
    "DeepseekV4ForCausalLM": deepseek_v4.DEEPSEEK_V4,
    "Gemma3ForCausalLM": gemma.GEMMA3_TEXT,
    "Gemma3ForConditionalGeneration": gemma.GEMMA3,
    "Gemma4ForCausalLM": gemma.GEMMA4_TEXT,
    "Gemma4ForConditionalGeneration": gemma.GEMMA4,
    "Gemma4UnifiedForCausalLM": gemma.GEMMA4_UNIFIED_TEXT,
    "Gemma4UnifiedForConditionalGeneration": gemma.GEMMA4_UNIFIED,
    "Glm4MoeForCausalLM": glm.GLM4_MOE,
    "Glm4MoeLiteForCausalLM": glm.GLM4_MOE_LITE,
    "Glm5NextForConditionalGeneration": glm5_next.GLM5_NEXT,
    "GlmMoeDsaForCausalLM": glm.GLM5,
    "GptOssForCausalLM": gpt_oss.GPT_OSS,
    "GraniteForCausalLM": granite.GRANITE,
    "GraniteMoeForCausalLM": granite.GRANITE_MOE,
    "GraniteMoeHybridForCausalLM": granite.GRANITE4,
    "Idefics3ForConditionalGeneration": llama.IDEFICS3,
    "KimiK25ForConditionalGeneration": deepseek.KIMI_K25,
    "Kimi_K25ForConditionalGeneration": deepseek.KIMI_K25,  # as transformers saves it
    "LlamaForCausalLM": llama.LLAMA,
    "MiniMaxM2ForCausalLM": minimax.MINIMAX_M2,
    "MinistralForCausalLM": mistral.MINISTRAL,
    "Ministral3ForCausalLM": mistral.MINISTRAL3,
    "Mistral3ForConditionalGeneration": mistral.MISTRAL3,
    "Mistral4ForCausalLM": mistral.MISTRAL4,
    "MistralForCausalLM": mistral.MISTRAL,
    "MixtralForCausalLM": mistral.MIXTRAL,
    "NemotronHForCausalLM": nemotron.NEMOTRON_H,
    "Phi3ForCausalLM": phi.PHI3,
    "Qwen2ForCausalLM": qwen.QWEN2,
    "Qwen2MoeForCausalLM": qwen.QWEN2_MOE,
    "Qwen3ForCausalLM": qwen.QWEN3,
    "Qwen3MoeForCausalLM": qwen.QWEN3_MOE,
    "Qwen3NextForCausalLM": qwen3_5.QWEN3_NEXT,
    "Qwen3_5ForCausalLM": qwen3_5.TEXT,
    "Qwen3_5ForConditionalGeneration": qwen3_5.QWEN3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5.MOE_TEXT,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.QWEN3_5_MOE,
    "Qwen3VLForConditionalGeneration": qwen.QWEN3_VL,
    "Qwen3VLMoeForConditionalGeneration": qwen.QWEN3_VL_MOE,
    "Qwen4ExpForCausalLM": qwen4_exp.TEXT,
    "Qwen4ExpForConditionalGeneration": qwen4_exp.QWEN4_EXP,
}

# config.json's names for the activations, and ours.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_COMMON_DEFAULTS: Json = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu", "tie_word_embeddings": False}


def describe(config: Json, overrides: Json | None = None) -> ModelSpec:
    """The model that a config.json describes, or a refusal that names what is not supported."""
    try:
        spec = _read(config, overrides or {})
    except Refusal:
        raise
    except KeyError as error:
        raise Refusal(f"config.json lacks the key {error}.") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError, re.error, msgspec.DecodeError) as error:
        raise Refusal(f"config.json holds a value that cannot be used: {quote(error)}") from None
    if min(spec.num_heads, spec.num_kv_heads, spec.vocab_size, spec.hidden_size) < 1:
        raise Refusal("config.json gives a count of heads, ids or columns that is below 1.")
    for layer in spec.layers:
        heads = layer.attention.num_heads
        kv_heads = layer.attention.num_kv_heads
        if heads % kv_heads:
            raise Refusal(f"config.json has {heads} query heads, no multiple of its {kv_heads} KV heads.")
    return spec


def _architecture(config: Json) -> str:
    """The key in `FAMILIES`: from `architectures`, or without that from `model_type`."""
    by_type = [name for name, family in FAMILIES.items() if family.model_type == config.get("model_type")]
    named = config.get("architectures") or by_type
    for name in named:
        if name in FAMILIES:
            return name
    seen = ", ".join(named) or config.get("model_type")
    raise Refusal(f"Architecture {seen} is not supported.", f"Supported architectures: {', '.join(FAMILIES)}.")


def _is_multimodal(saved: Json, architecture: str) -> bool:
    return isinstance(FAMILIES[architecture], MultimodalFamily) or bool(saved.get("text_config"))


def read_family(saved: Json, overrides: Json) -> tuple[Family, Json]:
    """The text model's family, and its config as that family reads it: overridden, with defaults, and respelled."""
    architecture = _architecture(saved | overrides)
    family = FAMILIES[architecture]
    config = text_model(saved, overrides) if _is_multimodal(saved, architecture) else overridden(saved, overrides)
    if isinstance(family, MultimodalFamily):
        text_config = saved["text_config"] | (overrides.get("text_config") or {})
        family = family.text_family(text_config.get("model_type"))
    config = _COMMON_DEFAULTS | {"max_position_embeddings": family.max_positions} | family.defaults | config
    return family, family.respelled(config)


def _read(saved: Json, overrides: Json) -> ModelSpec:
    architecture = _architecture(saved | overrides)
    family, config = read_family(saved, overrides)
    activation = config[family.activation_key]
    if activation not in ACTIVATIONS:
        raise Refusal(f"Activation {activation!r} is not supported.", f"Supported: {', '.join(ACTIVATIONS)}.")
    layers = tuple(family.read_layer(config, index) for index in range(config["num_hidden_layers"]))
    if not layers:
        raise Refusal("config.json gives a count of layers that is below 1.")
    if not any(layer.attends for layer in layers):
        raise Refusal("config.json gives no layer full attention, and at least one needs it.")
    refuse_unread_keys(config, layers, {"partial_rotary_factor": (1,)} | family.fixed)
    fields = {
        "architecture": architecture,
        "implementation": family.implementation,
        "multimodal": _is_multimodal(saved, architecture),
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "layers": layers,
        "norm_eps": config["rms_norm_eps"],
        "activation": ACTIVATIONS[activation],
        "max_len": longest_context(config, layers[0].rope),
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        "tied_embeddings": config["tie_word_embeddings"],
        "attention_bias": config.get("attention_bias") or False,
        "mlp_bias": config.get("mlp_bias") or False,
        "quantization": read_quantization(config.get("quantization_config")),
    }
    # The round trip checks every value's type, which constructing a struct does not.
    return msgspec.convert(msgspec.to_builtins(fields | family.extras(config)), ModelSpec)
