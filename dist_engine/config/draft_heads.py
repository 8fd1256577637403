"""Describes the draft heads, which read their target's hidden states: MTP layers and EAGLE-3."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from dist_engine.config.families import describe, read_family
from dist_engine.config.hf_config import Json, overridden
from dist_engine.config.model import ModelSpec
from dist_engine.config.options import Count
from dist_engine.errors import Refusal, quote

_EAGLE3_LAYERS = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# Variants that NVIDIA's heads can name, and the values that we compute.
_EAGLE3_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


class Eagle3Spec(Struct, frozen=True, kw_only=True):
    """What varies between EAGLE-3 heads. The switches have the names that the `speculators` package gives them."""

    feature_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    draft_vocab_size: Count
    num_tokens: Annotated[int, Meta(ge=1, le=32)] | None = None  # the draft length that the checkpoint suggests
    norm_before_residual: bool = False  # the first layer's residual is the normalised hidden states
    norm_before_fc: bool = False  # one norm over all the features
    fc_norm: bool = False  # one norm for each feature
    norm_output: bool = False  # the next pass reads the output after the final norm
    embed_requires_grad: bool = False  # it has trained an embedding of its own


def describe_mtp(saved: Json, overrides: Json, target: ModelSpec) -> ModelSpec:
    """The first MTP layer in the target's checkpoint, which makes every token of a draft."""
    family, config = read_family(saved, overrides)
    head = family.mtp
    if head is None:
        raise Refusal(
            f"The method mtp needs the MTP layer of a DeepSeek, GLM, Nemotron, Qwen3.5 or Qwen3-Next model, "
            f"and this is a {target.architecture}. Use the method eagle3, draft_model or ngram."
        )
    if not config.get(head.count_key, head.default_count):
        raise Refusal(
            f"The method mtp needs an MTP layer, and config.json's {head.count_key} counts none. "
            "Use the method eagle3, draft_model or ngram."
        )
    if config.get("mtp_use_dedicated_embeddings"):
        raise Refusal("config.json sets mtp_use_dedicated_embeddings, which is not supported. Use another method.")
    return structs.replace(head.describe(config, target), implementation=head.implementation)


def is_eagle3(config: Json) -> bool:
    """Whether a config.json is that of an EAGLE-3 head."""
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    return "eagle3" in names or ("draft_vocab_size" in config and "speculators_model_type" not in config)


def describe_eagle3(config: Json, target: ModelSpec) -> tuple[ModelSpec, Eagle3Spec]:
    """An EAGLE-3 head, in the format of EAGLE's authors or in that of `speculators`, which nests the layers' keys."""
    if target.streams:
        raise Refusal(f"The method eagle3 does not support the residual streams of {target.architecture}. Use mtp.")
    if not is_eagle3(config):
        raise Refusal("Its config.json is not that of an EAGLE-3 head. A whole model needs the method draft_model.")
    try:
        _refuse_variants(config)
        model = _eagle3_layers(config.get("transformer_layer_config") or config, config.get("quantization_config"))
        keys = _eagle3_keys(config, model, target)
        spec = msgspec.convert(keys, Eagle3Spec)
    except (TypeError, AttributeError, LookupError, msgspec.ValidationError) as error:
        raise Refusal(f"Its config.json holds a value that cannot be used: {quote(error)}") from None

    num_layers = target.num_layers
    valid_in_order = [index for index in range(num_layers + 1) if index in spec.feature_layers]
    if list(spec.feature_layers) != valid_in_order:
        raise Refusal(
            f"It reads the inputs of layers {list(spec.feature_layers)}, which must be in rising order and among "
            f"the target's {num_layers}. Layer {num_layers} is the last one's output."
        )
    width = keys.get("target_hidden_size", model.hidden_size)
    if width != model.hidden_size:
        raise Refusal(f"Its target_hidden_size {width} is not its hidden size {model.hidden_size}, as it must be.")
    if spec.draft_vocab_size > model.vocab_size:
        raise Refusal(f"Its draft_vocab_size {spec.draft_vocab_size} is more than its vocab_size {model.vocab_size}.")
    return model, spec


def _refuse_variants(config: Json) -> None:
    nested = config.get("eagle_config") or {}
    for key, value in _EAGLE3_FIXED.items():
        if nested.get(key, value) != value:
            raise Refusal(f"Its config.json sets eagle_config.{key} to {nested[key]}, which is not supported.")


def _eagle3_keys(config: Json, head: ModelSpec, target: ModelSpec) -> Json:
    """The config's keys at one level, with every field of `Eagle3Spec` that has no default."""
    flat = (config.get("eagle_config") or {}) | config
    proposals = (config.get("speculators_config") or {}).get("proposal_methods") or [{}]
    keys = {key: value for key, value in flat.items() if value is not None}
    keys.setdefault("draft_vocab_size", head.vocab_size)
    keys["num_tokens"] = proposals[0].get("speculative_tokens")
    keys["feature_layers"] = _feature_layers(config, target.num_layers)
    return keys


def _feature_layers(config: Json, num_layers: int) -> list[int]:
    """The target's layers whose inputs the head reads.

    One key has two meanings. At the top level it names layers by their inputs, and under `eagle_config` by their
    outputs.
    """
    key = "eagle_aux_hidden_state_layer_ids"
    if config.get(key):
        return config[key]
    outputs = (config.get("eagle_config") or {}).get(key)
    if outputs:
        return [layer + 1 for layer in outputs]
    return [2, num_layers // 2, num_layers - 3]


def _eagle3_layers(saved: Json, quantization: Json | None) -> ModelSpec:
    """Llama's or Qwen3's layers. Unlike those families', they can have any windows and rotate part of a head."""
    config = overridden(saved, {})
    model_type = saved.get("model_type", "llama")
    if model_type not in _EAGLE3_LAYERS:
        raise Refusal(f"Its layers are of the type {model_type}. Supported types: {', '.join(_EAGLE3_LAYERS)}.")
    as_family = {
        "architectures": [_EAGLE3_LAYERS[model_type]],
        "quantization_config": quantization,
        # The family would refuse or misread these, so they are applied below.
        "layer_types": None,
        "use_sliding_window": None,
        "partial_rotary_factor": None,
    }
    model = describe(config | as_family)

    layer_types = config.get("layer_types") or [None] * model.num_layers
    rotary_fraction = config.get("partial_rotary_factor") or 1
    layers = []
    for layer, layer_type in zip(model.layers, layer_types, strict=False):
        window = config.get("sliding_window") if layer_type == "sliding_attention" else None
        attention = structs.replace(layer.attention, window=window)
        rope = structs.replace(layer.rope, dim=int(layer.rope.dim * rotary_fraction))
        layers.append(structs.replace(layer, attention=attention, rope=rope))
    return structs.replace(
        model,
        implementation="eagle3:Eagle3",
        layers=tuple(layers),
        tied_embeddings=False,
        qk_norm=model_type == "qwen3",
    )
