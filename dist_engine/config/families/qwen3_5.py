"""Qwen3-Next and Qwen3.5, whose layers are mostly gated delta nets. Qwen3.6 and 3.8 have Qwen3.5's architecture."""

from msgspec import structs

from dist_engine.config.families.common import Family, Wrapper, gqa_layer, rotary_dim
from dist_engine.config.families.qwen import qwen_experts
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import DeltaNetSpec, LayerSpec
from dist_engine.errors import Refusal


def _delta_net(config: Json) -> DeltaNetSpec:
    spec = DeltaNetSpec(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        conv_taps=config["linear_conv_kernel_dim"],
    )
    sizes = (spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim)
    if min(sizes) < 1 or spec.conv_taps < 2 or spec.value_heads % spec.key_heads:
        raise Refusal(
            "config.json's linear_* sizes must be above 0, with linear_conv_kernel_dim above 1 and "
            "linear_num_value_heads a multiple of linear_num_key_heads."
        )
    return spec


def _dense(config: Json, index: int) -> LayerSpec:
    types = config.get("layer_types")
    linear = types[index] == "linear_attention" if types else (index + 1) % config.get("full_attention_interval", 4)
    layer = gqa_layer(config, rope=read_rope(config, rotary_dim(config)))
    return structs.replace(layer, delta_net=_delta_net(config) if linear else None)


def _next(config: Json, index: int) -> LayerSpec:
    moe, shared = qwen_experts(config, index), config["shared_expert_intermediate_size"]
    return structs.replace(_dense(config, index), moe=moe and structs.replace(moe, shared_width=shared))


def _moe(config: Json, index: int) -> LayerSpec:
    return _next({"intermediate_size": 0} | config, index)


_DEFAULTS: Json = {"num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25}
_DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MOE_DEFAULTS = _DEFAULTS | {"shared_expert_intermediate_size": 512, "norm_topk_prob": True}
# The activation is also the convolution's.
_FIXED: Json = {"partial_rotary_factor": None, "hidden_act": ("silu", "swish"), "attn_output_gate": (True,)}
_FIXED |= {"output_gate_type": ("silu", "swish")}
_MOE_FIXED = _FIXED | {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)}

QWEN3_NEXT = Family("qwen3_next", "qwen3_5:Qwen3Next", _next, 32768, _MOE_DEFAULTS, _FIXED)
TEXT = Family("qwen3_5_text", "qwen3_5:Qwen35", _dense, 32768, _DEFAULTS | {"num_key_value_heads": 4}, _FIXED)
MOE_TEXT = Family("qwen3_5_moe_text", "qwen3_5:Qwen35", _moe, 32768, _MOE_DEFAULTS, _MOE_FIXED)
QWEN3_5 = Wrapper("qwen3_5", (TEXT,))
QWEN3_5_MOE = Wrapper("qwen3_5_moe", (MOE_TEXT,))
