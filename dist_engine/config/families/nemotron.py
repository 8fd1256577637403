"""Nemotron-H, which Nemotron 3 and 3.5 are. A layer is only one of Mamba-2, attention, experts or an MLP."""

import math

from msgspec import structs

from dist_engine.config.families.common import Family, MtpHead, gqa_layer, head_dim
from dist_engine.config.hf_config import Json, not_obeyed, read_rope
from dist_engine.config.model import LayerSpec, ModelSpec, MoESpec, RecurrenceSpec
from dist_engine.errors import Refusal

# Each kind of layer, by its letter in a pattern and by its names in a list.
_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("E", "moe"), "moe"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
}
# Older names of keys, which outrank the newer ones.
_OLD_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_NO_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}])  # the second is how transformers saves the first
# There are no positions, which is RoPE by angles of 0. Few columns keep its table small.
_NO_ROPE = {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.0}}
_ROPE_DIM = 8


def _kinds(listed: str | list[str]) -> list[str]:
    unknown = sorted(set(listed) - _KINDS.keys())
    if unknown:
        raise Refusal(f"config.json names the layer type {unknown[0]!r}.", f"Supported types: {', '.join(_KINDS)}.")
    return [_KINDS[name] for name in listed]


def _respelled(config: Json) -> Json:
    """As in transformers, the list of layers outranks both the pattern and `num_hidden_layers`."""
    config = config | {new: config[old] for old, new in _OLD_KEYS.items() if old in config}
    time_step_limit = config.get("time_step_limit")
    if time_step_limit and list(time_step_limit) not in _NO_LIMITS:
        raise not_obeyed("time_step_limit", time_step_limit)
    kinds = _kinds(config.get("layer_types") or config.get("layers_block_type") or config["hybrid_override_pattern"])
    if "mamba" not in kinds or kinds[0] not in ("mamba", "attention"):
        raise Refusal("config.json's layers must include Mamba, and must begin with Mamba or attention.")
    return config | {
        "layers_block_type": kinds,
        "layer_types": None,
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": config["layer_norm_epsilon"],
    }


def _mamba2(config: Json) -> RecurrenceSpec:
    spec = RecurrenceSpec(
        kind="mamba2",
        key_heads=config["n_groups"],
        value_heads=config["mamba_num_heads"],
        key_dim=config["ssm_state_size"],
        value_dim=config["mamba_head_dim"],
        conv_taps=config["conv_kernel"],
    )
    sizes = (spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim)
    if min(sizes) < 1 or spec.conv_taps < 2 or spec.value_heads % spec.key_heads:
        raise Refusal(
            "config.json's Mamba sizes must be above 0, with conv_kernel above 1 and "
            "mamba_num_heads a multiple of n_groups."
        )
    return spec


def _experts(config: Json) -> MoESpec:
    return MoESpec(
        count=config["n_routed_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        normalize=config["norm_topk_prob"],
        shared_width=config["moe_shared_expert_intermediate_size"],
        scale=config["routed_scaling_factor"],
        scoring="sigmoid",
        groups=config["n_group"],
        active_groups=config["topk_group"],
        latent_size=config.get("moe_latent_size"),
    )


def _attention_layer(config: Json) -> LayerSpec:
    rope = read_rope(config | _NO_ROPE, min(_ROPE_DIM, head_dim(config)))
    return structs.replace(gqa_layer(config, rope=rope), intermediate_size=0, is_gated=False)


def _layer(config: Json, index: int) -> LayerSpec:
    layer = _attention_layer(config)
    match config["layers_block_type"][index]:
        case "mamba":
            return structs.replace(layer, recurrence=_mamba2(config))
        case "moe":
            return structs.replace(layer, has_mixer=False, moe=_experts(config))
        case "mlp":
            return structs.replace(layer, has_mixer=False, intermediate_size=config["intermediate_size"])
        case _:
            return layer


def _mtp_head(config: Json, target: ModelSpec) -> ModelSpec:
    """The head's attention and experts, as one layer."""
    kinds = _kinds(config.get("mtp_hybrid_override_pattern") or config.get("mtp_layers_block_type") or "*E")
    if kinds != ["attention", "moe"]:
        raise Refusal(f"The method mtp needs a head of attention and then experts, and config.json has {kinds}.")
    layer = structs.replace(_attention_layer(config), moe=_experts(config))
    return structs.replace(target, layers=(layer,))


NEMOTRON_H = Family(
    model_type="nemotron_h",
    implementation="nemotron_h:NemotronH",
    mtp=MtpHead("mtp:NemotronHMtp", _mtp_head),
    supports_lora=False,
    nondeterministic_part="Mamba-2 layers",
    read_layer=_layer,
    respelled=_respelled,
    max_positions=4096,
    defaults={
        "hybrid_override_pattern": "ME*-",
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "n_groups": 8,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "moe_shared_expert_intermediate_size": 7688,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
    },
    fixed={
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "use_conv_bias": (True,),
        "n_shared_experts": (1,),
        "sliding_window": (),
        **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), (False,)),
    },
    extras=lambda config: {"activation": "relu2"},
)
