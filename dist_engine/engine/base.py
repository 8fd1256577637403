"""What `LLM` and `AsyncLLM` share."""

import itertools
import weakref
from collections.abc import Sequence
from os import PathLike
from typing import Any, Self

from dist_engine.config.arguments import engine_settings
from dist_engine.console import log, start_log
from dist_engine.engine.core import Engine
from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.engine.params import LoRARequest, SamplingParams
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Adapter

Loras = LoRARequest | Sequence[LoRARequest | None] | None


class BaseLLM:
    """Owns an engine. The keyword arguments are the command line's flags, with underscores."""

    _offline = False  # see `EngineConfig.offline`

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        start_log()
        settings.pop("disable_log_stats", None)  # vLLM takes it here too, but only a server logs statistics
        self._engine = Engine(engine_settings({"model": model, **settings}, log.info), self._offline)
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._request_ids = itertools.count()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, from its generation config."""
        return SamplingParams(**self._engine.input_processor.generation_config.defaults)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._engine.input_processor.require_tokenizer().pretrained

    def status(self) -> dict[str, Any]:
        """What a server's /status would say."""
        return self._engine.status()

    def close(self) -> None:
        """End the ranks and free their memory. Also happens when the object is collected or the program ends."""
        self._finalizer()

    def _with_adapters(self, requests: list[TokenizedRequest], lora_request: Loras) -> list[TokenizedRequest]:
        """Read the adapters. `lora_request` is for all the requests, or is a list with an entry for each."""
        if lora_request is None:
            return requests
        loras = lora_request if isinstance(lora_request, Sequence) else [lora_request] * len(requests)
        if len(loras) != len(requests) or not all(isinstance(lora, LoRARequest | None) for lora in loras):
            message = (
                f"lora_request must be a LoRARequest, or a list with one or None for each of {len(requests)} prompts."
            )
            raise InvalidRequest(message, "lora_request")
        adapters = {lora: self._read_adapter(lora) for lora in set(loras) if lora}
        return [
            request.with_adapter(lora.lora_name, adapters[lora]) if lora else request
            for request, lora in zip(requests, loras, strict=True)
        ]

    def _read_adapter(self, lora: LoRARequest) -> Adapter:
        if self._engine.adapters is None:
            raise InvalidRequest("lora_request needs an engine that was started with enable_lora=True.", "lora_request")
        return self._engine.adapters.for_request(lora)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
