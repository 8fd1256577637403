"""What the replies of all APIs share. A plain reply is the streamed one with each choice's deltas joined.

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
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Generation, Json
from dist_engine.server.errors import ApiError

MAX_CHOICES_IN_ALL = 8192
MAX_SIZE = 1 << 24
MAX_LOGPROBS = 1 << 22
MAX_REQUEST_ID = 256


def new_request_id() -> str:
    return os.urandom(16).hex()


def _check_size(requests: list[TokenizedRequest], n: int) -> None:
    """Each choice has its own copy of the prompt, the settings and the scores, so a small body can become huge."""
    choices = len(requests) * n
    if choices > MAX_CHOICES_IN_ALL:
        raise InvalidRequest(f"The prompts times n make {choices} choices; the limit is {MAX_CHOICES_IN_ALL}.", "n")

    sampling = requests[0].sampling
    prompt_tokens = n * sum(len(request.prompt) for request in requests)
    settings = (sampling.grammar or "", sampling.logit_bias, sampling.allowed_ids, sampling.stop_ids)
    size = prompt_tokens + choices * sum(map(len, settings))
    if size > MAX_SIZE:
        raise InvalidRequest(
            f"Over all its choices, this request holds {size} prompt tokens, listed ids and characters of grammar. "
            f"The limit is {MAX_SIZE}: send several requests.",
            "n",
        )

    logprobs = _logprob_count(prompt_tokens, sampling.prompt_logprobs)
    if logprobs > MAX_LOGPROBS:
        raise InvalidRequest(
            f"Over all its choices, this request asks for {logprobs} log-probabilities of prompt tokens. "
            f"The limit is {MAX_LOGPROBS}: ask for fewer, or send several requests.",
            "prompt_logprobs",
        )


def _logprob_count(tokens: int, top: int | None) -> int:
    return 0 if top is None else tokens * (1 + top)


class _Joined:
    """A choice's deltas as one. Kept apart, millions of them would make each garbage collection a long pause."""

    def __init__(self, first: Delta) -> None:
        self._delta = replace(first, token_ids=[], logprobs=None if first.logprobs is None else [])
        self._text = io.StringIO(newline="")

    def add(self, delta: Delta) -> None:
        joined = self._delta
        self._text.write(delta.text)
        joined.token_ids += delta.token_ids
        if joined.logprobs is not None:
            joined.logprobs += delta.logprobs or ()
        joined.finish_reason, joined.stop_reason = delta.finish_reason, delta.stop_reason

    def delta(self) -> Delta:
        self._delta.text = self._text.getvalue()
        return self._delta


class Reply(ABC):
    """May be constructed in a helper process, so whatever a constructor stores must pickle."""

    id_prefix: str
    named_events = False  # each event's type is also its SSE name, and no [DONE] follows the last

    def __init__(self, body: Generation, requests: list[TokenizedRequest], model: str) -> None:
        self._n = requests[0].params.n
        self.set_requests(requests)
        self.streamed = body.stream
        self.choices = len(requests) * self._n
        self.request_id = (body.request_id or new_request_id())[:MAX_REQUEST_ID]
        self._model = model
        self._created = int(time.time())
        # Counts of tokens, for `usage`.
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._generated = 0
        self._cached = 0

    def set_requests(self, requests: list[TokenizedRequest]) -> None:
        """Take the requests, or the same ones with their grammar. Refuses them if they are too large."""
        _check_size(requests, self._n)
        self.requests = requests

    @property
    def id(self) -> str:
        return self.id_prefix + self.request_id

    def first_events(self) -> Iterable[Json]:
        return ()

    def events(self, deltas: list[Delta]) -> Iterator[Json]:
        for delta in deltas:
            self._take(delta)
            yield from self._events(delta)

    def last_events(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterable[Json]:
        """What ends a stream that has failed, in place of `last_events`."""

    @abstractmethod
    def _events(self, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def _plain(self, deltas: list[Delta]) -> Json: ...

    def _take(self, delta: Delta) -> None:
        """Each delta passes through this once, before anything is written for it."""
        if delta.error:
            raise delta.error
        self._generated += len(delta.token_ids)
        self._cached += delta.cached_tokens if delta.index % self._n == 0 else 0

    async def gather(self, stream: Stream) -> list[Delta]:
        """One delta for each choice, with all that it generated."""
        joined, tokens = dict[int, _Joined](), 0
        async for deltas in stream:
            for delta in deltas:
                if delta.error:
                    raise delta.error
                if delta.index not in joined:
                    joined[delta.index] = _Joined(delta)
                joined[delta.index].add(delta)
                tokens += len(delta.token_ids)
            if _logprob_count(tokens, self.requests[0].sampling.logprobs) > MAX_LOGPROBS:
                raise InvalidRequest(f"The reply has over {MAX_LOGPROBS} log-probabilities. Stream it.", "logprobs")
        return [joined[index].delta() for index in range(self.choices)]

    def plain(self, gathered: list[Delta]) -> Json:
        """The reply that is not streamed, with its iterators."""
        for delta in gathered:
            self._take(delta)
        return self._plain(gathered)

    def whole(self, gathered: list[Delta]) -> Json:
        """The same with lists for them, for a caller that holds up no other."""
        return msgspec.to_builtins(self.plain(gathered), enc_hook=list)
