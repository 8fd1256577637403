"""What a cache group's metadata for a step is made from, and the interface of the planners that make it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import (
    AttentionBackend,
    Batch,
    KVCache,
    LayerShape,
    SharedKeys,
    TokensAcrossDP,
    count_decodes,
    starts_of,
    unroll,
)
from dist_engine.attention.plans import BackendPlan
from dist_engine.attention.shared_prefixes import PrefixTree, gains_from_sharing, shared_keys
from dist_engine.buffers import Buffers

# A CUDA graph's backend plans, by cache group and name.
KeptPlans = dict[Hashable, Any]


@dataclass(eq=False)
class Sequences:
    """Requests of a step. Each array has an entry for each, and a request's queries are its last tokens."""

    rows: np.ndarray  # in the block table
    query_lens: np.ndarray
    kv_lens: np.ndarray
    verifying: np.ndarray | None = None  # marks those whose queries after the first are drafts, if there are any

    def __post_init__(self) -> None:
        self.num_tokens: int = sum(self.query_lens.tolist())  # a numpy reduction is slower on so few

    @classmethod
    def numbered(cls, query_lens: np.ndarray, kv_lens: np.ndarray) -> "Sequences":
        """Return sequences in rows 0, 1, 2 and so on."""
        return cls(np.arange(len(query_lens)), query_lens, kv_lens)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, requests: slice | np.ndarray) -> "Sequences":
        return Sequences(self.rows[requests], self.query_lens[requests], self.kv_lens[requests])

    def __add__(self, other: "Sequences") -> "Sequences":
        return Sequences(
            np.concatenate([self.rows, other.rows]),
            np.concatenate([self.query_lens, other.query_lens]),
            np.concatenate([self.kv_lens, other.kv_lens]),
        )

    @property
    def only_decodes(self) -> bool:
        return self.num_tokens == len(self.rows)

    @property
    def prefix_lens(self) -> np.ndarray:
        """The keys before each request's first query."""
        return self.kv_lens - self.query_lens

    def by_token(self) -> "Sequences":
        """Return each token as a decode of its own. That is the same attention, since a step writes its keys first."""
        return self if self.only_decodes else self._tokens

    @cached_property
    def _tokens(self) -> "Sequences":
        # A token sees one key fewer for each token that follows it in its request.
        tokens_after = self.query_lens.cumsum().repeat(self.query_lens) - np.arange(1, self.num_tokens + 1)
        kv_lens = self.kv_lens.repeat(self.query_lens) - tokens_after
        return Sequences(self.rows.repeat(self.query_lens), np.ones(self.num_tokens, dtype=np.int64), kv_lens)

    @property
    def drafts_as_decodes(self) -> "Sequences":
        """With each verified token as a decode, so that verification needs no other kernel, graph or collective."""
        if self.verifying is None:
            return self
        has_prefills = np.count_nonzero(self.query_lens[~self.verifying] > 1)
        if not has_prefills:
            return self.by_token()
        requests, offsets = unroll(np.where(self.verifying, self.query_lens, 1))
        is_split = self.verifying[requests]
        query_lens = np.where(is_split, 1, self.query_lens[requests])
        kv_lens = np.where(is_split, self.prefix_lens[requests] + offsets + 1, self.kv_lens[requests])
        return Sequences(self.rows[requests], query_lens, kv_lens)


class PagedKeys(NamedTuple):
    """Some requests' keys in one cache on this rank."""

    sequences: Sequences  # whose rows are those of `table`
    table: Tensor  # int32 [requests, blocks]
    gather_keys: Callable[[KVCache], KVCache] | None = None  # makes that cache, if it is not the layer's own


def runs_within(sizes: np.ndarray, room: int) -> Iterator[slice]:
    """Yield runs of consecutive requests that fit in `room` together. One that is larger is alone in its run."""
    start = 0
    used = 0
    for index, size in enumerate(sizes.tolist()):
        if used and used + size > room:
            yield slice(start, index)
            start = index
            used = 0
        used += size
    if len(sizes):
        yield slice(start, len(sizes))


