"""Reads --speculative-config, describes its drafter, and refuses one that does not fit its target."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, structs

from dist_engine.config.draft_heads import Eagle3Spec, describe_eagle3, describe_mtp, is_eagle3
from dist_engine.config.families import describe
from dist_engine.config.files import ModelFiles
from dist_engine.config.model import LayerSpec, ModelSpec
from dist_engine.config.options import Count, flag
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

Method = Literal["mtp", "eagle3", "draft_model", "ngram"]

# Each method under its own name, and under vLLM's other names for it.
_METHOD_NAMES: dict[str, Method] = {
    "mtp": "mtp",
    "deepseek_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "eagle3": "eagle3",
    "draft_model": "draft_model",
    "ngram": "ngram",
    "[ngram]": "ngram",
    "ngram_gpu": "ngram",
}
# The settings that stand for one key of --speculative-config.
_SHORT_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
# vLLM's keys on which no result depends, and what happens in their place.
_IGNORED = {
    "draft_tensor_parallel_size": "the drafter is split like its target",
    "quantization": "a drafter runs in the format of its checkpoint",
    **dict.fromkeys(
        ("enforce_eager", "attention_backend", "moe_backend", "kv_cache_dtype", "max_model_len", "code_revision"),
        "the drafter runs with its target's settings",
    ),
    "disable_by_batch_size": "the draft length follows acceptance and load",
    **dict.fromkeys(
        ("draft_sample_method", "use_local_argmax_reduction", "disable_padded_drafter_batch"),
        "drafts are always sampled as their target's tokens are",
    ),
}
_DEFAULT_LOOKUP = 5  # as in vLLM
_EXAMPLE = """For example: --speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'."""


class _SpeculativeConfig(Struct, kw_only=True):
    """The keys of --speculative-config, as the user gave them."""

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=32)] | None = None
    num_speculative_tokens_per_batch_size: tuple[tuple[Count, Count, Annotated[int, Meta(ge=0)]], ...] = ()
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Count | None = None


class Speculation(Struct, frozen=True, kw_only=True):
    """How the engine drafts tokens, with every default filled in."""

    method: Method
    num_tokens: int  # the most in one draft
    # (first batch size, last batch size, draft length). In such a range, that length replaces the measured one.
    fixed_lengths: tuple[tuple[int, int, int], ...] = ()
    # The shortest and the longest run of last tokens that `ngram` looks for.
    lookup_min: int = 0
    lookup_max: int = 0
    # The drafter, for all but `ngram`. Its spec lists the target's layers before its own.
    model: ModelSpec | None = None
    files: ModelFiles | None = None
    eagle3: Eagle3Spec | None = None
    notes: tuple[str, ...] = ()  # for the start-up log

    def applied_to(self, target: ModelSpec) -> ModelSpec:
        """The target's spec, with what the drafter adds to its cache and reads from its layers."""
        features: tuple[int, ...] = ()
        if self.eagle3:
            features = self.eagle3.feature_layers
        elif self.method == "mtp":
            features = (target.num_layers,)
        return structs.replace(
            target,
            layers=tuple(map(self._with_room_for_drafts, target.layers)),
            draft_layers=self.model.layers[target.num_layers :] if self.model else (),
            feature_layers=features,
            normalizes_last_feature=self.method == "mtp" and not (self.model and self.model.streams),
        )

    def _with_room_for_drafts(self, layer: LayerSpec) -> LayerSpec:
        if layer.ngrams:
            layer = structs.replace(layer, ngrams=structs.replace(layer.ngrams, draft_tokens=self.num_tokens))
        if layer.recurrence is None:
            return layer
        return structs.replace(layer, recurrence=structs.replace(layer.recurrence, draft_tokens=self.num_tokens))


@dataclass(frozen=True)
class _DrafterSource:
    """A drafter that has weights, and where those are."""

    method: Method
    model: ModelSpec
    files: ModelFiles
    eagle3: Eagle3Spec | None = None

    @property
    def default_num_tokens(self) -> int | None:
        if self.method == "mtp":
            return 1
        return self.eagle3.num_tokens if self.eagle3 else None


