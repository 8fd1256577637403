"""A reply to a request for generation. The plain one is the streamed one with each choice's deltas joined."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from dist_engine.engine.intake import TokenizedRequest
from dist_engine.engine.outputs import Delta, join
from dist_engine.engine.streams import Stream
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Generation, Json, StreamOptions
from dist_engine.server.logprobs import LogprobWriter

MAX_CHOICES_IN_ALL = 8192
MAX_SIZE = 1 << 24


def _check_size(requests: list[TokenizedRequest], n: int) -> None:
    """Each choice reaches its replica with a copy of its prompt and settings, so a small body can become huge."""
    if len(requests) * n > MAX_CHOICES_IN_ALL:
        raise InvalidRequest(
            f"The prompts times n make {len(requests) * n} choices; the limit is {MAX_CHOICES_IN_ALL}.", "n"
        )
    shared = requests[0].sampling
    settings = sum(map(len, (shared.grammar or "", shared.logit_bias, shared.allowed_ids, shared.stop_ids)))
    if (size := n * sum(len(request.prompt) + settings for request in requests)) > MAX_SIZE:
        raise InvalidRequest(
            f"Over all its choices, this request holds {size} prompt tokens, listed ids and characters of grammar. "
            f"The limit is {MAX_SIZE}: send several requests.",
            "n",
        )


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: Generation, requests: list[TokenizedRequest], model: str, tokenizer: Tokenizer | None
    ) -> None:
        self.requests, self.streamed, self.choices = requests, body.stream, len(requests) * body.n
        _check_size(requests, body.n)
        self._n, self._options = body.n, body.stream_options or StreamOptions()
        kind = self.chunk_object if body.stream else self.whole_object
        self.head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        self.head["model"] = model
        self._logprobs = [LogprobWriter(tokenizer, body.return_tokens_as_token_ids) for _ in range(self.choices)]
        self._begun = [False] * self.choices
        self._prompt_tokens, self._generated, self._cached = sum(len(request.prompt) for request in requests), 0, 0

    @abstractmethod
    def _choice(self, delta: Delta, first: bool) -> tuple[Json, Json]:
        """The entry of `choices`, and any fields for the object around it."""

    def _write(self, delta: Delta) -> tuple[Json, Json]:
        if delta.error:
            raise delta.error
        first, self._begun[delta.index] = not self._begun[delta.index], True
        self._generated += len(delta.token_ids)
        self._cached += delta.cached_tokens if delta.index % self._n == 0 else 0
        return self._choice(delta, first)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

    async def chunks(self, stream: Stream) -> AsyncIterator[list[Json]]:
        """The chunks, grouped as they become ready."""
        running_total = self._options.include_usage and self._options.continuous_usage_stats
        async for deltas in stream:
            yield [
                {**self.head, "choices": [choice], "usage": self._usage() if running_total else None, **extra}
                for choice, extra in map(self._write, deltas)
            ]
        if self._options.include_usage:
            yield [{**self.head, "choices": [], "usage": self._usage()}]

    async def gather(self, stream: Stream) -> list[Delta]:
        collected: list[list[Delta]] = [[] for _ in range(self.choices)]
        async for deltas in stream:
            for delta in deltas:
                if delta.error:
                    raise delta.error
                collected[delta.index].append(delta)
        return list(map(join, collected))

    def whole(self, gathered: list[Delta]) -> dict[str, Any]:
        choices, extras = zip(*map(self._write, gathered), strict=True)
        return {**self.head, "system_fingerprint": None, "choices": list(choices), "usage": self._usage(), **extras[0]}
