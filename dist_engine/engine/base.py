"""What `LLM` and `AsyncLLM` share."""

import itertools
import weakref
from os import PathLike
from typing import Any, Self

from dist_engine.config.arguments import engine_settings
from dist_engine.console import log, start_log
from dist_engine.engine.core import Engine
from dist_engine.engine.params import SamplingParams
from dist_engine.errors import InvalidRequest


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

    def _check_call(self, lora_request: object) -> None:
        """Refuse a call from a forked process, or one with an adapter."""
        self._engine.check_process()
        if lora_request is not None:
            raise InvalidRequest("lora_request is not supported. Merge the adapter into the model.", "lora_request")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