def read_speculation(settings: Settings, files: ModelFiles, target: ModelSpec, max_len: int) -> Speculation | None:
    """The speculation that the settings ask for, if any. `files` are the target's."""
    given = _given_keys(settings)
    if given is None:
        return None
    keys = _read_keys(given)
    notes = [f"{_key(name)} changes nothing here: {_IGNORED[name]}" for name in given if name in _IGNORED]
    method = _named_method(keys)
    if method == "ngram":
        return _ngram(keys, tuple(notes))
    for name in ("prompt_lookup_min", "prompt_lookup_max"):
        if name in given:
            notes.append(f"{_key(name)} changes nothing here: it is for the method ngram")

    if method == "mtp":
        drafter = _mtp_drafter(keys, settings, files, target)
    else:
        drafter = _separate_drafter(keys, method, settings, target)
        problems = list(_drafter_problems(settings, drafter.model, target, drafter.method, max_len))
        if problems:
            raise Refusal("\n".join(f"The drafter {keys.model!r} {problem}" for problem in problems))
    # A draft is only a guess, so the drafter can lose all of its windows where the user wants none.
    model = drafter.model.within(0 if settings.disable_sliding_window else max_len)
    num_tokens = _num_tokens(keys, drafter.default_num_tokens)
    return Speculation(
        method=drafter.method,
        num_tokens=num_tokens,
        fixed_lengths=_fixed_lengths(keys, num_tokens),
        model=_numbered_after(target.within(max_len), model),
        files=drafter.files,
        eagle3=drafter.eagle3,
        notes=tuple(notes),
    )


def _named_method(keys: _SpeculativeConfig) -> Method | None:
    """The method that the keys name. None leaves it to the drafter's config.json."""
    if not keys.method:
        return "ngram" if _names_ngram(keys.model) else None
    if keys.method not in _METHOD_NAMES:
        supported = ", ".join(get_args(Method))
        raise Refusal(f"Speculation method {keys.method!r} is not supported. Use one of: {supported}.")
    return _METHOD_NAMES[keys.method]


def _mtp_drafter(keys: _SpeculativeConfig, settings: Settings, files: ModelFiles, target: ModelSpec) -> _DrafterSource:
    if keys.model not in (None, settings.model, files.name):
        raise Refusal(f"The method mtp reads the target's own checkpoint. Drop {_key('model')} {keys.model}.")
    model = describe_mtp(files.read_config(), settings.hf_overrides or {}, target)
    return _DrafterSource("mtp", model, files)


def _separate_drafter(
    keys: _SpeculativeConfig, method: Method | None, settings: Settings, target: ModelSpec
) -> _DrafterSource:
    """A drafter with a checkpoint of its own: an EAGLE-3 head, or a whole model."""
    if not keys.model:
        needs = f"a model for the method {method}" if method else "a method or a model"
        raise Refusal(f"--speculative-config needs {needs}. {_EXAMPLE}")
    try:
        files = ModelFiles(keys.model, keys.revision, settings.download_dir).pinned()
        config = files.read_config()
        if method == "eagle3" or (method is None and is_eagle3(config)):
            model, eagle3 = describe_eagle3(config, target)
            return _DrafterSource("eagle3", model, files, eagle3)
        if is_eagle3(config):
            raise Refusal("It is an EAGLE-3 head. Use the method eagle3.")
        return _DrafterSource("draft_model", describe(config), files)
    except Refusal as refusal:
        raise Refusal(f"The drafter {keys.model!r} cannot be used. {refusal}") from None


def _key(name: str) -> str:
    return f"--speculative-config.{name}"


def _names_ngram(model: str | None) -> bool:
    return model in ("ngram", "[ngram]")


def _given_keys(settings: Settings) -> dict[str, Any] | None:
    """The JSON flag and the short ones as one mapping, or None if no flag asks for speculation."""
    given = {name: value for name, value in (settings.speculative_config or {}).items() if value is not None}
    for name, key in _SHORT_FLAGS.items():
        value = getattr(settings, name)
        if value is None:
            continue
        if key not in given:
            given[key] = value
        elif given[key] != value:
            raise Refusal(f"{flag(name)} {value} conflicts with {_key(key)} {given[key]}. Keep one.")
    if not given and settings.speculative_config is None:
        return None
    return given


