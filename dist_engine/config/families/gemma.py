"""Gemma 3 and Gemma 4."""

from dataclasses import replace

from msgspec import structs

from dist_engine.config.families.common import Family, MultimodalFamily, gqa_layer, slides
from dist_engine.config.hf_config import Json, not_obeyed, read_rope
from dist_engine.config.model import LayerSpec, MoESpec, Rope

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_GEMMA4_ROPES: Json = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def _rope(config: Json, ropes_by_type: Json, windowed: bool) -> Rope:
    """A layer's RoPE. Windowed layers have their own base, and are not scaled with the context."""
    layer_type = "sliding_attention" if windowed else "full_attention"
    parameters = dict(ropes_by_type.get(layer_type) or {})
    theta = parameters.pop("rope_theta", None)
    if not theta:
        theta = config["rope_local_base_freq" if windowed else "rope_theta"]
    return read_rope(config | {"rope_parameters": parameters, "rope_theta": theta}, config["head_dim"])


def _gemma3(config: Json, index: int) -> LayerSpec:
    windowed = slides(config, index, default=(index + 1) % config["sliding_window_pattern"] > 0)
    ropes = config.get("rope_parameters") or {}
    if not ropes.keys() & _LAYER_TYPES:  # older files give only the full layers' scaling
        ropes = {"full_attention": ropes}
    return gqa_layer(
        config,
        window=config["sliding_window"] if windowed else None,
        scale=config["query_pre_attn_scalar"] ** -0.5,
        rope=_rope(config, ropes, windowed),
    )


def _gemma4_slides(config: Json, index: int) -> bool:
    """Whether a layer has a sliding window. The last never has, and by default nor has every sixth."""
    is_last = index == config["num_hidden_layers"] - 1
    return not is_last and slides(config, index, default=(index + 1) % 6 > 0)


def _gemma4_layer_keys(config: Json, index: int) -> Json:
    """The keys in which a layer differs. transformers saves them by layer, and Google's files by layer type."""
    if "per_layer_config" in config:
        keys_by_layer = {int(layer): keys for layer, keys in (config["per_layer_config"] or {}).items()}
        layer_keys = keys_by_layer.get(index, {})
        if layer_keys.keys() - {"head_dim", "num_key_value_heads"}:
            raise not_obeyed("per_layer_config", layer_keys)
        return layer_keys
    if _gemma4_slides(config, index):
        return {}
    kv_heads = config["num_key_value_heads"]
    if config.get("attention_k_eq_v"):
        kv_heads = config.get("num_global_key_value_heads") or kv_heads
    return {"head_dim": config["global_head_dim"], "num_key_value_heads": kv_heads}


def _gemma4_kv_from(config: Json, index: int) -> int | None:
    """The layer whose cache this one reads, if it has none: the last of its type that has one."""
    num_caching = config["num_hidden_layers"] - (config.get("num_kv_shared_layers") or 0)
    if index < num_caching:
        return None
    windowed = _gemma4_slides(config, index)
    same_type = [earlier for earlier in range(num_caching) if _gemma4_slides(config, earlier) == windowed]
    if not same_type or _gemma4_layer_keys(config, same_type[-1]) != _gemma4_layer_keys(config, index):
        raise ValueError(f"num_kv_shared_layers leaves layer {index} no earlier layer of its kind to share with")
    return same_type[-1]


def _gemma4_experts(config: Json) -> MoESpec | None:
    if not config.get("enable_moe_block"):
        return None
    return MoESpec(
        count=config["num_experts"],
        active=config["top_k_experts"],
        width=config["moe_intermediate_size"],
        normalize=True,
    )


def _gemma4(config: Json, index: int) -> LayerSpec:
    windowed = _gemma4_slides(config, index)
    kv_from = _gemma4_kv_from(config, index)
    config = config | _gemma4_layer_keys(config, index)
    ropes = config.get("rope_parameters") or _GEMMA4_ROPES
    if ropes.keys() - _LAYER_TYPES:
        raise not_obeyed("rope_parameters", ropes)
    layer = gqa_layer(
        config,
        window=config["sliding_window"] if windowed else None,
        moe=_gemma4_experts(config),
        rope=_rope(config, ropes, windowed),
        scale=1.0,
    )
    intermediate_size = config["intermediate_size"]
    if kv_from is not None and config.get("use_double_wide_mlp"):
        intermediate_size *= 2
    k_is_v = bool(config.get("attention_k_eq_v")) and not windowed
    return structs.replace(layer, intermediate_size=intermediate_size, kv_from=kv_from, k_is_v=k_is_v)


def _scales(config: Json) -> Json:
    return {"embedding_scale": config["hidden_size"] ** 0.5, "logits_cap": config.get("final_logit_softcapping")}


def _gemma4_extras(config: Json) -> Json:
    size = config["hidden_size_per_layer_input"] or 0
    if size and config["vocab_size_per_layer_input"] != config["vocab_size"]:
        raise not_obeyed("vocab_size_per_layer_input", config["vocab_size_per_layer_input"])
    return _scales(config) | {"per_layer_input_size": size}


# Google's files leave out even the sizes that equal these.
_DEFAULTS: Json = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}

GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    implementation="gemma3:Gemma3",
    read_layer=_gemma3,
    max_positions=131072,
    defaults={
        **_DEFAULTS,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    fixed={"final_logit_softcapping": None},
    extras=_scales,
    activation_key="hidden_activation",
)
GEMMA4_TEXT = Family(
    model_type="gemma4_text",
    implementation="gemma4:Gemma4",
    read_layer=_gemma4,
    max_positions=131072,
    defaults={
        **_DEFAULTS,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    },
    # With "vision", only an image's tokens attend both ways.
    fixed={"use_bidirectional_attention": (False, "vision"), "final_logit_softcapping": None, "per_layer_config": None},
    extras=_gemma4_extras,
    activation_key="hidden_activation",
)
# Gemma 4 12B's, which has neither per-layer embeddings nor experts.
GEMMA4_UNIFIED_TEXT = replace(
    GEMMA4_TEXT,
    model_type="gemma4_unified_text",
    max_positions=262144,
    defaults=GEMMA4_TEXT.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0},
)
GEMMA3 = MultimodalFamily("gemma3", (GEMMA3_TEXT,))
GEMMA4 = MultimodalFamily("gemma4", (GEMMA4_TEXT,))
GEMMA4_UNIFIED = MultimodalFamily("gemma4_unified", (GEMMA4_UNIFIED_TEXT,))
