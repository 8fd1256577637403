"""MLA's attention, in the form that suits each request.

| Form | For | Attends on |
| --- | --- | --- |
| Absorbed | Decodes, and short chunks after a long prefix | The cached latent, as one KV head |
| Expanded | Other prefills | Each head's keys and values, made in a scratch. That is a third of the arithmetic. |
| Sparse | A model with an indexer, past its top k | The latent of the picked tokens |
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, KVCache, LayerShape, starts_of, unroll
from dist_engine.attention.dcp import ShardedAttention
from dist_engine.attention.metadata import (
    AttentionMetadata,
    GroupAttention,
    LocalAttention,
    MetadataBuilder,
    MixedMetadata,
    Pages,
    Spans,
    carve,
    runs_within,
)
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.fp8 import as_bytes
from dist_engine.parallel.cache_layout import NULL_BLOCK
from dist_engine.parallel.layout import ceil_div

# The scratch for expanded keys and values. It is larger only where one step's own tokens need more. It should hold
# several long contexts, since the short chunk of one leaves half of a GPU idle.
_EXPANSION_BYTES = 512 << 20


class Costs(NamedTuple):
    """What chooses a form. These are estimates, from the speeds of the kernels."""

    absorbed: float  # of a multiply-add on the latent, over that of an expanded one
    launches: float  # the multiply-adds that a step must save to pay for the launches of expanding
    # So few absorbed tokens after a long prefix cannot fill the device as a prefill, and go as decodes.
    few_tokens: int
    long_prefix: int


COSTS = {"cuda": Costs(2.5, 2e10, 128, 1024), "cpu": Costs(1.0, 0.0, 0, 0)}


class Form(IntEnum):
    """In the order in which a step runs them. Decodes lead, as backends and DCP expect."""

    DECODE = 0
    ABSORBED = 1
    SPARSE = 2
    EXPANDED = 3


class UpProjection(Protocol):
    """A layer's `kv_b_proj`, for this rank's heads."""

    def absorb(self, q: Tensor) -> Tensor:
        """From queries for the expanded keys to queries for the latent."""

    def values(self, latent: Tensor) -> Tensor:
        """From each head's weighted sum of latents to its output."""

    def expand(self, cached: Tensor, keys: Tensor, values: Tensor) -> None:
        """Fill `keys` and `values` [tokens, heads, dim] from what the cache holds, [tokens, 1, dim]."""


