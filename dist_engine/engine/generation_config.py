"""Sampling defaults and end tokens, as the model's authors gave them."""

from dataclasses import dataclass, replace
from typing import Any

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.validation import check_sampling
from dist_engine.errors import InvalidRequest, Refusal

Json = dict[str, Any]

# From a generation config's keys to those of `SamplingParams`.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
_OVERRIDABLE = (*_SAMPLING_KEYS, "do_sample", "eos_token_id")


@dataclass(frozen=True)
class GenerationConfig:
    """The model's generation_config.json, after `--generation-config` and `--override-generation-config`."""

    defaults: dict[str, Any]  # arguments of `SamplingParams`
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, config: EngineConfig, tokenizer_eos: int | None) -> "GenerationConfig":
        model_file = config.files.read_json("generation_config.json") or {}
        chosen = _chosen_config(config, model_file)
        overrides = config.settings.override_generation_config or {}
        unknown = [key for key in overrides if key not in _OVERRIDABLE]
        if unknown:
            raise Refusal(
                f"--override-generation-config cannot set {', '.join(unknown)}.",
                f"It can set: {', '.join(_OVERRIDABLE)}.",
            )
        defaults = _sampling_defaults(chosen, overrides)
        try:
            check_sampling(replace(SamplingParams(max_tokens=None), **defaults), config, frozenset())
        except InvalidRequest as error:
            hint = "Fix it with --override-generation-config, or ignore it with --generation-config vllm."
            raise Refusal(f"The generation config cannot be used: {error}", hint) from None

        ends = [*_end_tokens(config, model_file | chosen | overrides), tokenizer_eos]
        in_vocabulary = (end for end in ends if isinstance(end, int) and 0 <= end < config.model.vocab_size)
        return cls(defaults, frozenset(in_vocabulary))


def _chosen_config(config: EngineConfig, model_file: Json) -> Json:
    """The generation config that `--generation-config` names."""
    source = config.settings.generation_config
    if source == "auto":
        return model_file
    if source == "vllm":
        return {}
    found = ModelFiles(source, download_dir=config.files.download_dir).read_json("generation_config.json")
    if found is None:
        raise Refusal(f"--generation-config {source} holds no generation_config.json.")
    return found


def _sampling_defaults(saved: Json, overrides: Json) -> Json:
    """Arguments of `SamplingParams`, from a generation config and its overrides.

    `"do_sample": false` means temperature 0, unless it is the saved value and the temperature is overridden.
    """
    values = saved | overrides
    defaults = {ours: values[key] for key, ours in _SAMPLING_KEYS.items() if values.get(key) is not None}
    if defaults.get("max_tokens") == 0:
        del defaults["max_tokens"]
    decides_sampling = overrides if overrides.get("temperature") is not None else values
    if decides_sampling.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _end_tokens(config: EngineConfig, generation_config: Json) -> list[Any]:
    """The generation config's end tokens, or else those of config.json."""
    model = (config.files.read_json("config.json") or {}) | (config.settings.hf_overrides or {})
    for source in (generation_config, model, model.get("text_config") or {}):
        ends = source.get("eos_token_id")
        if ends is not None:
            return ends if isinstance(ends, list) else [ends]
    return []
