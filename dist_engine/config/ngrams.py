"""A layer's n-gram embedding, and the constants of its hash, which follow from the config."""

import math
from functools import cache
from itertools import count, islice
from typing import Literal

from msgspec import Struct

TableFormat = Literal["floats", "fp8", "nvfp4"]

_UINT64 = 1 << 64
_SEEDS_APART = 10007  # from one n-gram layer to the next
# SplitMix64's constants.
_GAMMA = 0x9E3779B97F4A7C15
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class NgramSpec(Struct, frozen=True, kw_only=True):
    """Embeds the n-grams that end at each token, from one table in host memory, and adds them to the streams."""

    order: int  # the longest n, and the convolution's dilation
    heads_per_order: int  # each n from 2 on is hashed by so many heads, each with rows of its own
    head_dim: int
    min_head_rows: int  # the heads' sizes are the primes from here on
    row_multiple: int  # the table is padded to it
    index: int  # among the model's n-gram layers
    seed: int
    end_of_text: int  # the token id that no n-gram reaches across
    conv_taps: int
    conv_channels: int
    table_format: TableFormat  # by the config. A checkpoint's own tensors outrank it.
    draft_tokens: int = 0  # the most that a request verifies in a step

    @property
    def num_heads(self) -> int:
        return (self.order - 1) * self.heads_per_order

    @property
    def head_sizes(self) -> tuple[int, ...]:
        return _primes_from(self.min_head_rows, (self.index + 1) * self.num_heads)[-self.num_heads :]

    @property
    def table_rows(self) -> int:
        return -(-sum(self.head_sizes) // self.row_multiple) * self.row_multiple

    @property
    def table_bytes(self) -> int:
        """With floats in 16 bits."""
        bits = {"floats": 16, "fp8": 8, "nvfp4": 4.5}[self.table_format]
        return int(self.table_rows * self.head_dim * bits / 8)

    @property
    def history_shape(self) -> tuple[int, int]:
        """Of the convolution's last inputs, which a request keeps."""
        return (self.conv_taps - 1) * self.order + self.draft_tokens, self.conv_channels

    def multipliers(self, vocab_size: int) -> list[int]:
        """Return an odd number for each token of an n-gram, so small that no product with an id overflows int64."""
        bound = max((_UINT64 // 2 - 1) // vocab_size // 2, 1)
        seed = self.seed + _SEEDS_APART * self.index
        return [2 * (_splitmix64(seed + _GAMMA * (place + 1)) % bound) + 1 for place in range(self.order)]


@cache
def _primes_from(start: int, num_primes: int) -> tuple[int, ...]:
    def is_prime(number: int) -> bool:
        return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))

    return tuple(islice(filter(is_prime, count(max(start, 2))), num_primes))


def _splitmix64(state: int) -> int:
    value = (state + _GAMMA) % _UINT64
    for shift, multiplier in _MIXING_ROUNDS:
        value = (value ^ value >> shift) * multiplier % _UINT64
    return value ^ value >> 31