def carve(scratch: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a tensor of this shape at the start of a flat scratch."""
    return scratch[: math.prod(shape)].view(shape)


class MetadataBuilder(NamedTuple):
    """Puts one group's tensors for one step on the device. A name tells apart the batches of a step with several."""

    backend: AttentionBackend
    group: int
    block_tables: Tensor  # int32 [rows, blocks], of all running requests
    buffers: Buffers
    tokens_across_dp: TokensAcrossDP | None = None
    kept_plans: KeptPlans | None = None  # for a CUDA graph. One that is here already is refreshed.
    host_block_tables: np.ndarray | None = None
    prefixes: PrefixTree | None = None  # that the step's requests share. With None, not even drafts share keys.

    def upload(self, name: str, *arrays: np.ndarray) -> list[Tensor]:
        return self.buffers.upload((self.group, name), *arrays)

    def block_table(self, name: str, rows: np.ndarray, num_blocks: int, first: np.ndarray | None = None) -> Tensor:
        """Return at least `num_blocks` entries of each row's block table, from its entry `first` on."""
        widest = self.block_tables.shape[1]
        width = widest if self.buffers.persistent else max(num_blocks, 1)
        table = self.buffers.empty((self.group, name, "table"), len(rows), width)
        if first is None:
            index = self.buffers.upload_if_changed((self.group, name, "rows"), rows)
            source = self.block_tables if width == widest else self.block_tables[:, :width]
            return torch.index_select(source, 0, index, out=table)
        index, offsets = self.upload(f"{name} rows", rows, first)
        columns = offsets[:, None] + torch.arange(width, device=table.device)
        return table.copy_(self.block_tables[index[:, None], columns.clamp_(max=widest - 1)])

    def batch(
        self,
        name: str,
        layer: LayerShape,
        keys: PagedKeys,
        causal: bool = True,
        key_starts: np.ndarray | None = None,
        shared: SharedKeys | None = None,
    ) -> Batch:
        """Return the backend's batch. The sequences must be numbered."""
        sequences = keys.sequences
        arrays = [starts_of(sequences.query_lens), sequences.kv_lens]
        if key_starts is not None:
            arrays.append(key_starts)
        on_device = self.upload(f"{name} lengths", *arrays)
        return Batch(
            layer=layer,
            query_starts=on_device[0],
            kv_lens=on_device[1],
            block_table=keys.table,
            host_query_lens=sequences.query_lens,
            host_kv_lens=sequences.kv_lens,
            static=self.buffers.persistent,
            causal=causal,
            key_starts=None if key_starts is None else on_device[2],
            host_key_starts=key_starts,
            shared_keys=shared,
        )

    def shared_keys(self, layer: LayerShape, rows: np.ndarray, keys: PagedKeys, dcp: int = 1) -> SharedKeys | None:
        """Return what the leading decodes share, if that is to be read once. `rows` are those of the step's table."""
        if self.prefixes is None or not self.backend.capabilities.shared_prefixes or not gains_from_sharing(layer):
            return None
        num_decodes = count_decodes(keys.sequences.query_lens)
        rows = rows[:num_decodes]
        is_in_graph = self.buffers.persistent  # whose launches are the same whatever a step shares
        has_drafts = (rows[1:] == rows[:-1]).any()
        if num_decodes == 0 or not (is_in_graph or has_drafts or self.prefixes.nodes):
            return None
        shared = shared_keys(self.prefixes, rows, keys.sequences.kv_lens[:num_decodes], layer.window, dcp)
        return shared if is_in_graph or len(shared.firsts) else None

    def plan(
        self, name: str, layer: LayerShape, keys: PagedKeys, returns_lse: bool, shared: SharedKeys | None = None
    ) -> BackendPlan:
        return self.plan_batch(name, self.batch(name, layer, keys, shared=shared), returns_lse)

    def plan_batch(self, name: str, batch: Batch, returns_lse: bool) -> BackendPlan:
        options = {} if self.tokens_across_dp is None else {"tokens_across_dp": self.tokens_across_dp}
        if self.kept_plans is None:
            return BackendPlan(self.backend, self.backend.plan(batch, **options), returns_lse)
        key = (self.group, name)
        if key in self.kept_plans:
            self.backend.refresh(self.kept_plans[key], batch, **options)
        else:
            self.kept_plans[key] = self.backend.plan(batch, **options)
        return BackendPlan(self.backend, self.kept_plans[key], returns_lse)


class Planner(ABC):
    """Makes the metadata with which the layers of one cache group compute a step, on one rank."""

    # Of what a layer computes from the metadata, for one token.
    output_shape: tuple[int, ...]
    output_dtype: torch.dtype
    # Whether a layer writes each token to a slot of its cache first, after which the token need not be a query.
    writes_slots = True
    # Whether drafts are verified by the kernels that decode, and so in the same CUDA graphs.
    verifies_as_decodes = True
    # The shape in which decodes reach the backend, if this planner tells it which keys they share.
    sharing_layer: LayerShape | None = None

    @abstractmethod
    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> Any:
        """Return the group's metadata."""
