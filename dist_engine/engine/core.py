"""The engine behind `LLM` and the server: runs requests on a cluster, and turns their tokens into deltas."""

import itertools
import os
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.config.settings import Settings
from dist_engine.coordinator.replicas import Replica
from dist_engine.coordinator.requests import Siblings, TrackedRequest
from dist_engine.engine.input_processor import InputProcessor, TokenizedRequest
from dist_engine.engine.output_processor import OutputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.engine.tickets import Rejection
from dist_engine.engine.tokenizer import Detokenizer
from dist_engine.errors import EngineError, EngineFailure, quote
from dist_engine.launch.cluster import start_cluster
from dist_engine.protocol import NewRequest, Output, Prompt, TokenLogprobs, Vocabulary
from dist_engine.structured.reply_check import ReplyChecker

# An error here means that the whole engine has ended. One request's failure is a delta.
Event = Delta | EngineError
# Called with a step's events, each beside the tag that its request was submitted with. The caller is the engine's
# thread, or the reply checker's for the last delta of a reply that it has checked.
Sink = Callable[[list[tuple[Any, Event]]], None]
# The longest wait for the replicas to empty their prefix caches. A frozen one must not hold up the caller.
_RESET_SECONDS = 5.0


@dataclass(slots=True)
class _OpenChoice:
    """One of a request's `n` choices, from `submit` until its last delta is delivered."""

    processor: OutputProcessor
    sink: Sink
    tag: Any
    prompt: Prompt
    # The request's other choices, if they wait for this one's prompt log-probabilities.
    waiting: list[TrackedRequest] = field(default_factory=list)
    reply_check: bytes | None = None
    checking: Future[None] | None = None  # its last delta waits for this

    def needs_check(self, output: Output, delta: Delta) -> bool:
        """Whether this delta completes a reply that must be checked against its schema.

        Only a reply that the model has ended is whole. One that a limit or a stop string has cut is not.
        """
        if self.reply_check is None:
            return False
        cut_by_stop_string = isinstance(delta.stop_reason, str)
        return output.finish_reason == delta.finish_reason == "stop" and not cut_by_stop_string


