"""Sampling defaults and end tokens, as the model's authors gave them."""

from dataclasses import dataclass
from typing import Any

from dist_engine.config.engine import EngineConfig

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any]  # arguments of `SamplingParams`
    end_tokens: frozenset[int]

    @classmethod
    def of(cls, config: EngineConfig, tokenizer_end: int | None) -> "GenerationConfig":
        model = (config.files.read_json("config.json") or {}) | (config.settings.hf_overrides or {})
        saved = config.files.read_json("generation_config.json") or {}
        ends = saved.get("eos_token_id", model.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer_end]
        defaults = {key: saved[key] for key in _SAMPLING_KEYS if saved.get(key) is not None}
        if saved.get("do_sample") is False:
            defaults["temperature"] = 0.0
        if saved.get("max_new_tokens"):
            defaults["max_tokens"] = saved["max_new_tokens"]
        return cls(
            defaults, frozenset(end for end in ends if isinstance(end, int) and 0 <= end < config.model.vocab_size)
        )
