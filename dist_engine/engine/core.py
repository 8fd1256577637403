"""The engine behind `LLM` and the server: a cluster, and a client of it in the same process."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

from dist_engine.config.engine import EngineConfig
from dist_engine.config.settings import Settings
from dist_engine.coordinator.replicas import Replica
from dist_engine.coordinator.requests import TrackedRequest
from dist_engine.engine.adapters import AdapterRegistry
from dist_engine.engine.client import EngineClient
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.rollouts import RolloutControl
from dist_engine.engine.starter import RequestStarter, ToStarter
from dist_engine.errors import EngineFailure
from dist_engine.launch.cluster import start_cluster
from dist_engine.protocol import Output, Vocabulary

# The longest wait for the replicas to empty their prefix caches. A frozen one must not hold up the caller.
_RESET_SECONDS = 5.0
_FAILURE_POLL_SECONDS = 0.1


class Engine(EngineClient):
    """Starts a cluster, and runs requests on it. Every method may be called from any thread.

    If its clients are other processes, `on_outputs` takes each step's outputs for them, on the coordinator's thread.
    """

    def __init__(
        self, settings: Settings, offline: bool = False, on_outputs: Callable[[list[Output]], None] | None = None
    ) -> None:
        super().__init__(ids=itertools.count())
        with ExitStack() as cleanup:
            cluster = start_cluster(
                settings,
                cleanup,
                offline=offline,
                load_vocabulary=self._load_input_processor,
                on_outputs=on_outputs or self._deliver,
                on_failure=self._fail,
            )
            cleanup.callback(self._close_helpers)
            self._cleanup = cleanup.pop_all()
        self._coordinator = cluster.coordinator
        self.starter = RequestStarter(cluster.coordinator, settings.seed, self.adapters)
        self.rollouts = RolloutControl(cluster.config, cluster.coordinator, self._result_of)
        self.attention_backend = cluster.attention_backend
        self.kv_cache_tokens = cluster.kv_cache_tokens
        self.input_processor.config = cluster.config  # memory may have shortened the context

    def _load_input_processor(self, config: EngineConfig) -> Vocabulary | None:
        """Read the adapters, the tokenizer and the chat template. Returns the vocabulary for the replicas' grammars."""
        self.adapters = AdapterRegistry(config) if config.lora else None
        self.input_processor = InputProcessor(config)
        return self.input_processor.grammars.vocabulary

    def check_serving(self) -> None:
        """Raise if a request would be refused, as while the engine sleeps."""
        self.check_process()
        self.rollouts.check_serving()

    def _send(self, message: ToStarter) -> None:
        self.starter.handle(message, self._on_accepted)

    @property
    def replicas(self) -> list[Replica]:
        return self._coordinator.fleet.replicas

    @property
    def counted_replicas(self) -> list[Replica]:
        """The present replicas, and those that have served and were removed."""
        return self._coordinator.fleet.counted_replicas

    @property
    def is_ready(self) -> bool:
        """Whether a replica can take a request now."""
        if self.failure or self._coordinator.rollouts.gate.refusal:
            return False
        return any(group.state == "ready" and not group.is_behind for group in self._coordinator.fleet.groups)

    @property
    def is_available(self) -> bool:
        """Whether a replica is ready or starting."""
        return not self.failure and any(group.is_available for group in self._coordinator.fleet.groups)

    @property
    def unfinished_requests(self) -> list[TrackedRequest]:
        return self._coordinator.unfinished_requests

    def waiting(self, replica: Replica) -> int:
        return self._coordinator.waiting(replica)

    def reset_prefix_cache(self) -> None:
        """No request that is submitted after this call finds what was cached before it."""
        self.check_process()
        if self.failure:
            raise EngineFailure(str(self.failure))
        # That holds by the order of the messages. Waiting keeps the work out of the next request's time.
        self._coordinator.reset_prefix_cache().wait(_RESET_SECONDS)

    def resize(self, num_replicas: int, drain_timeout: float) -> None:
        """Add or remove replicas, and return when that is done. If this raises, the engine has the replicas it had.

        Requests that still run on a removed replica after `drain_timeout` seconds continue on the others.
        """
        self.check_process()
        self._result_of(self._coordinator.resize(num_replicas, drain_timeout))

    def _result_of(self, done: Future[Any]) -> Any:
        """Wait for the coordinator to do something, unless the engine ends first."""
        self.check_process()
        while not self.failure:
            with suppress(TimeoutError):
                return done.result(_FAILURE_POLL_SECONDS)
        raise EngineFailure(str(self.failure))

    def status(self) -> dict[str, Any]:
        """The body of /status."""
        config = self.config
        resizer = self._coordinator.resizer
        replicas = self._coordinator.status()
        if self.failure:
            replicas = [replica | {"state": "dead"} for replica in replicas]
        return {
            "attention_backend": self.attention_backend,
            "layout": {"tp": config.tp, "dcp": config.dcp, "pp": config.pp, "dp": resizer.size},
            "resizing_to": resizer.target,
            "weight_version": self.rollouts.weight_version(),
            "is_paused": self.rollouts.is_paused(),
            "is_sleeping": self.rollouts.is_sleeping(),
            "max_model_len": config.max_model_len,
            "kv_cache_tokens": self.kv_cache_tokens,
            "replicas": replicas,
        }

    def close(self) -> None:
        if os.getpid() == self._pid:  # a fork runs the finalizers as it ends, but the ranks are not its own
            self._fail(EngineFailure("The engine is closed."))
            self._cleanup.close()