class Engine:
    """Starts a cluster, and runs requests on it. Every method may be called from any thread."""

    def __init__(self, settings: Settings, offline: bool = False) -> None:
        self.failure: EngineError | None = None
        self.transfer_rejections: Counter[Rejection] = Counter()  # of prompts
        self._pid = os.getpid()
        self._open: dict[int, _OpenChoice] = {}  # by request id. To the coordinator, each choice is a request.
        self._ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        # Re-entrant, because the garbage collector can close an engine in the middle of any of its calls.
        self._lock = threading.RLock()
        with ExitStack() as cleanup:
            cluster = start_cluster(
                settings,
                cleanup,
                offline=offline,
                load_vocabulary=self._load_input_processor,
                on_outputs=self._deliver,
                on_failure=self._fail,
            )
            cleanup.callback(self.input_processor.grammars.close)
            self._reply_checker = ReplyChecker()
            cleanup.callback(self._reply_checker.close)
            self._cleanup = cleanup.pop_all()
        self._coordinator = cluster.coordinator
        self.config = cluster.config
        self.attention_backend = cluster.attention_backend
        self.kv_cache_tokens = cluster.kv_cache_tokens
        self.input_processor.config = cluster.config  # memory may have shortened the context

    def _load_input_processor(self, config: EngineConfig) -> Vocabulary | None:
        """Read the tokenizer and the chat template. Returns the vocabulary that the replicas match grammars against."""
        self.input_processor = InputProcessor(config)
        return self.input_processor.grammars.vocabulary

    @property
    def replicas(self) -> list[Replica]:
        return self._coordinator.fleet.replicas

    @property
    def is_ready(self) -> bool:
        """Whether a replica can take a request now."""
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
        """Raise if this is a fork of the process that started the engine."""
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
            choices = self._new_choices(request, replica)
            for tracked in choices:
                processor = OutputProcessor(len(opened), request.params, self._detokenizer(request))
                opened[tracked.request.request_id] = _OpenChoice(
                    processor, sink, tag, request.packed_prompt, reply_check=request.reply_check
                )
            if request.sampling.prompt_logprobs is None:
                starting += choices
            else:
                first, *others = choices
                starting.append(first)
                opened[first.request.request_id].waiting = others
        if starting:
            starting[0].on_accepted = on_accepted
        with self._lock:
            if self.failure:
                raise EngineFailure(str(self.failure))
            self._open.update(opened)
            self.transfer_rejections.update(request.rejection for request in requests if request.rejection)
        self._coordinator.submit(starting)
        return list(opened)

    def _new_choices(self, request: TokenizedRequest, replica: int | None) -> list[TrackedRequest]:
        """A request of the coordinator's for each choice. Only the first computes the prompt's log-probabilities."""
        params = request.params
        siblings = Siblings(params.n)
        choices = []
        for index in range(params.n):
            seed = self._seeds.getrandbits(64) if params.seed is None else (int(params.seed) + index) % 2**64
            prompt_logprobs = request.sampling.prompt_logprobs if index == 0 else None
            sampling = structs.replace(request.sampling, seed=seed, prompt_logprobs=prompt_logprobs)
            new_request = NewRequest(next(self._ids), request.packed_prompt, sampling)
            choices.append(TrackedRequest(new_request, replica, siblings))
        return choices

    def _detokenizer(self, request: TokenizedRequest) -> Detokenizer | None:
        tokenizer = self.input_processor.tokenizer
        params = request.params
        if tokenizer is None or not params.detokenize:
            return None
        return Detokenizer(tokenizer, params.skip_special_tokens, request.new_text)

    def abort(self, ids: list[int], reason: str = "abort") -> None:
        """End those of the choices that are still open. `reason` is what the metrics count them under."""
        if os.getpid() != self._pid:  # a fork can leave a stream that it inherited
            return
        aborted: dict[int, _OpenChoice] = {}
        with self._lock:
            for request_id in ids:
                choice = self._open.pop(request_id, None)
                if choice:
                    aborted[request_id] = choice
        for choice in aborted.values():
            if choice.checking:
                choice.checking.cancel()
        if aborted:
            self._coordinator.end(list(aborted), reason)

    def reset_prefix_cache(self) -> None:
        """No request that is submitted after this call finds what was cached before it."""
        self.check_process()
        if self.failure:
            raise EngineFailure(str(self.failure))
        # That holds by the order of the messages. Waiting keeps the work out of the next request's time.
        self._coordinator.reset_prefix_cache().wait(_RESET_SECONDS)

    def _deliver(self, outputs: list[Output]) -> None:
        """Turn a step's outputs into deltas, and call each sink once with its own."""
        events: dict[Sink, list[tuple[Any, Event]]] = {}
        stopped_here: dict[str, list[int]] = {}  # by finish reason
        failed_siblings: list[Output] = []
        unchecked: list[tuple[int, _OpenChoice, Delta]] = []
        for output in outputs:
            choice = self._open.get(output.request_id)
            if choice is None:  # aborted while the step ran
                continue
            if output.prompt_logprobs is not None:
                self._share_prompt_logprobs(choice, output.prompt_logprobs)
            elif output.error:
                for sibling in choice.waiting:
                    failed_siblings.append(structs.replace(output, request_id=sibling.request.request_id))

            delta = choice.processor.advance(output)
            if output.stores:
                delta.ticket = self.input_processor.handover.issue(choice.prompt, output.stores)
            if choice.needs_check(output, delta):
                unchecked.append((output.request_id, choice, delta))
                continue
            events.setdefault(choice.sink, []).append((choice.tag, delta))
            if output.finish_reason:
                self._open.pop(output.request_id, None)
            elif delta.finish_reason:
                stopped_here.setdefault(delta.finish_reason, []).append(output.request_id)

        for reason, ids in stopped_here.items():  # the replica knows nothing of stop strings or repetition
            self.abort(ids, reason)
        for sink, batch in events.items():
            sink(batch)
        for request_id, choice, delta in unchecked:  # only now, so that no last delta overtakes an earlier one
            self._check_reply(request_id, choice, delta)
        if failed_siblings:
            self._deliver(failed_siblings)

    def _check_reply(self, request_id: int, choice: _OpenChoice, last: Delta) -> None:
        """Deliver a choice's last delta once a helper process has checked the whole reply against its schema."""
        assert choice.reply_check is not None

        def deliver(check: Future[None]) -> None:
            if check.cancelled():
                return
            still_open = self._open.pop(request_id, None)
            if still_open is None:
                return
            error = check.exception()
            if error:
                last.finish_reason = "error"
                last.error = error if isinstance(error, EngineError) else EngineFailure(quote(error))
            choice.sink([(choice.tag, last)])

        text = choice.processor.whole_text(self.input_processor.require_tokenizer())
        choice.checking = self._reply_checker.submit(choice.reply_check, text)
        choice.checking.add_done_callback(deliver)

    def _share_prompt_logprobs(self, first: _OpenChoice, logprobs: Iterable[TokenLogprobs]) -> None:
        """Give every choice the prompt's log-probabilities, and start those that waited.

        So they are computed once, and the later choices find the prompt in the prefix cache.
        """
        first.processor.prompt_logprobs = logprobs
        with self._lock:  # so that an abort reaches the coordinator after the requests that it names
            siblings = [tracked for tracked in first.waiting if tracked.request.request_id in self._open]
            first.waiting = []
            for tracked in siblings:
                self._open[tracked.request.request_id].processor.prompt_logprobs = logprobs
            if siblings:
                self._coordinator.submit(siblings)

    def _fail(self, error: EngineError) -> None:
        """End every open choice with this error, and refuse all later requests."""
        with self._lock:
            self.failure = self.failure or error
            abandoned = self._open
            self._open = {}
        for choice in abandoned.values():
            choice.sink([(choice.tag, error)])

    def status(self) -> dict[str, Any]:
        """The body of /status."""
        config = self.config
        replicas = self._coordinator.status()
        if self.failure:
            replicas = [replica | {"state": "dead"} for replica in replicas]
        return {
            "attention_backend": self.attention_backend,
            "layout": {"tp": config.tp, "dcp": config.dcp, "pp": config.pp, "dp": config.dp},
            "max_model_len": config.max_model_len,
            "kv_cache_tokens": self.kv_cache_tokens,
            "replicas": replicas,
        }

    def close(self) -> None:
        if os.getpid() == self._pid:  # a fork runs the finalizers as it ends, but the ranks are not its own
            self._fail(EngineFailure("The engine is closed."))
            self._cleanup.close()
