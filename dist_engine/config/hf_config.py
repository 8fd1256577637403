"""What every family's config.json shares: keys with two spellings, RoPE, and keys that must not go unread."""

from typing import Any

from dist_engine.config.model import LayerSpec, Rope
from dist_engine.errors import Refusal

Json = dict[str, Any]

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
_FIXED_IN_ROPE = (
    "llama_4_scaling_beta",
    "short_mscale",
    "long_mscale",
    "rope_dim",
    "full_attention",
    "sliding_attention",
)


def overridden(config: Json, overrides: Json) -> Json:
    """A config under `--hf-overrides`, with one spelling of RoPE. Any spelling of a key overrides any other."""
    merged = _one_rope_spelling(config) | _one_rope_spelling(overrides)
    for names in _SYNONYMS:
        if given := [name for name in names if name in overrides]:
            merged |= dict.fromkeys(names, overrides[given[0]])
    if overrides.keys() & _INDEXER_SCHEDULE:  # a saved list of layers would outrank the override
        merged |= {key: overrides.get(key) for key in ("indexer_types", "index_topk_pattern")}
    return merged


def text_model(config: Json, overrides: Json) -> Json:
    """A multimodal model's `text_config`. An override reaches it from under that key, or from the top level."""
    outer = {key: config[key] for key in _OF_THE_WHOLE if config.get(key) is not None}
    text = overridden(config["text_config"], outer)
    return overridden(overridden(text, overrides), overrides.get("text_config") or {})


def _one_rope_spelling(config: Json) -> Json:
    """The scaling under `rope_parameters`, and its base at the top level. As in transformers, the inner value wins."""
    if not (spelled := [config[key] or {} for key in _ROPE_SPELLINGS if key in config]):
        return config
    base = {key: each[key] for each in reversed(spelled) for key in _ROPE_BASE if each.get(key) is not None}
    scaling = {key: value for key, value in (spelled[0] or spelled[-1]).items() if key not in _ROPE_BASE}
    return {key: config[key] for key in config.keys() - _ROPE_SPELLINGS} | base | {"rope_parameters": scaling}


def read_rope(
    config: Json, dim: int, interleaved: bool = False, renamed: Json | None = None, obeyed: tuple[str, ...] = ()
) -> Rope:
    """`renamed` has the family's own names for RoPE types, and `obeyed` the keys that other families refuse."""
    scaling: Json = dict(config.get("rope_parameters") or {})
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    kind = (renamed or {}).get(kind, kind)
    if kind not in _ROPE_NEEDS:
        raise Refusal(f"RoPE type {kind!r} is not supported.", f"Supported types: {', '.join(_ROPE_NEEDS)}.")
    if missing := [key for key in _ROPE_NEEDS[kind] if key not in scaling]:
        raise Refusal(f"RoPE type {kind!r} needs {', '.join(missing)} in config.json.")
    if unread := [key for key in _FIXED_IN_ROPE if scaling.get(key) and key not in obeyed]:
        raise not_obeyed(unread[0], scaling[unread[0]])
    if "factor" in scaling and not {"rope_type", "type"} & scaling.keys():
        raise Refusal("The RoPE scaling has a factor but no rope_type.", f"Name one of: {', '.join(_ROPE_NEEDS)}.")
    original, longest = "original_max_position_embeddings", config["max_position_embeddings"]
    scaling[original] = config.get(original) or scaling.get(original) or longest
    scaling["factor"] = scaling.get("factor") or longest / scaling[original]
    return Rope(kind, config["rope_theta"], dim, interleaved, scaling)


def longest_context(config: Json, rope: Rope) -> int:
    longest = config["max_position_embeddings"]
    if dual_chunks := config.get("dual_chunk_attention_config"):  # without them, Qwen's 1M models reach only so far
        longest = min(longest, dual_chunks.get("original_max_position_embeddings", longest))
    if rope.kind == "yarn":
        return max(longest, int(rope.scaling["original_max_position_embeddings"] * rope.scaling["factor"]))
    return int(longest * rope.scaling["factor"]) if rope.kind == "linear" else longest


# As Granite, and older releases of transformers, spell them.
_LAYER_TYPE_ALIASES = {"attention": "full_attention", "deepseek_sparse_attention": "indexed_attention"}


def refuse_unread_keys(config: Json, layers: tuple[LayerSpec, ...], fixed: Json) -> None:
    """`fixed` adds a family's own keys to those above, or frees one that it reads by giving None for it."""
    for key, values in (_FIXED | fixed).items():
        if values is not None and config.get(key) not in (None, *values):
            raise not_obeyed(key, config[key])
    for index, (layer, kind) in enumerate(zip(layers, config.get("layer_types") or (), strict=False)):
        read = "linear" if layer.delta_net else "sliding" if layer.attention.window else "full"
        read = "indexed" if layer.attention.top_k else read
        # Without a window's length, a sliding layer is a full one.
        unbounded = not config.get("sliding_window") or config.get("use_sliding_window") is False
        if _LAYER_TYPE_ALIASES.get(kind, kind) != f"{read}_attention" and not (
            kind == "sliding_attention" and unbounded
        ):
            raise not_obeyed(f"layer_types[{index}]", kind)


def not_obeyed(key: str, value: Any) -> Refusal:
    return Refusal(
        f"config.json sets {key} to {value!r:.80}, which changes the model and is not supported for this architecture.",
        "If the checkpoint was not trained with it, remove it or set it to null with --hf-overrides.",
    )