def _read_keys(given: dict[str, Any]) -> _SpeculativeConfig:
    known = _SpeculativeConfig.__struct_fields__
    problems = []
    for name in given:
        if name in known or name in _IGNORED:
            continue
        close = difflib.get_close_matches(name, [*known, *_IGNORED], n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(known)}."
        problems.append(f"{_key(name)} is not supported. {hint}")
    if problems:
        raise Refusal("\n".join(problems))
    try:
        return msgspec.convert(given, _SpeculativeConfig, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(f"--speculative-config holds a value that cannot be used: {error}.") from None


def _num_tokens(keys: _SpeculativeConfig, default: int | None) -> int:
    num_tokens = keys.num_speculative_tokens or default
    if not num_tokens:
        raise Refusal(f"--speculative-config needs num_speculative_tokens, the most tokens in a draft. {_EXAMPLE}")
    return num_tokens


def _fixed_lengths(keys: _SpeculativeConfig, num_tokens: int) -> tuple[tuple[int, int, int], ...]:
    ranges = sorted(keys.num_speculative_tokens_per_batch_size)
    previous_last = 0
    for first, last, _ in ranges:
        if not previous_last < first <= last:
            raise Refusal(
                f"In {_key('num_speculative_tokens_per_batch_size')}, the range from {first} to {last} is empty or "
                "overlaps another. Give each as [first batch size, last batch size, draft length]."
            )
        previous_last = last
    return tuple((first, last, min(length, num_tokens)) for first, last, length in ranges)


def _ngram(keys: _SpeculativeConfig, notes: tuple[str, ...]) -> Speculation:
    if keys.model and not _names_ngram(keys.model):
        raise Refusal(f"The method ngram drafts from a request's own tokens. Drop {_key('model')} {keys.model}.")
    shortest = keys.prompt_lookup_min or keys.prompt_lookup_max or _DEFAULT_LOOKUP
    longest = keys.prompt_lookup_max or shortest
    if shortest > longest:
        raise Refusal(f"{_key('prompt_lookup_min')} {shortest} is more than prompt_lookup_max {longest}.")
    num_tokens = _num_tokens(keys, default=None)
    return Speculation(
        method="ngram",
        num_tokens=num_tokens,
        fixed_lengths=_fixed_lengths(keys, num_tokens),
        lookup_min=shortest,
        lookup_max=longest,
        notes=notes,
    )


def _drafter_problems(
    settings: Settings, drafter: ModelSpec, target: ModelSpec, method: Method, max_len: int
) -> Iterator[str]:
    """Why a drafter does not fit its target. Each continues a sentence that begins "The drafter"."""
    if drafter.vocab_size != target.vocab_size:
        yield (
            f"has a vocabulary of {drafter.vocab_size} ids, and its target one of {target.vocab_size}. "
            "Use a drafter with the target's vocabulary."
        )
    if method == "eagle3" and drafter.hidden_size != target.hidden_size:
        yield (
            f"has a hidden size of {drafter.hidden_size}, and its target one of {target.hidden_size}. "
            "Use a head that was trained for this target."
        )
    if settings.tensor_parallel_size > drafter.num_heads:
        yield (
            f"is split like its target, and has {drafter.num_heads} query heads, "
            f"too few for {settings.spelled('tensor_parallel_size')}. Use 1 to {drafter.num_heads}."
        )
    if any(layer.recurrence for layer in drafter.layers):
        yield "is a hybrid, and a drafter cannot have a recurrent state. Use one with only attention."
    # An EAGLE-3 head names the length of its training samples, and runs at any length.
    if method == "draft_model" and drafter.max_len < max_len:
        yield (
            f"has a context of {drafter.max_len} tokens, and requests can have {max_len}. "
            f"Use --max-model-len {drafter.max_len} or less."
        )
    if drafter.long_rope_after != target.long_rope_after:
        yield "and its target must both use LongRoPE from the same length, or neither. Use another drafter."


def _numbered_after(target: ModelSpec, drafter: ModelSpec) -> ModelSpec:
    """Number the drafter's layers after the target's, so that the two share their cache groups."""
    first_layer = target.num_layers
    layers = list(target.layers)
    for layer in drafter.layers:
        if layer.kv_from is not None:
            layer = structs.replace(layer, kv_from=first_layer + layer.kv_from)
        layers.append(layer)
    return structs.replace(drafter, layers=tuple(layers), first_layer=first_layer)
