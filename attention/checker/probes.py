"""Small seeded requests in a paged cache, and their attention in float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import Batch, KVCache, LayerShape, starts_of
from dist_engine.attention.kv_format import KVFormat
from dist_engine.buffers import Buffers
from dist_engine.parallel.layout import ceil_div

# Unused slots hold this much more than real keys and values, so that reading one cannot go unnoticed.
_FILLER = 32.0
# The spread of the scores: enough for each key to matter differently, too little for rounding to pick a winner.
_SCORE_SPREAD = 1.5


@dataclass(frozen=True, eq=False)
class Case:
    """One request, on the CPU, with its right answer."""

    q: Tensor
    kv_len: int
    blocks: list[int]
    out: Tensor
    lse: Tensor
    causal: bool = True
    key_start: int | None = None  # for a decode over a range of keys

    @property
    def has_keys(self) -> bool:
        return self.kv_len > (self.key_start or 0)


def reference(q: Tensor, keys: Tensor, values: Tensor, layer: LayerShape, causal: bool = True) -> tuple[Tensor, Tensor]:
    """Attention by its definition, for one request whose queries are its last tokens."""
    grouped = q.double().unflatten(1, (layer.num_kv_heads, -1))
    scores = torch.einsum("qkgd,nkd->qkgn", grouped, keys.double()) * layer.scale
    behind = torch.arange(len(keys) - len(q), len(keys))[:, None, None, None] - torch.arange(len(keys))
    scores = scores.masked_fill(((behind < 0) & causal) | (behind >= (layer.window or len(keys))), -torch.inf)
    out = torch.einsum("qkgn,nkd->qkgd", scores.softmax(dim=-1), values.double())
    return out.flatten(1, 2), scores.logsumexp(dim=-1).flatten(1)


class Bench:
    """Requests of the given (query, key) lengths, whose blocks lie shuffled in one cache."""

    def __init__(self, layer: LayerShape, lengths: list[tuple[int, int]], device: torch.device) -> None:
        self.layer, self._device, self._spec = layer, device, KVFormat(layer)
        random = torch.Generator().manual_seed(0)
        starts = starts_of(np.array([ceil_div(kv_len, layer.block_size) for _, kv_len in lengths])).tolist()
        order = (torch.randperm(starts[-1], generator=random) + 1).tolist()  # block 0 is all filler
        shape = (1 if layer.latent else 2, len(order) + 1, layer.block_size, layer.num_kv_heads, layer.head_dim)
        stored = torch.randn(shape, generator=random).to(layer.cache_dtype).float()
        stored[:, 0] *= _FILLER
        self.host = KVCache(stored[0], stored[-1][..., : layer.value_dim])
        self.cases = []
        for (query_len, kv_len), start, stop in zip(lengths, starts, starts[1:], strict=False):
            if tail := kv_len % layer.block_size:
                stored[:, order[stop - 1], tail:] *= _FILLER
            q = torch.randn(query_len, layer.num_heads, layer.head_dim, generator=random)
            q *= _SCORE_SPREAD / (layer.scale * layer.head_dim**0.5)
            self.cases.append(self.case(q.to(layer.dtype), kv_len, order[start:stop]))
        self.cache: KVCache = self._spec.view(stored.to(layer.cache_dtype).to(device, copy=True))
        if not layer.latent:
            self.cache = replace(self.cache, values=self.cache.values.contiguous())
        self._width = max(len(case.blocks) for case in self.cases)

    def case(self, q: Tensor, kv_len: int, blocks: list[int], causal: bool = True) -> Case:
        keys, values = (x[blocks].flatten(0, 1)[:kv_len] for x in (self.host.keys, self.host.values))
        return Case(q, kv_len, blocks, *reference(q, keys, values, self.layer, causal), causal)

    def key_range(self, decode: Case, start: int, stop: int) -> Case:
        """Return a decode that sees only some of its keys."""
        keys, values = (x[decode.blocks].flatten(0, 1)[start:stop] for x in (self.host.keys, self.host.values))
        return Case(decode.q, stop, decode.blocks, *reference(decode.q, keys, values, self.layer), key_start=start)

    def queries(self, cases: list[Case]) -> Tensor:
        return torch.cat([case.q for case in cases]).to(self._device)

    def batch(self, cases: list[Case], buffers: Buffers | None = None) -> Batch:
        """With persistent `buffers`, a static batch that lies in them."""
        query_lens, kv_lens = np.array([len(case.q) for case in cases]), np.array([case.kv_len for case in cases])
        table = np.array([case.blocks + [0] * (self._width - len(case.blocks)) for case in cases])
        buffers = buffers or Buffers(self._device)
        starts, lens, blocks = buffers.upload("batch", starts_of(query_lens), kv_lens, table)
        batch = Batch(self.layer, starts, lens, blocks, query_lens, kv_lens, buffers.persistent, cases[0].causal)
        if cases[0].key_start is None:
            return batch
        key_starts = np.array([case.key_start for case in cases])
        return replace(batch, key_starts=buffers.upload("key starts", key_starts)[0], host_key_starts=key_starts)

    @contextmanager
    def planning(self, cases: list[Case], buffers: Buffers | None = None) -> Iterator[Batch]:
        """The batch as a plan sees it. A sparse one gets its blocks and its lengths only afterwards."""
        batch = self.batch(cases, buffers)
        if not self.layer.sparse:
            yield batch
            return
        table, lens = batch.block_table.clone(), batch.kv_lens.clone()
        batch.block_table.zero_()
        batch.kv_lens.fill_(self._width)
        yield replace(batch, host_kv_lens=np.full(len(cases), self._width))
        batch.block_table.copy_(table)
        batch.kv_lens.copy_(lens)
