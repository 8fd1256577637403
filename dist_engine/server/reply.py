"""What the replies of all APIs share. A reply that is not streamed is made from each choice's deltas, joined.

A reply's JSON can be hundreds of megabytes. So a list in it may be an iterator, which is evaluated while it is sent.
"""

import io
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace

import msgspec

from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.engine.outputs import Delta
from dist_engine.engine.streams import Stream
from dist_engine.engine.tickets import params_with
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Generation
from dist_engine.server.decoding import Json
from dist_engine.server.errors import ApiError
from dist_engine.server.limits import MAX_LOGPROBS, check_request_size, count_logprobs

MAX_REQUEST_ID = 256


def new_request_id() -> str:
    return os.urandom(16).hex()


class _JoinedDeltas:
    """Joins a choice's deltas as they arrive. Kept apart, millions would make each garbage collection a long pause."""

    def __init__(self, first: Delta) -> None:
        self._delta = replace(first, token_ids=[], logprobs=None if first.logprobs is None else [])
        self._text = io.StringIO(newline="")

    def add(self, delta: Delta) -> None:
        joined = self._delta
        self._text.write(delta.text)
        joined.token_ids += delta.token_ids
        if joined.logprobs is not None:
            joined.logprobs += delta.logprobs or ()
        joined.finish_reason = delta.finish_reason
        joined.stop_reason = delta.stop_reason
        joined.ticket = delta.ticket
        joined.weight_versions = delta.weight_versions
        joined.routed_experts = delta.routed_experts

    def delta(self) -> Delta:
        self._delta.text = self._text.getvalue()
        return self._delta


class Reply(ABC):
    """A request that is ready to run, and the writer of its reply in one API's form.

    A stream is `first_events`, `events` for each batch of deltas, and `last_events`. Any other reply is `gather` and
    then `full_body`.

    It may be constructed in a helper process, so whatever a constructor stores must pickle.
    """

    id_prefix: str
    named_events = False  # each event's type is also its SSE name, and no [DONE] follows the last

    def __init__(self, body: Generation, requests: list[TokenizedRequest], model: str) -> None:
        self._n = requests[0].params.n  # choices for each prompt
        self.set_requests(requests)
        self.streamed = body.stream
        self.num_choices = len(requests) * self._n
        self.request_id = (body.request_id or new_request_id())[:MAX_REQUEST_ID]
        self._model = model
        self._created = int(time.time())
        # Counts of tokens, for `usage`.
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._output_tokens = 0
        self._cached_tokens = 0

    def set_requests(self, requests: list[TokenizedRequest]) -> None:
        """Take the requests, or the same ones with their grammar. Refuses them if they are too large."""
        check_request_size(requests, self._n)
        self.requests = requests

    @property
    def id(self) -> str:
        return self.id_prefix + self.request_id

    def first_events(self) -> Iterable[Json]:
        return ()

    def events(self, deltas: list[Delta]) -> Iterator[Json]:
        for delta in deltas:
            self._record(delta)
            yield from self._events(delta)

    def last_events(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterable[Json]:
        """What ends a stream that has failed, in place of `last_events`."""

    @abstractmethod
    def _events(self, delta: Delta) -> Iterable[Json]:
        """The stream's events for one delta."""

    @abstractmethod
    def _full_body(self, deltas: list[Delta]) -> Json:
        """The body of the reply that is not streamed, from one delta for each choice."""

    def _record(self, delta: Delta) -> None:
        """Count a delta's tokens, or raise its error. Each delta passes through this once, before it is written."""
        if delta.error:
            raise delta.error
        self._output_tokens += len(delta.token_ids)
        if delta.index % self._n == 0:  # a prompt counts once, with its first choice
            self._cached_tokens += delta.cached_tokens

    async def gather(self, stream: Stream) -> list[Delta]:
        """Wait for every choice to end. Returns one delta for each, with all that it generated."""
        joined: dict[int, _JoinedDeltas] = {}  # by the choice's index
        tokens = 0
        async for deltas in stream:
            for delta in deltas:
                if delta.error:
                    raise delta.error
                if delta.index not in joined:
                    joined[delta.index] = _JoinedDeltas(delta)
                joined[delta.index].add(delta)
                tokens += len(delta.token_ids)
            if count_logprobs(tokens, self.requests[0].sampling.logprobs) > MAX_LOGPROBS:
                raise InvalidRequest(f"The reply has over {MAX_LOGPROBS} log-probabilities. Stream it.", "logprobs")
        return [joined[index].delta() for index in range(self.num_choices)]

    def full_body(self, gathered: list[Delta]) -> Json:
        """The body of the reply that is not streamed, from `gather`'s deltas. It can hold iterators."""
        for delta in gathered:
            self._record(delta)
        body = self._full_body(gathered)
        if self.requests[0].packed_prompt.hands_over:
            body["kv_transfer_params"] = params_with(delta.ticket for delta in gathered[:: self._n])
        return body

    def evaluated_body(self, gathered: list[Delta]) -> Json:
        """`full_body` with its iterators made into lists. That can take long, so it is not for the event loop."""
        return msgspec.to_builtins(self.full_body(gathered), enc_hook=list)