def expansion_bytes(config: EngineConfig, shapes: RankShapes) -> int:
    size, block_bytes = config.settings.block_size, _block_bytes(shapes.expanded_layer)
    longest = ceil_div(min(config.max_model_len, shapes.spec.top_k or config.max_model_len), size)
    chunk = ceil_div(config.max_num_batched_tokens, size) + 1
    blocks = min(max(_EXPANSION_BYTES // block_bytes, chunk), config.max_num_seqs * longest)
    return (1 + blocks) * block_bytes


def _block_bytes(layer: LayerShape) -> int:
    return layer.block_size * layer.num_kv_heads * (layer.head_dim + layer.value_dim) * layer.dtype.itemsize


@dataclass(frozen=True)
class AbsorbedMetadata:
    latent: AttentionMetadata

    def attend(self, q: Tensor, cache: KVCache, up: Any = None, *picks: Tensor) -> Tensor:
        return up.values(self.latent.attend(up.absorb(q), cache, None, *picks))


class _Pass(NamedTuple):
    """One filling of the scratch. As every cache does, it begins with the block of zeros."""

    blocks: Tensor
    scratch: KVCache
    plan: Any


@dataclass(frozen=True)
class ExpandedMetadata:
    """Requests that fit in the scratch together, or one that takes several passes, which merge by their LSE."""

    backend: AttentionBackend
    passes: list[_Pass]

    def attend(self, q: Tensor, cache: KVCache, up: Any = None, *_: Tensor) -> Tensor:
        total, total_lse = self._attend(q, cache, up, self.passes[0])
        for each in self.passes[1:]:
            out, lse = self._attend(q, cache, up, each)
            share = torch.sigmoid(lse - total_lse).unsqueeze(-1)
            total, total_lse = total.float().mul_(1 - share).addcmul_(out, share), total_lse.logaddexp(lse)
        return total.to(q.dtype)

    def _attend(self, q: Tensor, cache: KVCache, up: UpProjection, each: _Pass) -> tuple[Tensor, Tensor]:
        cached = as_bytes(cache.keys).index_select(0, each.blocks).view(cache.keys.dtype).to(q.dtype)
        up.expand(*(x.flatten(0, 1) for x in (cached, each.scratch.keys, each.scratch.values)))
        out, lse = self.backend.attend(q, each.scratch, each.plan, return_lse=True)
        assert lse is not None
        return out, lse


class Expansion:
    def __init__(self, layer: LayerShape, scratch: Tensor) -> None:
        self._layer, self._blocks = layer, len(scratch) // _block_bytes(layer) - 1
        keys = (1 + self._blocks) * layer.block_size * layer.num_kv_heads * layer.head_dim
        self._keys, self._values = scratch.view(layer.dtype).tensor_split([keys])

    def plan(self, builder: MetadataBuilder, pages: Pages) -> AttentionMetadata:
        size, parts = self._layer.block_size, list[tuple[Spans, AttentionMetadata]]()
        for run in runs_within(ceil_div(pages.spans.lengths, size), self._blocks):
            spans = pages.spans[run]
            # The first pass ends with the queries' own keys. The blocks before it are whole, and wholly visible.
            before = max(ceil_div(int(spans.lengths[0]), size) - self._blocks, 0)
            ranges = [(before, spans.lengths - before * size, True)]
            for first in range(0, before, self._blocks):
                ranges.append((first, np.array([min(self._blocks, before - first) * size]), False))
            passes = [self._pass(builder, Pages(spans, pages.table), *each) for each in ranges]
            parts.append((spans, ExpandedMetadata(builder.backend, passes)))
        return MixedMetadata.of(parts)

    def _pass(self, builder: MetadataBuilder, pages: Pages, first: int, kv_lens: np.ndarray, causal: bool) -> _Pass:
        """Over `kv_lens` keys of each request, from its block `first` on."""
        layer, sizes = self._layer, ceil_div(kv_lens, self._layer.block_size)
        entries = np.arange(sizes.max())
        table = np.where(entries < sizes[:, None], 1 + starts_of(sizes)[:-1, None] + entries, NULL_BLOCK)
        requests, nth = unroll(sizes)
        rows, columns, scratch_table = builder.upload("expanded", pages.spans.rows[requests], first + nth, table)
        blocks = F.pad(pages.table[rows, columns], (1, 0), value=NULL_BLOCK)
        shape = (len(blocks), layer.block_size, layer.num_kv_heads)
        scratch = KVCache(carve(self._keys, (*shape, layer.head_dim)), carve(self._values, (*shape, layer.value_dim)))
        batch = builder.batch("expanded", layer, pages.spans.counts, kv_lens, scratch_table)
        return _Pass(blocks, scratch, builder.plan_batch("expanded", replace(batch, causal=causal)))


@dataclass(frozen=True)
class ReorderedMetadata:
    """Brings the queries of each form together, so that a step runs each form once."""

    order: Tensor
    inverse: Tensor
    ordered: AttentionMetadata

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *per_token: Tensor) -> Tensor:
        q, *others = (x.index_select(0, self.order) for x in (q, *per_token))
        return self.ordered.attend(q, cache, learned, *others).index_select(0, self.inverse)


class LatentAttention:
    """`expansion` is None for a backend that attends only on the latent, and `sparse` for a model with no indexer."""

    def __init__(
        self,
        shapes: RankShapes,
        dense: LocalAttention | ShardedAttention,
        expansion: Expansion | None,
        sparse: GroupAttention | None,
        costs: Costs,
    ) -> None:
        self._shapes, self._dense, self._expansion, self._sparse, self._costs = shapes, dense, expansion, sparse, costs

    def metadata(self, spans: Spans, builder: MetadataBuilder) -> AttentionMetadata:
        if spans.counts.sum() == len(spans):
            return AbsorbedMetadata((self._sparse or self._dense).metadata(spans, builder))
        forms = self.forms(spans)
        parts = self._parts({form: spans[forms == form] for form in Form}, builder)
        if (np.diff(forms) >= 0).all():
            return parts
        order = np.argsort(np.repeat(forms, spans.counts), kind="stable")
        there, back = builder.upload("order", order, np.argsort(order))
        return ReorderedMetadata(there, back, parts)

    def _parts(self, spans: dict[Form, Spans], builder: MetadataBuilder) -> AttentionMetadata:
        decodes, dense, sparse = spans[Form.DECODE].by_token(), self._dense, self._sparse
        on_latent: list[tuple[Spans, GroupAttention]] = [(decodes + spans[Form.ABSORBED], dense)]
        if sparse:
            on_latent = [(decodes, sparse), (spans[Form.ABSORBED], dense), (spans[Form.SPARSE], sparse)]
        parts = list[tuple[Spans, AttentionMetadata]]()
        if absorbed := [(each, attention.metadata(each, builder)) for each, attention in on_latent if each]:
            parts.append((reduce(add, (each for each, _ in absorbed)), AbsorbedMetadata(MixedMetadata.of(absorbed))))
        if self._expansion and (expanded := spans[Form.EXPANDED]):
            parts.append((expanded, dense.with_all_keys(expanded, builder, partial(self._expansion.plan, builder))))
        return MixedMetadata.of(parts)

    def forms(self, spans: Spans) -> np.ndarray:
        """Each request's. The ranks of a DCP group choose alike, as their collectives need."""
        costs, forms = self._costs, np.where(spans.counts == 1, Form.DECODE, Form.ABSORBED)
        if self._sparse:  # up to the top k, every key is picked
            forms[(forms == Form.ABSORBED) & (spans.lengths > self._shapes.top_k)] = Form.SPARSE
        if self._expansion:
            saved = self._saved_by_expanding(spans)
            if saved[cheaper := (forms == Form.ABSORBED) & (saved > 0)].sum() > costs.launches:
                forms[cheaper] = Form.EXPANDED
        late = np.isin(forms, (Form.ABSORBED, Form.SPARSE)) & (spans.lengths - spans.counts >= costs.long_prefix)
        if spans.counts[late].sum() <= costs.few_tokens:
            forms[late] = Form.DECODE
        return forms

    def _saved_by_expanding(self, spans: Spans) -> np.ndarray:
        """In multiply-adds. One form applies the up-projection to each query, and the other to each key."""
        latent, expanded, mla = self._shapes.own_layer, self._shapes.expanded_layer, self._shapes.spec.mla
        assert mla is not None
        pair = (latent.head_dim + latent.value_dim) * self._costs.absorbed - expanded.head_dim - expanded.value_dim
        projection, prefix = mla.kv_lora_rank * (mla.nope_dim + mla.value_dim), spans.lengths - spans.counts
        heads = max(len(share.query) for share in self._shapes.shares)
        return heads * (spans.counts * (prefix + spans.counts / 2) * pair - prefix * projection)
