"""The engine's adapters, by name. They are read once, in its own process, and kept in memory."""

import os
import threading
from typing import NamedTuple

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.engine.params import LoRARequest
from dist_engine.errors import InvalidRequest, Refusal
from dist_engine.protocol import Adapter

_MAX_NAME = 256


class NamedAdapter(NamedTuple):
    adapter: Adapter
    path: str
    base_model_name: str | None = None


def _check_name(name: object) -> None:
    """A name travels to the replicas, and shows in metrics and KV events."""
    if not (isinstance(name, str) and name.isprintable() and len(name) <= _MAX_NAME):
        raise InvalidRequest(f"lora_name must be printable text of at most {_MAX_NAME} characters.", "lora_name")


class AdapterRegistry:
    """Thread-safe. A request keeps the adapter that it started with, whatever becomes of the name."""

    def __init__(self, config: EngineConfig) -> None:
        """Reads the adapters that the flags name, or refuses."""
        from dist_engine.models.adapter_reader import AdapterReader  # which imports torch and the model

        assert config.lora is not None
        self._reader = AdapterReader(config)
        self._download_dir = config.settings.download_dir
        self._max_requested = config.lora.max_cpu_loras
        self._lock = threading.Lock()  # for changes
        self._default = self._reader.read(config.lora.default) if config.lora.default else None
        # It is replaced and never changed, so readers need no lock.
        self.named = {
            module.name: NamedAdapter(self._read(module.path), module.path, module.base_model_name)
            for module in config.lora.modules
        }
        self._requested: dict[tuple[int, str], Adapter] = {}  # by a `LoRARequest`'s id and path, the oldest first

    def find(self, name: str) -> Adapter | None:
        """Return the adapter of a name. The empty name has the one that was given as the model, if any."""
        if not name:
            return self._default
        named = self.named.get(name)
        return named.adapter if named else None

    def load(self, name: str, path: str, replaces: bool) -> None:
        """If this raises, the name means what it did before."""
        _check_name(name)
        with self._lock:
            if name in self.named and not replaces:
                message = f"The adapter {name!r:.200} has already been loaded. To replace it, set load_inplace."
                raise InvalidRequest(message, "lora_name")
            self.named = self.named | {name: NamedAdapter(self._read_for_caller(path), path)}

    def unload(self, name: str) -> bool:
        """Return whether there was such an adapter."""
        with self._lock:
            was_loaded = name in self.named
            self.named = {other: named for other, named in self.named.items() if other != name}
        return was_loaded

    def for_request(self, request: LoRARequest) -> Adapter:
        """Return a Python caller's adapter. The latest --max-cpu-loras are not read again."""
        _check_name(request.lora_name)
        path = os.fspath(request.lora_path)
        key = (request.lora_int_id, path)
        with self._lock:
            adapter = self._requested.pop(key, None)
            if adapter is None or request.load_inplace:
                adapter = self._read_for_caller(path)
            self._requested[key] = adapter
            if len(self._requested) > self._max_requested:
                del self._requested[next(iter(self._requested))]
        return adapter

    def _read(self, path: str) -> Adapter:
        return self._reader.read(ModelFiles(path, download_dir=self._download_dir))

    def _read_for_caller(self, path: str) -> Adapter:
        try:
            return self._read(path)
        except (Refusal, OSError, RuntimeError) as error:  # the last for ~nobody, and for JSON that is too deep
            raise InvalidRequest(str(error), "lora_path") from None
