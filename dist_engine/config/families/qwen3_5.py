"""Qwen3-Next and Qwen3.5, whose layers are mostly gated delta nets. Qwen3.6 and 3.8 have Qwen3.5's architecture."""

from msgspec import structs

from dist_engine.config.families.common import Family, MtpHead, MultimodalFamily, gqa_layer, rotary_dim
from dist_engine.config.families.qwen import experts_with_shared
from dist_engine.config.hf_config import Json, read_rope
from dist_engine.config.model import LayerSpec, RecurrenceSpec
from dist_engine.errors import Refusal


def _delta_net(config: Json) -> RecurrenceSpec:
    spec = RecurrenceSpec(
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


def _is_delta_net(config: Json, index: int) -> bool:
    layer_types = config.get("layer_types")
    if layer_types:
        return layer_types[index] == "linear_attention"
    return (index + 1) % config.get("full_attention_interval", 4) != 0


def _qwen3_5(config: Json, index: int) -> LayerSpec:
    layer = gqa_layer(config, rope=read_rope(config, rotary_dim(config)))
    if _is_delta_net(config, index):
        return structs.replace(layer, recurrence=_delta_net(config))
    return layer


def _qwen3_next(config: Json, index: int) -> LayerSpec:
    return structs.replace(_qwen3_5(config, index), moe=experts_with_shared(config, index))


def moe_layer(config: Json, index: int) -> LayerSpec:
    """Qwen3-Next's layer. The config need not give `intermediate_size`, since no layer is dense."""
    return _qwen3_next({"intermediate_size": 0} | config, index)


_DEFAULTS: Json = {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_MOE_DEFAULTS = _DEFAULTS | {"shared_expert_intermediate_size": 512, "norm_topk_prob": True}
_FIXED: Json = {
    "partial_rotary_factor": None,
    "hidden_act": ("silu", "swish"),  # which is also the convolution's activation
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
}
_QWEN3_5_MTP = MtpHead("mtp:Qwen35Mtp", count_key="mtp_num_hidden_layers")

QWEN3_NEXT = Family(
    model_type="qwen3_next",
    implementation="qwen3_5:Qwen3Next",
    mtp=MtpHead("mtp:Qwen35Mtp", default_count=1),  # it is published with the layer and without the key
    read_layer=_qwen3_next,
    max_positions=32768,
    defaults=_MOE_DEFAULTS,
    fixed=_FIXED,
)
TEXT = Family(
    model_type="qwen3_5_text",
    implementation="qwen3_5:Qwen35",
    mtp=_QWEN3_5_MTP,
    read_layer=_qwen3_5,
    max_positions=32768,
    defaults=_DEFAULTS | {"num_key_value_heads": 4},
    fixed=_FIXED,
)
MOE_TEXT = Family(
    model_type="qwen3_5_moe_text",
    implementation="qwen3_5:Qwen35",
    mtp=_QWEN3_5_MTP,
    read_layer=moe_layer,
    max_positions=32768,
    defaults=_MOE_DEFAULTS,
    fixed=_FIXED | {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)},
)
QWEN3_5 = MultimodalFamily("qwen3_5", (TEXT,))
QWEN3_5_MOE = MultimodalFamily("qwen3_5_moe", (MOE_TEXT,))
