"""The engine behind `LLM` and the server: starts the ranks, runs requests, and turns their tokens into deltas."""

import itertools
import os
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from dist_engine import __version__
from dist_engine.config.engine import EngineConfig
from dist_engine.config.file_stamps import unchanged
from dist_engine.config.settings import Settings
from dist_engine.console import ProgressBar, log, start_log
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.coordinator.dispatcher import Siblings, TrackedRequest
from dist_engine.coordinator.replicas import Replica
from dist_engine.engine.input_processor import InputProcessor, TokenizedRequest
from dist_engine.engine.output_processor import OutputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.engine.tokenizer import Detokenizer
from dist_engine.errors import EngineError, EngineFailure, quote
from dist_engine.launch.machine import set_up
from dist_engine.protocol import NewRequest, Output, TokenLogprobs
from dist_engine.structured.reply_check import ReplyChecker

# An error here means that the whole engine has ended. One request's failure is a delta.
Event = Delta | EngineError
# Called with a step's events, each beside the tag that its request was submitted with. The caller is the engine's
# thread, or the reply checker's for the last delta of a reply that it has checked.
Sink = Callable[[list[tuple[Any, Event]]], None]


@dataclass(slots=True)
class _OpenChoice:
    choice: OutputProcessor
    sink: Sink
    tag: Any
    # The request's other choices, if they wait for this one to score their prompt.
    waiting: list[TrackedRequest] = field(default_factory=list)
    reply_check: bytes | None = None
    checking: Future[None] | None = None  # its last delta waits for this

    def needs_check(self, last: Output, delta: Delta) -> bool:
        """Only a reply that the model has ended is whole. One that a limit or a stop string has cut is not."""
        is_whole = last.finish_reason == delta.finish_reason == "stop" and not isinstance(delta.stop_reason, str)
        return is_whole and self.reply_check is not None


def _config_files(config: EngineConfig) -> list[Path]:
    """The configs of the model and its drafter, where those are folders. A commit on the hub cannot change."""
    checkpoints = [config.files]
    if config.speculation and config.speculation.files:
        checkpoints.append(config.speculation.files)
    paths = [Path(files.name, name) for files in checkpoints for name in ("config.json", "hf_quant_config.json")]
    return [path for path in paths if path.is_file()]


