"""Small seeded requests in a paged cache, and their attention in float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import Batch, KVCache, LayerShape, SharedKeys, starts_of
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

    q: Tensor  # [queries, heads, head dim]
    kv_len: int
    blocks: list[int]
    out: Tensor  # float64 [queries, heads, value dim]
    lse: Tensor  # float64 [queries, heads]
    causal: bool = True
    key_start: int | None = None  # for a decode over a range of keys
    shared_keys: SharedKeys | None = None  # of the batch that this is the first request of

    @property
    def has_keys(self) -> bool:
        return self.kv_len > (self.key_start or 0)


def with_window_at_most(layer: LayerShape, longest: int) -> LayerShape:
    """The layer with its window, if it has one, cut to a length that small requests outgrow."""
    return replace(layer, window=min(layer.window, longest)) if layer.window else layer


def reference(q: Tensor, keys: Tensor, values: Tensor, layer: LayerShape, causal: bool = True) -> tuple[Tensor, Tensor]:
    """Attention by its definition, for one request whose queries are its last tokens."""
    grouped = q.double().unflatten(1, (layer.num_kv_heads, -1))
    scores = torch.einsum("qkgd,nkd->qkgn", grouped, keys.double()) * layer.scale
    query_positions = torch.arange(len(keys) - len(q), len(keys))
    distance = query_positions[:, None, None, None] - torch.arange(len(keys))
    if causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if layer.window:
        scores = scores.masked_fill(distance >= layer.window, -torch.inf)
    out = torch.einsum("qkgn,nkd->qkgd", scores.softmax(dim=-1), values.double())
    return out.flatten(1, 2), scores.logsumexp(dim=-1).flatten(1)


class Bench:
    """Requests of the given (query, key) lengths, whose blocks lie shuffled in one cache."""

    def __init__(self, layer: LayerShape, lengths: list[tuple[int, int]], device: torch.device) -> None:
        self.layer = layer
        self._device = device
        random = torch.Generator().manual_seed(0)
        block_counts = [ceil_div(kv_len, layer.block_size) for _, kv_len in lengths]
        self._table_width = max(block_counts)
        block_ids = (torch.randperm(sum(block_counts), generator=random) + 1).tolist()  # block 0 is all filler

        num_tensors = 1 if layer.latent else 2  # a latent holds the values too
        shape = (num_tensors, len(block_ids) + 1, layer.block_size, layer.num_kv_heads, layer.head_dim)
        stored = torch.randn(shape, generator=random).to(layer.cache_dtype).float()
        stored[:, 0] *= _FILLER
        self.host = KVCache(stored[0], stored[-1][..., : layer.value_dim])  # in float32, for the reference

        self.cases = []
        unused_blocks = iter(block_ids)
        for (query_len, kv_len), count in zip(lengths, block_counts, strict=True):
            blocks = list(islice(unused_blocks, count))
            keys_in_last_block = kv_len % layer.block_size
            if keys_in_last_block:
                stored[:, blocks[-1], keys_in_last_block:] *= _FILLER
            q = torch.randn(query_len, layer.num_heads, layer.head_dim, generator=random)
            q *= _SCORE_SPREAD / (layer.scale * layer.head_dim**0.5)
            self.cases.append(self.case(q.to(layer.dtype), kv_len, blocks))

        self.cache: KVCache = KVFormat(layer).view(stored.to(layer.cache_dtype).to(device, copy=True))
        if not layer.latent:
            self.cache = replace(self.cache, values=self.cache.values.contiguous())

    def case(self, q: Tensor, kv_len: int, blocks: list[int], causal: bool = True) -> Case:
        """Return a request over the first `kv_len` keys in some blocks."""
        keys, values = self._keys_and_values(blocks, 0, kv_len)
        out, lse = reference(q, keys, values, self.layer, causal)
        return Case(q=q, kv_len=kv_len, blocks=blocks, out=out, lse=lse, causal=causal)

    def key_range(self, decode: Case, start: int, stop: int) -> Case:
        """Return a decode that sees only some of its keys."""
        keys, values = self._keys_and_values(decode.blocks, start, stop)
        out, lse = reference(decode.q, keys, values, self.layer)
        return Case(q=decode.q, kv_len=stop, blocks=decode.blocks, out=out, lse=lse, key_start=start)

    def _keys_and_values(self, blocks: list[int], start: int, stop: int) -> tuple[Tensor, Tensor]:
        keys = self.host.keys[blocks].flatten(0, 1)
        values = self.host.values[blocks].flatten(0, 1)
        return keys[start:stop], values[start:stop]

    def queries(self, cases: list[Case]) -> Tensor:
        return torch.cat([case.q for case in cases]).to(self._device)

    def batch(self, cases: list[Case], buffers: Buffers | None = None) -> Batch:
        """Return the batch of some requests. With persistent `buffers`, it is a static one that lies in them."""
        query_lens = np.array([len(case.q) for case in cases])
        kv_lens = np.array([case.kv_len for case in cases])
        width = max(self._table_width, *(len(case.blocks) for case in cases))
        table = np.array([case.blocks + [0] * (width - len(case.blocks)) for case in cases])
        buffers = buffers or Buffers(self._device)
        starts, lens, blocks = buffers.upload("batch", starts_of(query_lens), kv_lens, table)
        batch = Batch(
            layer=self.layer,
            query_starts=starts,
            kv_lens=lens,
            block_table=blocks,
            host_query_lens=query_lens,
            host_kv_lens=kv_lens,
            static=buffers.persistent,
            causal=cases[0].causal,
            shared_keys=cases[0].shared_keys,
        )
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
        table = batch.block_table.clone()
        lens = batch.kv_lens.clone()
        batch.block_table.zero_()
        batch.kv_lens.fill_(self._table_width)
        yield replace(batch, host_kv_lens=np.full(len(cases), self._table_width))
        batch.block_table.copy_(table)
        batch.kv_lens.copy_(lens)
