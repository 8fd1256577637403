"""Combines all that restricts a masked request's next token. A set of tokens is one bit for each, in 32-bit words."""

from collections.abc import Iterable
from functools import cache, cached_property

import numpy as np

from dist_engine.protocol import Sampling
from dist_engine.structured.matching import Mask
from dist_engine.structured.thinking import ThinkingTracker


def token_set(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    bits = np.zeros(vocab_size + -vocab_size % 32, dtype=bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


@cache
def all_tokens(vocab_size: int) -> np.ndarray:
    return token_set(range(vocab_size), vocab_size)


class LegalTokens:
    """The grammar and `allowed_token_ids` are binding. The thinking budget and `min_tokens` give way to them."""

    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        self._sampling = sampling
        self._vocab_size = vocab_size

    def at(self, generated: int, mask: Mask | None, thinking: ThinkingTracker | None = None) -> np.ndarray:
        """The legal tokens after so many, which can be none. `mask` is the grammar's, if there is one."""
        legal = self._allowed
        if mask is not None:
            in_grammar = np.frombuffer(mask.bits, dtype=np.uint32)[: len(legal)]
            legal = legal & (in_grammar | self._stops if mask.may_end else in_grammar)
        if thinking and (forced := thinking.forced_token) is not None:
            legal = _prefer(legal, token_set([forced], self._vocab_size))
        if thinking and (banned := thinking.banned_token) is not None:
            legal = _prefer(legal, ~token_set([banned], self._vocab_size))
        if generated < self._sampling.min_tokens:
            legal = _prefer(legal, ~self._stops)
        return legal

    @cached_property
    def _allowed(self) -> np.ndarray:
        ids = self._sampling.allowed_ids
        return token_set(ids, self._vocab_size) if ids else all_tokens(self._vocab_size)

    @cached_property
    def _stops(self) -> np.ndarray:
        return token_set(self._sampling.stop_ids, self._vocab_size)


def _prefer(legal: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    both = legal & preferred
    return both if both.any() else legal
