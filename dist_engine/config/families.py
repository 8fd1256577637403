"""Reads a config.json into a `ModelSpec`. A family is its model class, its defaults and how its keys describe a layer.

transformers' config classes would do this, but they import torch, which would hold back every rank's
start by seconds. A test compares the defaults here with theirs.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import structs

from dist_engine.config.hf_config import Json, longest_context, overridden, read_rope, refuse_unread_keys
from dist_engine.config.model import AttentionSpec, LayerSpec, MLASpec, ModelSpec, MoESpec, Rope
from dist_engine.config.quantization import read_quantization
from dist_engine.errors import Refusal, quote

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu"}
ACTIVATIONS["gelu_pytorch_tanh"] = "gelu_tanh"
COMMON: Json = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu", "tie_word_embeddings": False}


def _head_dim(config: Json) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _layer(
    config: Json,
    window: int | None = None,
    moe: MoESpec | None = None,
    rope: Rope | None = None,
    scale: float | None = None,
) -> LayerSpec:
    heads, dim = config["num_attention_heads"], _head_dim(config)
    attention = AttentionSpec(
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=dim,
        scale=dim**-0.5 if scale is None else scale,
        window=window,
    )
    rope = rope or read_rope(config, dim)
    return LayerSpec(attention=attention, rope=rope, intermediate_size=config["intermediate_size"], moe=moe)


def _slides(config: Json, index: int, default: bool) -> bool:
    types = config.get("layer_types")
    return types[index] == "sliding_attention" if types else default


def _llama(config: Json, index: int) -> LayerSpec:
    return _layer(config)


def _mistral(config: Json, index: int) -> LayerSpec:
    return _layer(config, config["sliding_window"] if _slides(config, index, True) else None)


def _qwen(config: Json, index: int) -> LayerSpec:
    slides = config.get("use_sliding_window") and _slides(config, index, index >= config["max_window_layers"])
    return _layer(config, config["sliding_window"] if slides else None)


def _phi3(config: Json, index: int) -> LayerSpec:
    dim = int(_head_dim(config) * (config.get("partial_rotary_factor") or 1.0))
    rope = read_rope(config, dim, renamed={"su": "longrope", "yarn": "longrope"})
    return _layer(config, config.get("sliding_window"), rope=rope)


def _mixtral_moe(config: Json) -> MoESpec:
    count, active = config["num_local_experts"], config["num_experts_per_tok"]
    return MoESpec(count=count, active=active, width=config["intermediate_size"], normalize=True)


def _mixtral(config: Json, index: int) -> LayerSpec:
    return _layer(config, config.get("sliding_window"), _mixtral_moe(config))


def _granite_moe(config: Json, index: int) -> LayerSpec:
    return _layer(config, moe=_mixtral_moe(config), scale=config.get("attention_multiplier", 1.0))


def _granite_multipliers(config: Json) -> Json:
    return {
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "logits_scale": 1 / config.get("logits_scaling", 1.0),
    }


def _qwen3_moe(config: Json, index: int) -> LayerSpec:
    moe = MoESpec(
        count=config.get("num_local_experts") or config["num_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        normalize=config.get("norm_topk_prob", False),
    )
    dense = index in (config.get("mlp_only_layers") or ()) or (index + 1) % config.get("decoder_sparse_step", 1)
    return _layer(
        config, config["sliding_window"] if config.get("use_sliding_window") else None, None if dense else moe
    )


def _deepseek_moe(config: Json, grouped: bool = True) -> MoESpec:
    return MoESpec(
        count=config["n_routed_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        normalize=config.get("norm_topk_prob", False),
        shared_width=config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
        scale=config["routed_scaling_factor"],
        groups=config["n_group"] if grouped else 1,
        active_groups=config["topk_group"] if grouped else 1,
    )


def _deepseek(config: Json, index: int, moe: MoESpec, interleaved: bool) -> LayerSpec:
    mla = MLASpec(config["q_lora_rank"], config["kv_lora_rank"], config["qk_nope_head_dim"], config["v_head_dim"])
    rope = read_rope(config, config["qk_rope_head_dim"], interleaved)
    scale = (mla.nope_dim + rope.dim) ** -0.5
    if rope.kind != "default" and rope.scaling["factor"] > 1:
        scale *= (0.1 * (rope.scaling.get("mscale_all_dim") or 0) * math.log(rope.scaling["factor"]) + 1) ** 2
    heads, dim = config["num_attention_heads"], mla.kv_lora_rank + rope.dim
    return LayerSpec(
        attention=AttentionSpec(num_heads=heads, num_kv_heads=1, head_dim=dim, scale=scale, mla=mla),
        rope=rope,
        intermediate_size=config["intermediate_size"],
        moe=moe if index >= config["first_k_dense_replace"] else None,
    )


def _deepseek_v2(config: Json, index: int) -> LayerSpec:
    grouped = config.get("topk_method") == "group_limited_greedy"
    return _deepseek(config, index, _deepseek_moe(config, grouped), interleaved=True)


def _deepseek_v3(config: Json, index: int) -> LayerSpec:
    moe = structs.replace(_deepseek_moe(config), scoring="sigmoid")
    return _deepseek(config, index, moe, config["rope_interleave"])


@dataclass(frozen=True)
class Family:
    model_type: str
    implementation: str  # module:Class, in `dist_engine.models`
    layer: Callable[[Json, int], LayerSpec]
    longest: int  # the default of max_position_embeddings
    defaults: Json = field(default_factory=dict)
    fixed: Json = field(default_factory=dict)  # see `refuse_unread_keys`
    extras: Callable[[Json], Json] = lambda config: {}  # further fields of the `ModelSpec`


_QWEN: Json = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEEPSEEK: Json = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_DEEPSEEK |= {"v_head_dim": 128, "n_shared_experts": 2, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0}
_DEEPSEEK_V3: Json = _DEEPSEEK | {"n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
_DEEPSEEK_V3 |= {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "rope_interleave": True}

FAMILIES = {
    "LlamaForCausalLM": Family("llama", "llama:Llama", _llama, 2048),
    "MistralForCausalLM": Family(
        "mistral", "mistral:Mistral", _mistral, 131072, {"num_key_value_heads": 8, "sliding_window": 4096}
    ),
    "Qwen2ForCausalLM": Family("qwen2", "qwen2:Qwen2", _qwen, 32768, _QWEN),
    "Qwen3ForCausalLM": Family("qwen3", "qwen3:Qwen3", _qwen, 32768, _QWEN | {"head_dim": 128}),
    "Phi3ForCausalLM": Family(
        *("phi3", "phi3:Phi3", _phi3, 4096),
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        fixed={"partial_rotary_factor": None},
    ),
    "MixtralForCausalLM": Family(
        *("mixtral", "mixtral:Mixtral", _mixtral, 131072),
        defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    ),
    "GraniteMoeForCausalLM": Family(
        "granitemoe", "granite:GraniteMoe", _granite_moe, 2048, extras=_granite_multipliers
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe", "qwen3:Qwen3", _qwen3_moe, 32768, {"num_key_value_heads": 4, "sliding_window": 4096}
    ),
    "DeepseekV2ForCausalLM": Family(
        *("deepseek_v2", "deepseek:Deepseek", _deepseek_v2, 2048, _DEEPSEEK),
        fixed={
            "topk_method": ("greedy", "group_limited_greedy"),
            "scoring_func": ("softmax",),
            "norm_topk_prob": (False,),
        },
    ),
    "DeepseekV3ForCausalLM": Family(
        *("deepseek_v3", "deepseek:Deepseek", _deepseek_v3, 4096, _DEEPSEEK_V3),
        fixed={"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",), "mlp_bias": (False,)},
    ),
}


def describe(config: Json, overrides: Json | None = None) -> ModelSpec:
    """The model that a config.json describes, or a refusal that names what is not supported."""
    try:
        spec = _read(overridden(config, overrides or {}))
    except Refusal:
        raise
    except KeyError as error:
        raise Refusal(f"config.json lacks the key {error}.") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError, re.error, msgspec.DecodeError) as error:
        raise Refusal(f"config.json holds a value that cannot be used: {quote(error)}") from None
    if min(spec.num_heads, spec.num_kv_heads, spec.vocab_size, spec.hidden_size) < 1:
        raise Refusal("config.json gives a count of heads, ids or columns that is below 1.")
    for heads, kv_heads in ((layer.attention.num_heads, layer.attention.num_kv_heads) for layer in spec.layers):
        if heads % kv_heads:
            raise Refusal(f"config.json has {heads} query heads, no multiple of its {kv_heads} KV heads.")
    return spec


def _architecture(config: Json) -> str:
    by_type = [name for name, family in FAMILIES.items() if family.model_type == config.get("model_type")]
    named = config.get("architectures") or by_type
    for name in named:
        if name in FAMILIES:
            return name
    seen = ", ".join(named) or config.get("model_type")
    raise Refusal(f"Architecture {seen} is not supported.", f"Supported architectures: {', '.join(FAMILIES)}.")


def _read(config: Json) -> ModelSpec:
    family = FAMILIES[architecture := _architecture(config)]
    config = COMMON | {"max_position_embeddings": family.longest} | family.defaults | config
    if config["hidden_act"] not in ACTIVATIONS:
        raise Refusal(f"Activation {config['hidden_act']!r} is not supported.", f"Supported: {', '.join(ACTIVATIONS)}.")
    if not (layers := tuple(family.layer(config, index) for index in range(config["num_hidden_layers"]))):
        raise Refusal("config.json gives a count of layers that is below 1.")
    refuse_unread_keys(config, layers, {"partial_rotary_factor": (1,)} | family.fixed)
    fields = {
        "architecture": architecture,
        "implementation": family.implementation,
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "layers": layers,
        "norm_eps": config["rms_norm_eps"],
        "activation": ACTIVATIONS[config["hidden_act"]],
        "max_len": longest_context(config, layers[0].rope),
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        "tied_embeddings": config["tie_word_embeddings"],
        "attention_bias": config.get("attention_bias") or False,
        "mlp_bias": config.get("mlp_bias") or False,
        "quantization": read_quantization(config.get("quantization_config")),
    }
    # The round trip checks every value's type, which constructing a struct does not.
    return msgspec.convert(msgspec.to_builtins(fields | family.extras(config)), ModelSpec)
