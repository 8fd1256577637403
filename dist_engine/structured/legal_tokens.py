"""Which tokens a masked request may sample next. A token set is a bitmask, in 32-bit words."""

from collections.abc import Iterable
from functools import cache, cached_property

import numpy as np

from dist_engine.protocol import Sampling
from dist_engine.structured.matching import Mask
from dist_engine.structured.thinking import ThinkingTracker


def token_set(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    padding = -vocab_size % 32
    bits = np.zeros(vocab_size + padding, dtype=bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


@cache
def all_tokens(vocab_size: int) -> np.ndarray:
    return token_set(range(vocab_size), vocab_size)


class LegalTokens:
    """Combines one request's restrictions.

    The grammar and `allowed_token_ids` always hold. The thinking budget and `min_tokens` are ignored where they would
    leave no token.
    """

    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        self._sampling = sampling
        self._vocab_size = vocab_size

    def at(self, num_generated: int, mask: Mask | None, thinking: ThinkingTracker | None = None) -> np.ndarray:
        """The token set after `num_generated` tokens, which can be empty. `mask` is the grammar's, if there is one."""
        legal = self._allowed
        if mask is not None:
            in_grammar = np.frombuffer(mask.bits, dtype=np.uint32)[: len(legal)]
            if mask.may_end:
                in_grammar = in_grammar | self._stops
            legal = legal & in_grammar
        if thinking:
            forced = thinking.forced_token
            if forced is not None:
                legal = _narrow_if_possible(legal, token_set([forced], self._vocab_size))
            banned = thinking.banned_token
            if banned is not None:
                legal = _narrow_if_possible(legal, ~token_set([banned], self._vocab_size))
        if num_generated < self._sampling.min_tokens:
            legal = _narrow_if_possible(legal, ~self._stops)
        return legal

    @cached_property
    def _allowed(self) -> np.ndarray:
        ids = self._sampling.allowed_ids
        return token_set(ids, self._vocab_size) if ids else all_tokens(self._vocab_size)

    @cached_property
    def _stops(self) -> np.ndarray:
        return token_set(self._sampling.stop_ids, self._vocab_size)


def _narrow_if_possible(legal: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """The intersection of two token sets, or `legal` if that is empty."""
    both = legal & preferred
    return both if both.any() else legal
