"""Qwen2, Qwen2-MoE, Qwen2.5, Qwen3 and the text model of Qwen3-VL."""

from msgspec import structs

from dist_engine.config.families.common import Family, MultimodalFamily, gqa_layer, slides
from dist_engine.config.hf_config import Json
from dist_engine.config.model import LayerSpec, MoESpec


def _qwen(config: Json, index: int) -> LayerSpec:
    windowed = config.get("use_sliding_window") and slides(config, index, default=index >= config["max_window_layers"])
    return gqa_layer(config, config["sliding_window"] if windowed else None)


def qwen_experts(config: Json, index: int) -> MoESpec | None:
    """A layer's experts, or None if it is dense."""
    moe = MoESpec(
        count=config.get("num_local_experts") or config["num_experts"],
        active=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        normalize=config.get("norm_topk_prob", False),
    )
    if index in (config.get("mlp_only_layers") or ()):
        return None
    period = config.get("decoder_sparse_step", 1)
    return moe if (index + 1) % period == 0 else None


def experts_with_shared(config: Json, index: int) -> MoESpec | None:
    """As `qwen_experts`, beside a shared expert."""
    moe = qwen_experts(config, index)
    return structs.replace(moe, shared_width=config["shared_expert_intermediate_size"]) if moe else None


def _qwen2_moe(config: Json, index: int) -> LayerSpec:
    return gqa_layer(config, moe=experts_with_shared(config, index))


def _qwen3_moe(config: Json, index: int) -> LayerSpec:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return gqa_layer(config, window, qwen_experts(config, index))


_DEFAULTS: Json = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

QWEN2 = Family(
    model_type="qwen2",
    implementation="qwen2:Qwen2",
    read_layer=_qwen,
    max_positions=32768,
    defaults=_DEFAULTS,
)
QWEN2_MOE = Family(
    model_type="qwen2_moe",
    implementation="qwen2:Qwen2",
    read_layer=_qwen2_moe,
    max_positions=32768,
    defaults={"num_key_value_heads": 16, "shared_expert_intermediate_size": 5632},
    fixed={"use_sliding_window": (False,), "qkv_bias": (True,)},
)
QWEN3 = Family(
    model_type="qwen3",
    implementation="qwen3:Qwen3",
    read_layer=_qwen,
    max_positions=32768,
    defaults=_DEFAULTS | {"head_dim": 128},
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    implementation="qwen3:Qwen3",
    read_layer=_qwen3_moe,
    max_positions=32768,
    defaults={"num_key_value_heads": 4, "sliding_window": 4096},
)

# A text token has the same position on all three axes of M-RoPE, which is then plain RoPE.
_QWEN3_VL_TEXT = Family(
    model_type="qwen3_vl_text",
    implementation="qwen3:Qwen3",
    read_layer=lambda config, index: gqa_layer(config),
    max_positions=128000,
    defaults={"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5},
)
_QWEN3_VL_MOE_TEXT = Family(
    model_type="qwen3_vl_moe_text",
    implementation="qwen3:Qwen3",
    read_layer=_qwen3_moe,
    max_positions=128000,
    defaults={"num_key_value_heads": 16, "rope_theta": 5e5, "norm_topk_prob": True},
    fixed={"norm_topk_prob": (True,)},
)
QWEN3_VL_MOE = MultimodalFamily("qwen3_vl_moe", (_QWEN3_VL_MOE_TEXT,))
QWEN3_VL = MultimodalFamily("qwen3_vl", (_QWEN3_VL_TEXT,))
