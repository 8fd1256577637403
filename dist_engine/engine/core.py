"""The engine behind `LLM` and the server: starts the ranks, admits requests, and turns tokens into deltas."""

import itertools
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from dist_engine.config.settings import Settings
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.engine import validation
from dist_engine.engine.choice import Choice
from dist_engine.engine.console import ProgressBar, log, start_log
from dist_engine.engine.generation_config import GenerationConfig
from dist_engine.engine.machine import configure, make_executor
from dist_engine.engine.outputs import Delta
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import EngineError, EngineFailure, InvalidRequest
from dist_engine.protocol import NewRequest, Output, Sampling

Event = Delta | EngineError
# Called on the engine's thread with a step's events, each beside the tag that its request was submitted with.
Sink = Callable[[list[tuple[Any, Event]]], None]


@dataclass(frozen=True)
class Job:
    """A validated prompt with its settings. It makes `params.n` choices."""

    text: str | None
    prompt: list[int]
    params: SamplingParams
    sampling: Sampling


class Engine:
    """Every method may be called from any thread."""

    def __init__(self, settings: Settings) -> None:
        start_log()
        started = time.monotonic()
        self.config = config = configure(settings)
        self.failure: EngineError | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._open: dict[int, tuple[Choice, Sink, Any]] = {}
        self._ids, self._seeds, self._lock = itertools.count(), random.Random(settings.seed), threading.Lock()
        log.info("Model %s (%s) in %s on %s", settings.model, config.model.architecture, config.dtype, config.device)
        self._log_layout()
        self._coordinator = Coordinator(config, make_executor(config), self._deliver, self._fail)
        self._closed = False
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        ready = self._coordinator.startup.ready[0]
        self.kv_cache_tokens = ready.kv_cache_tokens
        log.info(
            "KV cache: %s tokens in each replica, %.2f GiB on a rank. That is %.1f requests of %s tokens",
            *(f"{ready.kv_cache_tokens:,}", ready.kv_cache_bytes / 2**30),
            *(ready.kv_cache_tokens / config.max_model_len, f"{config.max_model_len:,}"),
        )
        graphs = f"{ready.graphs} CUDA graphs" if ready.graphs else "no CUDA graphs"
        log.info("Engine ready in %.1f s, with %s", time.monotonic() - started, graphs)

    def _log_layout(self) -> None:
        config = self.config
        log.info("Layout: %s, on %d rank%s", config.layout, config.dp * config.tp, "s" * (config.dp * config.tp > 1))
        if config.dcp > 1 and config.tp <= config.model.num_kv_heads:
            log.info(
                "Plain TP would cache no copies of this model's %d KV heads, so DCP can only even out their split",
                config.model.num_kv_heads,
            )

    def _start(self) -> None:
        config, coordinator = self.config, self._coordinator
        log.info("Starting the ranks and checking attention backend %s", config.attention_backend)
        coordinator.check()
        checked = coordinator.startup.checked[0]
        for note in checked.notes:
            log.info("%s", note)
        self.attention_backend = checked.backend
        log.info("Attention backend: %s, which passed every check on every rank", checked.backend)
        config.files.weights(config.settings.load_format)  # downloaded here, once, where no deadline runs
        coordinator.load()
        self.tokenizer = None if config.settings.skip_tokenizer_init else Tokenizer(config)
        self.generation_config = GenerationConfig.of(config, self.tokenizer.eos_token_id if self.tokenizer else None)
        progress = coordinator.startup.progress
        with ProgressBar() as bar:
            coordinator.await_ready(lambda: bar.show(progress[0].phase, progress[0].done))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest("This needs a tokenizer, and --skip-tokenizer-init is set. Send token ids.", "prompt")
        return self.tokenizer

    def prepare(
        self, prompt: str | list[int], params: SamplingParams, add_special_tokens: bool = True, exact: bool = False
    ) -> Job:
        """Tokenize and validate. With `exact`, a `max_tokens` that does not fit is refused and not cut."""
        sampling = validation.check_sampling(params, self.config, self.generation_config.end_tokens)
        validation.check_stop_strings(params, self.tokenizer is not None)
        text = prompt if isinstance(prompt, str) else None
        if isinstance(prompt, str):
            prompt = self.require_tokenizer().encode(prompt, add_special_tokens) if prompt else []
        ids = validation.check_prompt(prompt, self.config)
        length = validation.check_length(len(ids), params.max_tokens, self.config, exact)
        return Job(text, ids, params, structs.replace(sampling, max_tokens=max(length, 1)))

    def submit(self, jobs: list[Job], sink: Sink, tag: Any = None) -> list[int]:
        """Start every choice of every job. Deltas number them in that order. Returns their ids, for `abort`."""
        requests, choices = [], []
        for job in jobs:
            params = job.params
            for nth in range(params.n):
                seed = self._seeds.getrandbits(64) if params.seed is None else (int(params.seed) + nth) % 2**64
                requests.append(NewRequest(next(self._ids), job.prompt, structs.replace(job.sampling, seed=seed)))
                decodes = self.tokenizer if params.detokenize else None
                stream = decodes.stream(job.prompt, bool(params.skip_special_tokens)) if decodes else None
                choices.append((Choice(len(choices), params, stream), sink, tag))
        ids = [request.request_id for request in requests]
        with self._lock:
            if self.failure:
                raise EngineFailure(str(self.failure))
            self._open.update(zip(ids, choices, strict=True))
        self._coordinator.submit(requests)
        return ids

    def abort(self, ids: list[int]) -> None:
        with self._lock:
            ids = [each for each in ids if self._open.pop(each, None)]
        if ids:
            self._coordinator.abort(ids)

    def _deliver(self, outputs: list[Output]) -> None:
        events: dict[Sink, list[tuple[Any, Event]]] = {}
        stopped = []
        for output in outputs:
            if (entry := self._open.get(output.request_id)) is None:
                continue
            choice, sink, tag = entry
            delta = choice.advance(output)
            events.setdefault(sink, []).append((tag, delta))
            if delta.finish_reason:
                stopped.append(output.request_id)
        self.abort(stopped)  # the replica knows nothing of stop strings
        for sink, batch in events.items():
            sink(batch)

    def _fail(self, error: EngineError) -> None:
        with self._lock:
            self.failure = self.failure or error
            abandoned, self._open = self._open, {}
        for _, sink, tag in abandoned.values():
            sink([(tag, error)])
        self.on_failure()

    def status(self) -> dict[str, Any]:
        config, ready = self.config, self._coordinator.startup.ready
        replicas = [
            {
                "rank": index,
                "state": "dead" if self.failure else "ready",
                **structs.asdict(replica.load),
                "workers": [structs.asdict(ready[rank]) for rank in replica.ranks],
            }
            for index, replica in enumerate(self._coordinator.replicas)
        ]
        return {
            "attention_backend": self.attention_backend,
            "layout": {"tp": config.tp, "dcp": config.dcp, "dp": config.dp},
            "max_model_len": config.max_model_len,
            "kv_cache_tokens": self.kv_cache_tokens,
            "replicas": replicas,
        }

    def close(self) -> None:
        with self._lock:
            closed, self._closed = self._closed, True
        if not closed:
            self._coordinator.close()
            self._fail(EngineFailure("The engine is closed."))
