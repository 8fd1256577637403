"""Sampling defaults and end tokens, as the model's authors gave them."""

from dataclasses import dataclass, replace
from typing import Any

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.validation import check_sampling
from dist_engine.errors import InvalidRequest, Refusal

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any]  # arguments of `SamplingParams`
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, config: EngineConfig, tokenizer_end: int | None) -> "GenerationConfig":
        model = (config.files.read_json("config.json") or {}) | (config.settings.hf_overrides or {})
        saved = config.files.read_json("generation_config.json") or {}
        text_model = model.get("text_config") or {}
        ends = saved.get("eos_token_id", model.get("eos_token_id", text_model.get("eos_token_id")))
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer_end]
        saved = _sampling_source(config, saved) | (config.settings.override_generation_config or {})
        defaults = {key: saved[key] for key in _SAMPLING_KEYS if saved.get(key) is not None}
        if saved.get("do_sample") is False:
            defaults["temperature"] = 0.0
        if saved.get("max_new_tokens"):
            defaults["max_tokens"] = saved["max_new_tokens"]
        if saved.get("min_new_tokens"):
            defaults["min_tokens"] = saved["min_new_tokens"]
        try:
            check_sampling(replace(SamplingParams(max_tokens=None), **defaults), config, frozenset())
        except InvalidRequest as error:
            hint = "Fix it with --override-generation-config, or ignore it with --generation-config vllm."
            raise Refusal(f"The generation config cannot be used: {error}", hint) from None
        return cls(
            defaults, frozenset(end for end in ends if isinstance(end, int) and 0 <= end < config.model.vocab_size)
        )


def _sampling_source(config: EngineConfig, models_own: dict[str, Any]) -> dict[str, Any]:
    source = config.settings.generation_config
    if source in ("auto", "vllm"):
        return models_own if source == "auto" else {}
    found = ModelFiles(source, download_dir=config.files.download_dir).read_json("generation_config.json")
    if found is None:
        raise Refusal(f"--generation-config {source} holds no generation_config.json.")
    return found
