"""Gemma 3 and Gemma 4."""

from msgspec import structs

from dist_engine.config.families.common import Family, Wrapper, gqa_layer, slides
from dist_engine.config.hf_config import Json, not_obeyed, read_rope
from dist_engine.config.model import LayerSpec, MoESpec, Rope

_KINDS = {False: "full_attention", True: "sliding_attention"}
_GEMMA4_ROPES: Json = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def _rope(config: Json, by_kind: Json, windowed: bool) -> Rope:
    """Windowed layers have their own base, and are not scaled with the context."""
    own = dict(by_kind.get(_KINDS[windowed]) or {})
    theta = own.pop("rope_theta", None) or config["rope_local_base_freq" if windowed else "rope_theta"]
    return read_rope(config | {"rope_parameters": own, "rope_theta": theta}, config["head_dim"])


def _gemma3(config: Json, index: int) -> LayerSpec:
    windowed = slides(config, index, (index + 1) % config["sliding_window_pattern"] > 0)
    ropes = config.get("rope_parameters") or {}
    by_kind = ropes if ropes.keys() & _KINDS.values() else {"full_attention": ropes}
    window, scale = config["sliding_window"] if windowed else None, config["query_pre_attn_scalar"] ** -0.5
    return gqa_layer(config, window, rope=_rope(config, by_kind, windowed), scale=scale)


def _gemma4_slides(config: Json, index: int) -> bool:
    return index < config["num_hidden_layers"] - 1 and slides(config, index, (index + 1) % 6 > 0)


def _gemma4_heads(config: Json, index: int) -> Json:
    """The keys in which a layer differs. transformers saves them by layer, and Google's files by kind."""
    if "per_layer_config" in config:
        own = {int(layer): keys for layer, keys in (config["per_layer_config"] or {}).items()}.get(index, {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            raise not_obeyed("per_layer_config", own)
        return own
    if _gemma4_slides(config, index):
        return {}
    fewer = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
    return {"head_dim": config["global_head_dim"], "num_key_value_heads": fewer or config["num_key_value_heads"]}


def _gemma4_kv_from(config: Json, index: int) -> int | None:
    """The last layers attend to the cache of the last one before them that is of their kind."""
    owners = config["num_hidden_layers"] - (config.get("num_kv_shared_layers") or 0)
    if index < owners:
        return None
    alike = [each for each in range(owners) if _gemma4_slides(config, each) == _gemma4_slides(config, index)]
    if not alike or _gemma4_heads(config, alike[-1]) != _gemma4_heads(config, index):
        raise ValueError(f"num_kv_shared_layers leaves layer {index} no earlier layer of its kind to share with")
    return alike[-1]


def _gemma4(config: Json, index: int) -> LayerSpec:
    windowed, kv_from, moe = _gemma4_slides(config, index), _gemma4_kv_from(config, index), None
    config, ropes = config | _gemma4_heads(config, index), config.get("rope_parameters") or _GEMMA4_ROPES
    if ropes.keys() - _KINDS.values():
        raise not_obeyed("rope_parameters", ropes)
    if config.get("enable_moe_block"):
        count, active, width = (config[key] for key in ("num_experts", "top_k_experts", "moe_intermediate_size"))
        moe = MoESpec(count=count, active=active, width=width, normalize=True)
    doubled = kv_from is not None and config.get("use_double_wide_mlp")
    return structs.replace(
        gqa_layer(config, config["sliding_window"] if windowed else None, moe, _rope(config, ropes, windowed), 1.0),
        intermediate_size=config["intermediate_size"] * (2 if doubled else 1),
        kv_from=kv_from,
        k_is_v=bool(config.get("attention_k_eq_v")) and not windowed,
    )


def _scales(config: Json) -> Json:
    return {"embedding_scale": config["hidden_size"] ** 0.5, "logits_cap": config.get("final_logit_softcapping")}


def _gemma4_extras(config: Json) -> Json:
    size = config["hidden_size_per_layer_input"] or 0
    if size and config["vocab_size_per_layer_input"] != config["vocab_size"]:
        raise not_obeyed("vocab_size_per_layer_input", config["vocab_size_per_layer_input"])
    return _scales(config) | {"per_layer_input_size": size}


# Google's files leave out even the sizes that equal these.
_GEMMA: Json = {"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA |= {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_GEMMA3: Json = _GEMMA | {"vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256}
_GEMMA3 |= {"sliding_window": 4096, "sliding_window_pattern": 6}
_GEMMA4: Json = _GEMMA | {"vocab_size": 262144, "num_hidden_layers": 30, "global_head_dim": 512, "sliding_window": 512}
_GEMMA4 |= {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}

GEMMA3_TEXT = Family(
    *("gemma3_text", "gemma3:Gemma3", _gemma3, 131072, _GEMMA3),
    fixed={"final_logit_softcapping": None},
    extras=_scales,
    activation_key="hidden_activation",
)
GEMMA4_TEXT = Family(
    *("gemma4_text", "gemma4:Gemma4", _gemma4, 131072, _GEMMA4),
    # With "vision", only an image's tokens attend both ways.
    fixed={"use_bidirectional_attention": (False, "vision"), "final_logit_softcapping": None, "per_layer_config": None},
    extras=_gemma4_extras,
    activation_key="hidden_activation",
)
GEMMA3 = Wrapper("gemma3", (GEMMA3_TEXT,))
GEMMA4 = Wrapper("gemma4", (GEMMA4_TEXT,))
