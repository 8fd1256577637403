"""What every family's config.json shares: keys with two spellings, RoPE, and keys that must not go unread."""

from typing import Any

from dist_engine.config.model import LayerSpec, Rope
from dist_engine.errors import Refusal

Json = dict[str, Any]

# Each type of RoPE, and the keys that it needs.
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "proportional": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
}
_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")
# These stand at the top level or among the RoPE parameters, and outlive a change of the scaling.
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")
_SYNONYMS = (("dtype", "torch_dtype"), ("num_local_experts", "num_experts", "n_routed_experts"))
# Keys that say which layers have an indexer.
_INDEXER_SCHEDULE = ("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")
# What a multimodal model says of these outranks what its text model says.
_OF_THE_WHOLE = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
# Keys with which transformers, vLLM or a checkpoint's own code computes another model, and the values that we compute.
_FIXED: Json = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
    "moe_layer_freq": (1,),
    "logit_scale": (1,),
    "llama_4_scaling": (),
}
# Such keys among the RoPE parameters. Any value is refused.
_FIXED_IN_ROPE = (
    "llama_4_scaling_beta",
    "short_mscale",
    "long_mscale",
    "rope_dim",
    "full_attention",
    "sliding_attention",
)
# As Granite, and older releases of transformers, spell them.
_LAYER_TYPE_ALIASES = {
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
    "qwen_sparse_attention": "indexed_attention",
}


def overridden(config: Json, overrides: Json) -> Json:
    """A config under `--hf-overrides`, with one spelling of RoPE. Any spelling of a key overrides any other."""
    merged = _one_rope_spelling(config) | _one_rope_spelling(overrides)
    for names in _SYNONYMS:
        given = [name for name in names if name in overrides]
        if given:
            merged |= dict.fromkeys(names, overrides[given[0]])
    if overrides.keys() & _INDEXER_SCHEDULE:  # a saved list of layers would outrank the override
        merged |= {key: overrides.get(key) for key in ("indexer_types", "index_topk_pattern")}
    return merged


def text_model(config: Json, overrides: Json) -> Json:
    """A multimodal model's `text_config`. An override reaches it from under that key, or from the top level."""
    outer = {key: config[key] for key in _OF_THE_WHOLE if config.get(key) is not None}
    text = overridden(config["text_config"], outer)
    text = overridden(text, overrides)
    return overridden(text, overrides.get("text_config") or {})


def _one_rope_spelling(config: Json) -> Json:
    """The config with its RoPE scaling under `rope_parameters`, and the `_ROPE_BASE` keys at the top level.

    As in transformers, a value among the RoPE parameters wins over one at the top level.
    """
    spellings = [config[key] or {} for key in _ROPE_SPELLINGS if key in config]
    if not spellings:
        return config
    result = {key: value for key, value in config.items() if key not in _ROPE_SPELLINGS}
    for parameters in reversed(spellings):  # so that the first spelling wins
        for key in _ROPE_BASE:
            if parameters.get(key) is not None:
                result[key] = parameters[key]
    scaling = spellings[0] or spellings[-1]
    result["rope_parameters"] = {key: value for key, value in scaling.items() if key not in _ROPE_BASE}
    return result


def read_rope(
    config: Json, dim: int, interleaved: bool = False, renamed: Json | None = None, obeyed: tuple[str, ...] = ()
) -> Rope:
    """The RoPE of a layer in which `dim` columns of a head rotate.

    `renamed` has the family's own names for RoPE types, and `obeyed` the keys that only this family supports.
    """
    scaling: Json = dict(config.get("rope_parameters") or {})
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    kind = (renamed or {}).get(kind, kind)
    if kind not in _ROPE_NEEDS:
        raise Refusal(f"RoPE type {kind!r} is not supported.", f"Supported types: {', '.join(_ROPE_NEEDS)}.")
    missing = [key for key in _ROPE_NEEDS[kind] if key not in scaling]
    if missing:
        raise Refusal(f"RoPE type {kind!r} needs {', '.join(missing)} in config.json.")
    for key in _FIXED_IN_ROPE:
        if scaling.get(key) and key not in obeyed:
            raise not_obeyed(key, scaling[key])
    if "factor" in scaling and "rope_type" not in scaling and "type" not in scaling:
        raise Refusal("The RoPE scaling has a factor but no rope_type.", f"Name one of: {', '.join(_ROPE_NEEDS)}.")

    max_positions = config["max_position_embeddings"]
    key = "original_max_position_embeddings"
    scaling[key] = config.get(key) or scaling.get(key) or max_positions
    scaling["factor"] = scaling.get("factor") or max_positions / scaling[key]
    return Rope(kind=kind, theta=config["rope_theta"], dim=dim, interleaved=interleaved, scaling=scaling)


def longest_context(config: Json, rope: Rope) -> int:
    """The most positions that the model supports, which RoPE scaling can take beyond max_position_embeddings."""
    longest = config["max_position_embeddings"]
    dual_chunks = config.get("dual_chunk_attention_config")
    if dual_chunks:  # not supported, and without it Qwen's 1M models reach only so far
        longest = min(longest, dual_chunks.get("original_max_position_embeddings", longest))
    if rope.kind == "yarn":
        return max(longest, int(rope.scaling["original_max_position_embeddings"] * rope.scaling["factor"]))
    if rope.kind == "linear":
        return int(longest * rope.scaling["factor"])
    return longest


def refuse_unread_keys(config: Json, layers: tuple[LayerSpec, ...], fixed: Json) -> None:
    """Refuse a config with a key that would change the model, and that `layers` do not reflect.

    `fixed` adds a family's own keys to `_FIXED`, or frees one that the family reads by giving None for it.
    """
    for key, values in (_FIXED | fixed).items():
        if values is not None and config.get(key) not in (None, *values):
            raise not_obeyed(key, config[key])
    has_no_window = not config.get("sliding_window") or config.get("use_sliding_window") is False
    for index, (layer, listed_type) in enumerate(zip(layers, config.get("layer_types") or (), strict=False)):
        if listed_type == "sliding_attention" and has_no_window:  # then it is a full layer
            continue
        if _LAYER_TYPE_ALIASES.get(listed_type, listed_type) != _layer_type(layer):
            raise not_obeyed(f"layer_types[{index}]", listed_type)


def _layer_type(layer: LayerSpec) -> str:
    """What `layer_types` would call this layer."""
    if layer.attention.top_k:
        return "indexed_attention"
    if layer.recurrence:
        return "linear_attention"
    return "sliding_attention" if layer.attention.window else "full_attention"


def not_obeyed(key: str, value: Any) -> Refusal:
    """The refusal for a key that changes the model in a way that is not supported."""
    return Refusal(
        f"config.json sets {key} to {value!r:.80}, which changes the model and is not supported for this architecture.",
        "If the checkpoint was not trained with it, remove it or set it to null with --hf-overrides.",
    )
