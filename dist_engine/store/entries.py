"""The form of the store's entries, and which rank and which host holds what of them.

An entry is one page of a cache group's tokens, or one recurrent state. Its tensors lie one after the other:

    | keys [layer, head, token, row bytes] | values [layer, head, token, row bytes] |

Layers and heads are in the model's order, whatever the layout. A host keeps only the box around what its ranks hold.
So a replica on one host has whole entries, which every layout can read.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, msgpack

from dist_engine.cache.retention import Retention
from dist_engine.cache.spec import CacheGroup, cache_groups, cached_layers
from dist_engine.config.engine import EngineConfig
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.parallel.layout import ParallelRank, TokenLayout, ceil_div

# Raise it with any change to the bytes of an entry, or to what a model caches. Files of another format are ignored.
FORMAT = 1
_TENSOR_ALIGNMENT = 16


class Interval(NamedTuple):
    """A range that can be sent in a message."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @classmethod
    def around(cls, intervals: Sequence["Interval"]) -> "Interval":
        starts = [interval.start for interval in intervals]
        stops = [interval.stop for interval in intervals]
        return cls(min(starts, default=0), max(stops, default=0))


class Part(Struct, frozen=True):
    """What one rank holds of a cache group. Ranks with copies of the same cache have equal parts."""

    layers: Interval  # among the group's layers
    heads: Interval
    tokens: TokenLayout
    dcp_rank: int  # it holds the tokens that this rank owns

    @classmethod
    def of(cls, config: EngineConfig, rank: ParallelRank, group: CacheGroup) -> "Part":
        held = cached_layers(config, rank)
        layers = Interval(*np.searchsorted(group.layers, [held.start, held.stop]).tolist())
        heads = group.spec.tensors[0].head_range(rank)
        if group.spec.retention.entries_per_block(PAGE_TOKENS) == 1:  # DCP does not split a state
            return cls(layers, Interval(heads.start, heads.stop), TokenLayout(1), dcp_rank=0)
        tokens = group.spec.token_layout(config)
        return cls(layers, Interval(heads.start, heads.stop), tokens, rank.dcp_rank % tokens.dcp)

    @property
    def is_empty(self) -> bool:
        return self.layers.size == 0 or self.heads.size == 0


class EntryForm(Struct, frozen=True):
    """One cache group's entries on one host."""

    group: int
    retention: Retention
    row_bytes: tuple[int, ...]  # of one head of one token, in each tensor
    layers: Interval
    heads: Interval
    parts: tuple[Part, ...]  # the distinct ones of the host's ranks
    is_whole: bool  # the host has all of the replica's ranks
    tokens_per_entry: int = 1  # as in `CacheSpec`

    @classmethod
    def of(cls, config: EngineConfig, ranks: Sequence[int], index: int, group: CacheGroup) -> "EntryForm":
        distinct = dict.fromkeys(Part.of(config, ParallelRank.of(config, rank), group) for rank in ranks)
        parts = tuple(part for part in distinct if not part.is_empty)
        return cls(
            group=index,
            retention=group.spec.retention,
            row_bytes=tuple(tensor.row_bytes(config) for tensor in group.spec.tensors),
            layers=Interval.around([part.layers for part in parts]),
            heads=Interval.around([part.heads for part in parts]),
            parts=parts,
            is_whole=len(ranks) == config.settings.replica_size,
            tokens_per_entry=group.spec.tokens_per_entry,
        )

    @property
    def num_tokens(self) -> int:
        """The rows of one head. A state has one."""
        return self.retention.entries_per_block(PAGE_TOKENS // math.gcd(PAGE_TOKENS, self.tokens_per_entry))

    def row_positions(self, pages: np.ndarray) -> np.ndarray:
        """Return [pages, rows]: the token that each row belongs to. A compressed row is its last token's."""
        step = math.gcd(PAGE_TOKENS, self.tokens_per_entry)
        return pages[:, None] * PAGE_TOKENS + (np.arange(self.num_tokens) + 1) * step - 1

    def is_held(self, part: Part, positions: np.ndarray) -> np.ndarray:
        """Return which of those rows a part holds. Where a pool is longer than a page, most rows stay empty."""
        return (part.tokens.owner(positions) == part.dcp_rank) & ((positions + 1) % self.tokens_per_entry == 0)

    @property
    def tensor_starts(self) -> list[int]:
        """Where each tensor starts in an entry, and last where the entry ends."""
        starts = [0]
        for row_bytes in self.row_bytes:
            size = self.layers.size * self.heads.size * self.num_tokens * row_bytes
            starts.append(starts[-1] + ceil_div(size, _TENSOR_ALIGNMENT) * _TENSOR_ALIGNMENT)
        return starts

    @property
    def entry_bytes(self) -> int:
        return max(self.tensor_starts[-1], _TENSOR_ALIGNMENT)  # a host can lack all of a group's layers

    @property
    def digest(self) -> bytes:
        """Entries can stand for each other if they have the same key and the same digest."""
        layout = () if self.is_whole else self.parts
        described = [FORMAT, self.group, self.retention, self.row_bytes, self.layers, self.heads, layout]
        return hashlib.sha256(msgpack.encode(described)).digest()[:8]


def entry_forms(config: EngineConfig, ranks: Sequence[int]) -> list[EntryForm]:
    """Return the form of each cache group's entries, on a host that has these ranks of one replica."""
    return [EntryForm.of(config, ranks, index, group) for index, group in enumerate(cache_groups(config.model))]


def whole_forms(config: EngineConfig) -> list[EntryForm]:
    return entry_forms(config, range(config.settings.replica_size))


def bytes_per_token(forms: Sequence[EntryForm]) -> float:
    """Return what a long history takes in the store for each token. Windows and states do not grow with it."""
    growing = [form for form in forms if form.retention.grows] or forms
    return sum(form.entry_bytes for form in growing) / PAGE_TOKENS


def longest_hit(forms: Sequence[EntryForm], present: Sequence[np.ndarray]) -> int:
    """Return the most pages from which a request can go on. `present` says which of its pages each group has."""
    lengths = np.arange(len(present[0]) + 1)
    is_hit = np.ones(len(lengths), dtype=bool)
    for form, has_page in zip(forms, present, strict=True):
        missing_before = np.concatenate([[0], np.cumsum(~has_page)])
        is_hit &= missing_before == missing_before[form.retention.first_page(lengths)]
    return int(np.flatnonzero(is_hit)[-1])


def needed_pages(form: EntryForm, hit: int) -> range:
    """Return the pages of a group that a request reads to go on from a hit."""
    return range(int(form.retention.first_page(np.array(hit))), hit)
