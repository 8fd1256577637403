"""Reads a config.json into a `ModelSpec`. A family is its defaults and its differences from Llama.

transformers' config classes would do this, but they import torch, which would hold back every rank's
start by seconds. A test compares the defaults here with theirs.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from dist_engine.config.model import MLASpec, ModelSpec, MoESpec, Rope
from dist_engine.config.quantization import read_quantization
from dist_engine.errors import Refusal, quote

Json = dict[str, Any]

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu"}
ACTIVATIONS["gelu_pytorch_tanh"] = "gelu_tanh"
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
}
COMMON: Json = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu", "tie_word_embeddings": False}


def _rope(config: Json, dim: int, interleaved: bool = False, renamed: Json | None = None) -> Rope:
    scaling: Json = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    kind = (renamed or {}).get(kind, kind)
    if kind not in ROPE_KEYS:
        raise Refusal(f"RoPE type {kind!r} is not supported.", f"Supported types: {', '.join(ROPE_KEYS)}.")
    if missing := [key for key in ROPE_KEYS[kind] if key not in scaling]:
        raise Refusal(f"RoPE type {kind!r} needs {', '.join(missing)} in config.json.")
    original, longest = "original_max_position_embeddings", config["max_position_embeddings"]
    scaling[original] = config.get(original) or scaling.get(original) or longest
    scaling["factor"] = scaling.get("factor") or longest / scaling[original]
    return Rope(kind, scaling.get("rope_theta") or config["rope_theta"], dim, interleaved, scaling)


def _head_dim(config: Json) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _llama(config: Json) -> Json:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": config.get("mlp_bias", False)}


def _mistral(config: Json) -> Json:
    return {"windows": (config.get("sliding_window"),) * config["num_hidden_layers"]}


def _qwen2(config: Json) -> Json:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    layers, types = range(config["num_hidden_layers"]), config.get("layer_types")
    slides = [types[n] == "sliding_attention" if types else n >= config["max_window_layers"] for n in layers]
    return {"qkv_bias": True, "windows": tuple(window if slide else None for slide in slides)}


def _qwen3(config: Json) -> Json:
    return _qwen2(config) | _llama(config) | {"qk_norm": True, "mlp_bias": False}


def _phi3(config: Json) -> Json:
    scaling: Json = config.get("rope_scaling") or config.get("rope_parameters") or {}
    share = scaling.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1.0
    rope = _rope(config, int(_head_dim(config) * share), renamed={"su": "longrope", "yarn": "longrope"})
    return _mistral(config) | {"rope": rope}


def _experts_everywhere(config: Json) -> MoESpec:
    return MoESpec(
        count=config["num_local_experts"],
        active=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=tuple(range(config["num_hidden_layers"])),
        normalize=True,
    )


def _mixtral(config: Json) -> Json:
    return _mistral(config) | {"experts": _experts_everywhere(config)}


def _granite_moe(config: Json) -> Json:
    return _llama(config) | {
        "experts": _experts_everywhere(config),
        "attention_scale": config.get("attention_multiplier", 1.0),
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "logits_scale": 1 / config.get("logits_scaling", 1.0),
    }


def _qwen3_moe(config: Json) -> Json:
    dense, every = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
    experts = MoESpec(
        count=config.get("num_local_experts") or config["num_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=tuple(n for n in range(config["num_hidden_layers"]) if n not in dense and (n + 1) % every == 0),
        normalize=config.get("norm_topk_prob", False),
    )
    return _qwen3(config | {"max_window_layers": 0, "layer_types": None}) | {"experts": experts}


def _deepseek(config: Json, interleaved: bool, grouped: bool, **routing: Any) -> Json:
    latent = MLASpec(config["q_lora_rank"], config["kv_lora_rank"], config["qk_nope_head_dim"], config["v_head_dim"])
    rope = _rope(config, config["qk_rope_head_dim"], interleaved)
    scale = (latent.plain_dim + rope.dim) ** -0.5
    if rope.kind != "default" and rope.scaling["factor"] > 1:
        scale *= (0.1 * (rope.scaling.get("mscale_all_dim") or 0) * math.log(rope.scaling["factor"]) + 1) ** 2
    experts = MoESpec(
        count=config["n_routed_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        shared_width=config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
        layers=tuple(range(config["first_k_dense_replace"], config["num_hidden_layers"])),
        scale=config["routed_scaling_factor"],
        groups=config["n_group"] if grouped else 1,
        active_groups=config["topk_group"] if grouped else 1,
        float32_router=True,
        **routing,
    )
    cached = {"num_kv_heads": 1, "head_dim": latent.kv_rank + rope.dim}
    return _llama(config) | cached | {"latent": latent, "rope": rope, "attention_scale": scale, "experts": experts}


def _deepseek_v2(config: Json) -> Json:
    method = config.get("topk_method", "greedy")
    if method not in ("greedy", "group_limited_greedy"):
        raise Refusal(f"topk_method {method!r} is not supported for DeepSeek-V2.")
    return _deepseek(config, interleaved=True, grouped=method != "greedy", normalize=False)


def _deepseek_v3(config: Json) -> Json:
    routing = {"normalize": config["norm_topk_prob"], "scoring": "sigmoid"}
    return _deepseek(config, config["rope_interleave"], grouped=True, **routing) | {"mlp_bias": False}


class Family(NamedTuple):
    model_type: str
    differences: Callable[[Json], Json]
    defaults: Json


def _family(model_type: str, differences: Callable[[Json], Json], longest: int, **defaults: Any) -> Family:
    return Family(model_type, differences, COMMON | {"max_position_embeddings": longest} | defaults)


_QWEN: Json = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEEPSEEK: Json = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_DEEPSEEK_V2: Json = {"n_shared_experts": 2, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0}
_DEEPSEEK_V3: Json = {"n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
_DEEPSEEK_V3 |= {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "rope_interleave": True}

FAMILIES = {
    "LlamaForCausalLM": _family("llama", _llama, 2048),
    "MistralForCausalLM": _family("mistral", _mistral, 131072, num_key_value_heads=8, sliding_window=4096),
    "Qwen2ForCausalLM": _family("qwen2", _qwen2, 32768, **_QWEN),
    "Qwen3ForCausalLM": _family("qwen3", _qwen3, 32768, head_dim=128, **_QWEN),
    "Phi3ForCausalLM": _family("phi3", _phi3, 4096, rms_norm_eps=1e-5, original_max_position_embeddings=4096),
    "MixtralForCausalLM": _family(
        "mixtral", _mixtral, 131072, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6
    ),
    "GraniteMoeForCausalLM": _family("granitemoe", _granite_moe, 2048),
    "Qwen3MoeForCausalLM": _family("qwen3_moe", _qwen3_moe, 32768, num_key_value_heads=4, sliding_window=4096),
    "DeepseekV2ForCausalLM": _family("deepseek_v2", _deepseek_v2, 2048, v_head_dim=128, **_DEEPSEEK, **_DEEPSEEK_V2),
    "DeepseekV3ForCausalLM": _family("deepseek_v3", _deepseek_v3, 4096, v_head_dim=128, **_DEEPSEEK, **_DEEPSEEK_V3),
}


def describe(config: Json) -> ModelSpec:
    """The model that a config.json describes, or a refusal that names what is not supported."""
    try:
        architecture = _architecture(config)
        # The round trip checks every value's type, which constructing a struct does not.
        spec = msgspec.convert(msgspec.to_builtins(_fields(architecture, config)), ModelSpec)
    except Refusal:
        raise
    except KeyError as error:
        raise Refusal(f"config.json lacks the key {error}.") from None
    except (
        TypeError,
        ValueError,
        ArithmeticError,
        AttributeError,
        IndexError,
        re.error,
        msgspec.ValidationError,
    ) as error:
        raise Refusal(f"config.json holds a value that cannot be used: {quote(error)}") from None
    if min(spec.num_layers, spec.num_heads, spec.num_kv_heads, spec.vocab_size, spec.hidden_size) < 1:
        raise Refusal("config.json gives a count of layers, heads, ids or columns that is below 1.")
    if spec.num_heads % spec.num_kv_heads:
        raise Refusal(f"config.json has {spec.num_heads} query heads, no multiple of its {spec.num_kv_heads} KV heads.")
    return spec


def _architecture(config: Json) -> str:
    by_type = [name for name, family in FAMILIES.items() if family.model_type == config.get("model_type")]
    named = config.get("architectures") or by_type
    for name in named:
        if name in FAMILIES:
            return name
    seen = ", ".join(named) or config.get("model_type")
    raise Refusal(f"Architecture {seen} is not supported.", f"Supported architectures: {', '.join(FAMILIES)}.")


def _fields(architecture: str, config: Json) -> Json:
    family = FAMILIES[architecture]
    config = family.defaults | config
    if config["hidden_act"] not in ACTIVATIONS:
        raise Refusal(f"Activation {config['hidden_act']!r} is not supported.", f"Supported: {', '.join(ACTIVATIONS)}.")
    own = family.differences(config)
    rope = own.get("rope") or _rope(config, _head_dim(config))
    longest = config["max_position_embeddings"]
    if rope.kind == "yarn":
        longest = max(longest, int(rope.scaling["original_max_position_embeddings"] * rope.scaling["factor"]))
    elif rope.kind == "linear":
        longest = int(longest * rope.scaling["factor"])
    return {
        "architecture": architecture,
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        "head_dim": _head_dim(config),
        "attention_scale": _head_dim(config) ** -0.5,
        "windows": (None,) * config["num_hidden_layers"],
        "norm_eps": config["rms_norm_eps"],
        "activation": ACTIVATIONS[config["hidden_act"]],
        "rope": rope,
        "max_len": longest,
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        "fp8": read_quantization(config.get("quantization_config")),
        "tied_embeddings": config["tie_word_embeddings"],
    } | own
