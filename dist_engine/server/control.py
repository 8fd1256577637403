"""What routes need from the front process: its state, and commands for all replicas."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from prometheus_client import generate_latest

from dist_engine.engine.adapters import AdapterRegistry
from dist_engine.engine.core import Engine
from dist_engine.server.http_metrics import HttpMetrics
from dist_engine.server.metrics import Metrics
from dist_engine.server.traffic import Traffic

Result = TypeVar("Result")


class Health(NamedTuple):
    is_alive: bool
    is_available: bool
    is_ready: bool


class ControlCaller(Protocol):
    """Calls a method of `Control`, in whichever process that is. Arguments, results and errors must pickle."""

    async def call(self, method: Callable[..., Awaitable[Result]], *arguments: Any) -> Result: ...


class Control:
    """Runs on the event loop of the front process, so whatever blocks goes to a thread."""

    def __init__(self, engine: Engine, model_name: str, traffic: Traffic) -> None:
        self._engine = engine
        self._model_name = model_name
        self._traffic = traffic
        self._metrics = Metrics(engine, model_name)
        self._http_metrics = HttpMetrics(traffic, model_name)

    async def call(self, method: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        return await method(self, *arguments)

    async def health(self) -> Health:
        engine = self._engine
        return Health(is_alive=not engine.failure, is_available=engine.is_available, is_ready=engine.is_ready)

    async def status(self) -> dict[str, Any]:
        api_processes = [
            {
                "index": index,
                "state": "ready" if process.is_accepting else "starting",
                "pid": process.pid or None,
                "restarts": process.restarts,
                "connections": process.connections,
                "requests": process.requests,
            }
            for index, process in enumerate(self._traffic.processes)
        ]
        return self._engine.status() | {"api_processes": api_processes}

    async def metrics(self) -> bytes:
        return await asyncio.to_thread(self._metrics.text) + generate_latest(self._http_metrics)

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread(self._engine.reset_prefix_cache)

    async def rollouts(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Call a method of `RolloutControl`."""
        return await asyncio.to_thread(method, self._engine.rollouts, *arguments)

    async def adapter_names(self) -> list[str]:
        return list(self._adapters.named)

    async def adapter_cards(self) -> list[dict[str, Any]]:
        """What is particular to each adapter's entry in /v1/models."""
        return [
            {"id": name, "root": named.path, "parent": named.base_model_name or self._model_name}
            for name, named in self._adapters.named.items()
        ]

    async def load_adapter(self, name: str, path: str, replaces: bool) -> None:
        await asyncio.to_thread(self._adapters.load, name, path, replaces)

    async def unload_adapter(self, name: str) -> bool:
        return await asyncio.to_thread(self._adapters.unload, name)

    @property
    def _adapters(self) -> AdapterRegistry:
        assert self._engine.adapters is not None
        return self._engine.adapters

    async def resize(self, num_replicas: int, drain_timeout: float) -> None:
        await asyncio.to_thread(self._engine.resize, num_replicas, drain_timeout)
