"""The caller's side of running requests: keeps each open choice, and turns its tokens into deltas."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.engine.input_processor import InputProcessor, TokenizedRequest
from dist_engine.engine.output_processor import OutputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.engine.starter import End, Start, StartWaiting, Submission, ToStarter
from dist_engine.engine.tokenizer import Detokenizer
from dist_engine.errors import EngineError, EngineFailure, quote
from dist_engine.protocol import Output, Prompt, TokenLogprobs
from dist_engine.structured.reply_check import ReplyChecker

# An error here means that the whole engine has ended. One request's failure is a delta.
Event = Delta | EngineError
# Called with a step's events, each beside the tag that its request was submitted with. The caller is the engine's
# thread, or the reply checker's for the last delta of a reply that it has checked.
Sink = Callable[[list[tuple[Any, Event]]], None]


@dataclass(slots=True)
class _OpenChoice:
    """One of a request's `n` choices, from `submit` until its last delta is delivered."""

    processor: OutputProcessor
    sink: Sink
    tag: Any
    prompt: Prompt
    on_accepted: Callable[[], None] | None = None
    # The ids of the request's other choices, if they wait for this one's prompt log-probabilities.
    waiting: list[int] = field(default_factory=list)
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


class EngineClient(ABC):
    """Runs requests through a `RequestStarter`, which a subclass reaches in its own process or in another.

    Every method may be called from any thread.
    """

    input_processor: InputProcessor

    def __init__(self, ids: Iterator[int]) -> None:
        """`ids` rise, and no other client of the engine has any of them."""
        self.failure: EngineError | None = None
        self._pid = os.getpid()
        self._open: dict[int, _OpenChoice] = {}  # by request id
        self._ids = ids
        self._reply_checker = ReplyChecker()
        # Re-entrant, because the garbage collector can close an engine in the middle of any of its calls.
        self._lock = threading.RLock()

    @abstractmethod
    def _send(self, message: ToStarter) -> None:
        """Pass a message to the starter. What follows from it comes to `_on_accepted` and `_deliver`."""

    @property
    def config(self) -> EngineConfig:
        return self.input_processor.config

    @property
    def open_choices(self) -> int:
        return len(self._open)

    @property
    def open_pixel_bytes(self) -> int:
        """What the open choices' images take. One that several have counts once."""
        sizes = {
            image.key: len(image.pixels) for choice in self._open.copy().values() for image in choice.prompt.images
        }
        return sum(sizes.values())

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
        routing = self.config.model.routing if self.config.settings.enable_return_routed_experts else None
        submissions = [self._submission(request) for request in requests]
        for request, submission in zip(requests, submissions, strict=True):
            for request_id in submission.ids:
                processor = OutputProcessor(len(opened), request.params, self._detokenizer(request), routing)
                opened[request_id] = _OpenChoice(
                    processor, sink, tag, request.packed_prompt, reply_check=request.reply_check
                )
            if request.sampling.prompt_logprobs is not None:
                first, *others = submission.ids
                opened[first].waiting = others
        if submissions:
            opened[submissions[0].ids[0]].on_accepted = on_accepted
        with self._lock:
            if self.failure:
                raise EngineFailure(str(self.failure))
            self._open.update(opened)
        self._send(Start(submissions, replica))
        return list(opened)

    def _submission(self, request: TokenizedRequest) -> Submission:
        params = request.params
        return Submission(
            ids=list(islice(self._ids, params.n)),
            prompt=request.packed_prompt,
            sampling=request.sampling,
            seed=None if params.seed is None else int(params.seed) % 2**64,
            rejection=request.rejection,
            adapter=request.adapter,
        )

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
            self._send(End(list(aborted), reason))

    def _on_accepted(self, request_id: int) -> None:
        choice = self._open.get(request_id)
        if choice and choice.on_accepted:
            choice.on_accepted()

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
            elif output.error or output.finish_reason == "abort":
                failed_siblings += [structs.replace(output, request_id=sibling) for sibling in choice.waiting]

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
            self._send(End([output.request_id for output in failed_siblings], "error"))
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
        for request_id in first.waiting:
            sibling = self._open.get(request_id)
            if sibling:
                sibling.processor.prompt_logprobs = logprobs
        if first.waiting:
            self._send(StartWaiting(first.waiting))
            first.waiting = []

    def _fail(self, error: EngineError) -> None:
        """End every open choice with this error, and refuse all later requests."""
        with self._lock:
            self.failure = self.failure or error
            abandoned = self._open
            self._open = {}
        for choice in abandoned.values():
            choice.sink([(choice.tag, error)])

    def _close_helpers(self) -> None:
        self._reply_checker.close()
        self.input_processor.close_helpers()