class Engine:
    """Every method may be called from any thread."""

    def __init__(self, settings: Settings, offline: bool = False) -> None:
        start_log()
        log.info("dist-engine %s", __version__)
        started = time.monotonic()
        self._pid = os.getpid()
        self.failure: EngineError | None = None
        self._open: dict[int, _OpenChoice] = {}
        self._ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        # Re-entrant, because the garbage collector can close an engine in the middle of any of its calls.
        self._lock = threading.RLock()
        with ExitStack() as cleanup:
            config, executor = set_up(settings, cleanup)
            self.config = config.for_offline() if offline else config
            self._coordinator = Coordinator(self.config, executor, self._deliver, self._fail)
            cleanup.callback(self._coordinator.close)
            self._log_layout()
            with unchanged(partial(_config_files, config)):  # or new weights could be read with the old config
                self._start(executor.shares_files)
                cleanup.callback(self.input_processor.grammars.close)
            self._reply_checker = ReplyChecker()
            cleanup.callback(self._reply_checker.close)
            self._cleanup = cleanup.pop_all()
        ready = self._coordinator.fleet.first_startup.first_ready
        longest = self.config.max_model_len
        self.kv_cache_tokens = tokens = ready.kv_cache_tokens
        log.info(
            f"KV cache: {tokens:,} tokens in each replica, {ready.kv_cache_bytes / 2**30:.2f} GiB on a rank. "
            f"That is {tokens / longest:.1f} requests of {longest:,} tokens"
        )
        if len(ready.kv_cache_groups) > 1 or ready.kv_cache_groups[0].window:
            log.info("Full of those, it holds %s", ", and ".join(map(str, ready.kv_cache_groups)))
        log.info("Engine ready in %.1f s, with %s CUDA graphs", time.monotonic() - started, ready.graphs or "no")

    def _log_layout(self) -> None:
        config = self.config
        settings = self.config.settings
        log.info("Model %s (%s) in %s on %s", settings.model, config.model.architecture, config.dtype, config.device)
        log.info("Layout: %s, on %d rank%s", config.layout, settings.ranks, "s" if settings.ranks > 1 else "")
        if config.pp > 1:
            log.info("Layers in each stage: %s", ", ".join(str(len(layers)) for layers in config.stages))
        if config.dcp > 1 and config.tp <= config.model.num_kv_heads:
            log.info(
                "Plain TP would cache no copies of this model's %d KV heads, so DCP can only even out their split",
                config.model.num_kv_heads,
            )

    def _start(self, download_here: bool) -> None:
        config = self.config
        coordinator = self._coordinator
        startup = self._coordinator.fleet.first_startup
        log.info("Starting the ranks and checking attention backend %s", config.attention_backend)
        coordinator.check()
        for note in dict.fromkeys(note for checked in startup.checked.values() for note in checked.notes):
            log.info("%s", note)
        self.attention_backend = startup.checked[startup.ranks[0]].backend
        log.info("Attention backend: %s, which passed every check on every rank", self.attention_backend)
        if download_here:  # once, and where no deadline runs
            config.files.weights(config.settings.load_format)
        coordinator.load()
        with ProgressBar() as bar:
            bar.show("loading weights", 0)  # the ranks may be done with that before the tokenizer is read
            self.input_processor = InputProcessor(config)
            coordinator.await_ready(
                lambda: bar.show(startup.shown_progress.phase, startup.shown_progress.done),
                self.input_processor.grammars.vocabulary,
            )
        if config.fits_context_to_memory:
            self._limit_context(min(ready.max_model_len for ready in startup.ready.values()))

    def _limit_context(self, max_model_len: int) -> None:
        """It is fixed from here on: a replica that restarted with less could not take over every request."""
        self.config = self.input_processor.config = self.config.limited_to(max_model_len)
        self._coordinator.restart_with(self.config)

    @property
    def replicas(self) -> list[Replica]:
        return self._coordinator.fleet.replicas

    @property
    def is_ready(self) -> bool:
        return not self.failure and any(replica.state == "ready" for replica in self.replicas)

    @property
    def is_available(self) -> bool:
        """Whether a replica is ready or starting."""
        return not self.failure and any(group.is_available for group in self._coordinator.fleet.groups)

    @property
    def open_choices(self) -> int:
        return len(self._open)

    def waiting(self, replica: Replica) -> int:
        return self._coordinator.waiting(replica)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineFailure(
                f"This engine belongs to process {self._pid}, and cannot be used in a fork of it.",
                'Start an engine in this process, or make the process with the "spawn" method.',
            )

    def submit(
        self,
        requests: list[TokenizedRequest],
        sink: Sink,
        tag: Any = None,
        replica: int | None = None,
        on_accepted: Callable[[], None] | None = None,
    ) -> list[int]:
        """Start every choice of every request. Deltas number them in that order. Returns their ids, for `abort`.

        `on_accepted` is called on the engine's thread when a replica has queued the first of them.
        """
        self.check_process()
        opened: dict[int, _OpenChoice] = {}
        starting: list[TrackedRequest] = []
        for request in requests:
            first, *others = tracked = self._track(request, replica)
            for each in tracked:
                choice = OutputProcessor(len(opened), request.params, self._detokenizer(request))
                opened[each.request.request_id] = _OpenChoice(choice, sink, tag, reply_check=request.reply_check)
            if request.sampling.prompt_logprobs is None:
                starting += tracked
            else:
                starting.append(first)
                opened[first.request.request_id].waiting = others
        if starting:
            starting[0].on_accepted = on_accepted
        with self._lock:
            if self.failure:
                raise EngineFailure(str(self.failure))
            self._open.update(opened)
        self._coordinator.submit(starting)
        return list(opened)

    def _track(self, request: TokenizedRequest, replica: int | None) -> list[TrackedRequest]:
        """One for each choice. Only the first scores the prompt."""
        params = request.params
        siblings = Siblings(request.params.n)
        tracked = []
        for nth in range(params.n):
            seed = self._seeds.getrandbits(64) if params.seed is None else (int(params.seed) + nth) % 2**64
            scored = None if nth else request.sampling.prompt_logprobs
            sampling = structs.replace(request.sampling, seed=seed, prompt_logprobs=scored)
            tracked.append(TrackedRequest(NewRequest(next(self._ids), request.prompt, sampling), replica, siblings))
        return tracked

    def _detokenizer(self, request: TokenizedRequest) -> Detokenizer | None:
        tokenizer = self.input_processor.tokenizer
        params = request.params
        if tokenizer is None or not params.detokenize:
            return None
        return Detokenizer(tokenizer, params.skip_special_tokens, request.new_text)

    def abort(self, ids: list[int], reason: str = "abort") -> None:
        if os.getpid() != self._pid:  # a fork can leave a stream that it inherited
            return
        with self._lock:
            entries = {request_id: self._open.pop(request_id, None) for request_id in ids}
        still_open = {request_id: entry for request_id, entry in entries.items() if entry}
        for entry in still_open.values():
            if entry.checking:
                entry.checking.cancel()
        if still_open:
            self._coordinator.end(list(still_open), reason)

    def reset_prefix_cache(self) -> None:
        """No request that is submitted after this call finds what was cached before it."""
        self.check_process()
        if self.failure:
            raise EngineFailure(str(self.failure))
        self._coordinator.reset_prefix_cache()

    def _deliver(self, outputs: list[Output]) -> None:
        events: dict[Sink, list[tuple[Any, Event]]] = {}
        stopped: list[tuple[int, str]] = []
        failed: list[Output] = []
        unchecked: list[tuple[int, _OpenChoice, Delta]] = []
        for output in outputs:
            if (entry := self._open.get(output.request_id)) is None:
                continue
            if output.prompt_logprobs is not None:
                self._share_prompt_logprobs(entry, output.prompt_logprobs)
            elif output.error:
                failed += [structs.replace(output, request_id=each.request.request_id) for each in entry.waiting]
            delta = entry.choice.advance(output)
            if entry.needs_check(output, delta):
                unchecked.append((output.request_id, entry, delta))
                continue
            events.setdefault(entry.sink, []).append((entry.tag, delta))
            if output.finish_reason:
                self._open.pop(output.request_id, None)
            elif delta.finish_reason:
                stopped.append((output.request_id, delta.finish_reason))
        for reason in {reason for _, reason in stopped}:  # the replica knows nothing of stop strings or repetition
            self.abort([request_id for request_id, its_reason in stopped if its_reason == reason], reason)
        for sink, batch in events.items():
            sink(batch)
        for request_id, entry, delta in unchecked:  # only now, so that no last delta overtakes an earlier one
            self._check_reply(request_id, entry, delta)
        if failed:
            self._deliver(failed)

    def _check_reply(self, request_id: int, entry: _OpenChoice, last: Delta) -> None:
        """Deliver a choice's last delta once a helper process has checked the whole reply against its schema."""
        assert entry.reply_check is not None

        def deliver(check: Future[None]) -> None:
            if check.cancelled() or self._open.pop(request_id, None) is None:
                return
            if error := check.exception():
                last.finish_reason = "error"
                last.error = error if isinstance(error, EngineError) else EngineFailure(quote(error))
            entry.sink([(entry.tag, last)])

        text = entry.choice.whole_text(self.input_processor.require_tokenizer())
        entry.checking = self._reply_checker.submit(entry.reply_check, text)
        entry.checking.add_done_callback(deliver)

    def _share_prompt_logprobs(self, first: _OpenChoice, scores: Iterable[TokenLogprobs]) -> None:
        """A prompt is scored once. Its other choices start then, and find it in the prefix cache."""
        first.choice.prompt_logprobs = scores
        with self._lock:  # so that an abort reaches the coordinator after the requests that it names
            others = [each for each in first.waiting if each.request.request_id in self._open]
            first.waiting = []
            for each in others:
                self._open[each.request.request_id].choice.prompt_logprobs = scores
            if others:
                self._coordinator.submit(others)

    def _fail(self, error: EngineError) -> None:
        with self._lock:
            self.failure = self.failure or error
            abandoned = self._open
            self._open = {}
        for entry in abandoned.values():
            entry.sink([(entry.tag, error)])

    def status(self) -> dict[str, Any]:
        config = self.config
        return {
            "attention_backend": self.attention_backend,
            "layout": {"tp": config.tp, "dcp": config.dcp, "pp": config.pp, "dp": config.dp},
            "max_model_len": config.max_model_len,
            "kv_cache_tokens": self.kv_cache_tokens,
            "replicas": [each | {"state": "dead"} if self.failure else each for each in self._coordinator.status()],
        }

    def close(self) -> None:
        if os.getpid() == self._pid:  # a fork runs the finalizers as it ends, but the ranks are not its own
            self._fail(EngineFailure("The engine is closed."))
            self._cleanup.close()
