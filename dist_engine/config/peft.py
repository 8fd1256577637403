"""An adapter's adapter_config.json, as PEFT writes it."""

import math
import re
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from dist_engine.config.files import ADAPTER_CONFIG, ModelFiles
from dist_engine.errors import Refusal

# The keys that, if set, make an adapter something other than W + scale * B @ A.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias on B",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained rows of the embedding",
}
# PEFT rewrites the base weights whenever it loads an adapter that was initialized in one of these ways.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
MERGE_HINT = "Merge it into its base model with PEFT's merge_and_unload, and serve the result."
_Rank = Annotated[int, Meta(ge=1, le=4096)]


class PeftConfig(Struct, frozen=True):
    """The keys that decide an adapter's result, with PEFT's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    modules_to_save: list[str] = []

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        """Refuses every kind of adapter but plain LoRA."""
        keys = files.read_json(ADAPTER_CONFIG)
        if keys is None:
            raise Refusal(f"Adapter {files.name!r} has no {ADAPTER_CONFIG}.", "Give the folder that PEFT saved.")
        variant = _variant(keys)
        if variant:
            raise Refusal(f"Adapter {files.name!r} uses {variant}, which is not supported.", MERGE_HINT)
        try:
            config = msgspec.convert({key: value for key, value in keys.items() if value is not None}, cls)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                _compile(pattern)
        except (msgspec.ValidationError, re.error) as error:
            raise Refusal(f"The {ADAPTER_CONFIG} of {files.name!r} is not valid: {error}.") from None
        return config

    @property
    def highest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank(self, module: str) -> int:
        return self._look_up(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._look_up(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _look_up(self, patterns: dict[str, Any], module: str, default: Any) -> Any:
        """Return the value of the first pattern that matches. PEFT matches a targeted parameter by its own name."""
        weight = f"{module}.weight"
        is_parameter = any(f".{weight}".endswith(f".{target}") for target in self.target_parameters)
        for pattern, value in patterns.items():
            if _compile(pattern).match(weight if is_parameter else module):
                return value
        return default


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def _variant(keys: dict[str, Any]) -> str | None:
    """Name what makes an adapter other than plain LoRA."""
    if keys.get("peft_type", "LORA") != "LORA":
        return f"peft_type {keys['peft_type']!r:.50}"
    for key, name in _VARIANTS.items():
        if keys.get(key):
            return f"{name} ({key})"
    init = str(keys.get("init_lora_weights")).lower()
    if init.startswith(_INITS_THAT_CHANGE_THE_BASE):
        return f"base weights that PEFT changes (init_lora_weights {init!r:.50})"
    return None
