"""The engine behind `LLM` and the server: starts the ranks, runs requests, and turns their tokens into deltas."""

import itertools
import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from msgspec import structs

from dist_engine.config.settings import Settings
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.coordinator.dispatcher import TrackedRequest
from dist_engine.coordinator.replicas import Replica
from dist_engine.engine.choice import Choice
from dist_engine.engine.console import ProgressBar, log, start_log
from dist_engine.engine.intake import Intake, TokenizedRequest
from dist_engine.engine.machine import set_up
from dist_engine.engine.outputs import Delta
from dist_engine.errors import EngineError, EngineFailure
from dist_engine.protocol import NewRequest, Output

# An error here means that the whole engine has ended. One request's failure is a delta.
Event = Delta | EngineError
# Called on the engine's thread with a step's events, each beside the tag that its request was submitted with.
Sink = Callable[[list[tuple[Any, Event]]], None]


class Engine:
    """Every method may be called from any thread."""

    def __init__(self, settings: Settings) -> None:
        start_log()
        started = time.monotonic()
        self.failure: EngineError | None = None
        self._open: dict[int, tuple[Choice, Sink, Any]] = {}
        # Re-entrant, because the garbage collector can close an engine in the middle of any of its calls.
        self._ids, self._seeds, self._lock = itertools.count(), random.Random(settings.seed), threading.RLock()
        with ExitStack() as cleanup:
            self.config, executor = set_up(settings, cleanup)
            self._coordinator = Coordinator(self.config, executor, self._deliver, self._fail)
            cleanup.callback(self._coordinator.close)
            self._log_layout()
            self._start(executor.shares_files)
            self._cleanup = cleanup.pop_all()
        ready, longest = self.replicas[0].workers[0], self.config.max_model_len
        self.kv_cache_tokens = tokens = ready.kv_cache_tokens
        log.info(
            f"KV cache: {tokens:,} tokens in each replica, {ready.kv_cache_bytes / 2**30:.2f} GiB on a rank. "
            f"That is {tokens / longest:.1f} requests of {longest:,} tokens"
        )
        log.info("Engine ready in %.1f s, with %s CUDA graphs", time.monotonic() - started, ready.graphs or "no")

    def _log_layout(self) -> None:
        config, settings = self.config, self.config.settings
        log.info("Model %s (%s) in %s on %s", settings.model, config.model.architecture, config.dtype, config.device)
        log.info("Layout: %s, on %d rank%s", config.layout, settings.ranks, "s" * (settings.ranks > 1))
        if config.dcp > 1 and config.tp <= config.model.num_kv_heads:
            log.info(
                "Plain TP would cache no copies of this model's %d KV heads, so DCP can only even out their split",
                config.model.num_kv_heads,
            )

    def _start(self, download_here: bool) -> None:
        config, coordinator, startup = self.config, self._coordinator, self._coordinator.fleet.first_startup
        log.info("Starting the ranks and checking attention backend %s", config.attention_backend)
        coordinator.check()
        for note in startup.checked[0].notes:
            log.info("%s", note)
        self.attention_backend = startup.checked[0].backend
        log.info("Attention backend: %s, which passed every check on every rank", self.attention_backend)
        if download_here:  # once, and where no deadline runs
            config.files.weights(config.settings.load_format)
        coordinator.load()
        self.intake = Intake(config)
        with ProgressBar() as bar:
            coordinator.await_ready(lambda: bar.show(startup.progress[0].phase, startup.progress[0].done))

    @property
    def replicas(self) -> list[Replica]:
        return self._coordinator.fleet.replicas

    @property
    def is_ready(self) -> bool:
        return not self.failure and any(replica.state == "ready" for replica in self.replicas)

    @property
    def open_choices(self) -> int:
        return len(self._open)

    def waiting(self, replica: Replica) -> int:
        """Requests that have no row yet. Those that have no replica either count for the first."""
        held = self._coordinator.held if replica.index == 0 else 0
        return max(len(replica.requests) - replica.load.running, 0) + held

    def submit(
        self, requests: list[TokenizedRequest], sink: Sink, tag: Any = None, replica: int | None = None
    ) -> list[int]:
        """Start every choice of every request. Deltas number them in that order. Returns their ids, for `abort`."""
        tracked: list[TrackedRequest] = []
        choices: list[tuple[Choice, Sink, Any]] = []
        for request in requests:
            params = request.params
            tokenizer = self.intake.tokenizer if params.detokenize else None
            for nth in range(params.n):
                seed = self._seeds.getrandbits(64) if params.seed is None else (int(params.seed) + nth) % 2**64
                new = NewRequest(next(self._ids), request.prompt, structs.replace(request.sampling, seed=seed))
                tracked.append(TrackedRequest(new, replica))
                stream = tokenizer.stream(request.prompt, bool(params.skip_special_tokens)) if tokenizer else None
                choices.append((Choice(len(choices), params, stream), sink, tag))
        ids = [each.request.request_id for each in tracked]
        with self._lock:
            if self.failure:
                raise EngineFailure(str(self.failure))
            self._open.update(zip(ids, choices, strict=True))
        constrained = any(request.sampling.grammar for request in requests)
        self._coordinator.submit(tracked, self.intake.grammars.vocabulary if constrained else None)
        return ids

    def abort(self, ids: list[int], reason: str = "abort") -> None:
        with self._lock:
            ids = [each for each in ids if self._open.pop(each, None)]
        if ids:
            self._coordinator.end(ids, reason)

    def _deliver(self, outputs: list[Output]) -> None:
        events: dict[Sink, list[tuple[Any, Event]]] = {}
        stopped = []
        for output in outputs:
            if (entry := self._open.get(output.request_id)) is None:
                continue
            choice, sink, tag = entry
            delta = choice.advance(output)
            events.setdefault(sink, []).append((tag, delta))
            if output.finish_reason:
                self._open.pop(output.request_id, None)
            elif delta.finish_reason:
                stopped.append(output.request_id)
        if stopped:  # the replica knows nothing of stop strings
            self.abort(stopped, "stop")
        for sink, batch in events.items():
            sink(batch)

    def _fail(self, error: EngineError) -> None:
        with self._lock:
            self.failure = self.failure or error
            abandoned, self._open = self._open, {}
        for _, sink, tag in abandoned.values():
            sink([(tag, error)])

    def status(self) -> dict[str, Any]:
        config = self.config
        replicas = [
            {
                "rank": replica.index,
                "state": "dead" if self.failure else replica.state,
                "running": replica.load.running,
                "waiting": self.waiting(replica),
                "kv_cache_usage": replica.load.kv_cache_usage,
                "preemptions": replica.stats.preemptions,
                "restarts": replica.stats.restarts,
                "prompt_tokens": replica.stats.prompt_tokens,
                "cached_tokens": replica.stats.cached_tokens,
                "generation_tokens": replica.stats.generation_tokens,
                "workers": [structs.asdict(worker) for worker in replica.workers],
            }
            for replica in self.replicas
        ]
        return {
            "attention_backend": self.attention_backend,
            "layout": {"tp": config.tp, "dcp": config.dcp, "dp": config.dp},
            "max_model_len": config.max_model_len,
            "kv_cache_tokens": self.kv_cache_tokens,
            "replicas": replicas,
        }

    def close(self) -> None:
        self._fail(EngineFailure("The engine is closed."))
        self._cleanup.close()
