"""The shape that completions and chat completions share: a list of choices, whole or in chunks."""

import io
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, partial

import numpy as np

from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.engine.outputs import Delta
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.server.bodies import Choices, StreamOptions
from dist_engine.server.decoding import Json
from dist_engine.server.errors import ApiError
from dist_engine.server.logprobs import LogprobWriter
from dist_engine.server.reply import Reply


def _as_npy(array: np.ndarray) -> bytes:
    """Return an array as a .npy file, which JSON gets as base64."""
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


class ChoicesReply(Reply):
    """A reply with a list of choices. A subclass writes each choice's entry."""

    # The value of `object` in a reply that is not streamed, and in a chunk.
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: Choices, requests: list[TokenizedRequest], model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(body, requests, model)
        self._options = body.stream_options or StreamOptions()
        self._names_versions = body.return_weight_versions
        self._has_begun = [False] * self.num_choices  # whether each choice has had a chunk
        new_writer = partial(LogprobWriter, tokenizer, body.return_tokens_as_token_ids)
        self._logprobs = defaultdict[int, LogprobWriter](new_writer)  # by the choice's index

    @abstractmethod
    def _choice(self, delta: Delta, first: bool) -> Json:
        """The entry of `choices` for a delta. `first` says that it is its choice's first."""

    def _full_choice(self, delta: Delta, first: bool) -> Json:
        """`_choice`, with what a trainer has asked for."""
        choice = self._choice(delta, first)
        if self._names_versions:
            choice["weight_versions"] = delta.weight_versions
        if delta.routed_experts is not None:
            choice["routed_experts"] = _as_npy(delta.routed_experts)
        return choice

    def _prompt_fields(self, first: Delta) -> Json:
        """The fields about the prompt, for the object that holds a choice's first delta."""
        return {}

    @cached_property
    def _head(self) -> Json:
        kind = self.chunk_object if self.streamed else self.whole_object
        return {"id": self.id, "object": kind, "created": self._created, "model": self._model}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _events(self, delta: Delta) -> Iterable[Json]:
        first = not self._has_begun[delta.index]
        chunk = {**self._head, "choices": [self._full_choice(delta, first)], "usage": None}
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        if first:
            self._has_begun[delta.index] = True
            chunk |= self._prompt_fields(delta)
        return (chunk,)

    def last_events(self) -> Iterable[Json]:
        if not self._options.include_usage:
            return ()
        return [{**self._head, "choices": [], "usage": self._usage()}]

    def error_events(self, error: ApiError) -> Iterable[Json]:
        return [error.body]

    def _full_body(self, deltas: list[Delta]) -> Json:
        choices: Iterable[Json] = (self._full_choice(delta, first=True) for delta in deltas)
        if len(deltas) == 1:  # most replies, which then need only one call of the encoder
            choices = list(choices)
        rest = {"system_fingerprint": None, "choices": choices, "usage": self._usage()}
        return self._head | rest | self._prompt_fields(deltas[0])
