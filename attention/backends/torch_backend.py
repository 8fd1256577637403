"""Attention in plain torch, on any device. It defines what the kernels of the other backends compute."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, Batch, Capabilities, KVCache, LayerShape, TokensAcrossDP
from dist_engine.kernels.fixed_order import fixed_sum, softmax_sum
from dist_engine.kernels.fp8 import as_bytes
from dist_engine.parallel.layout import ceil_div

# The most elements in one piece's scores, and in the keys that a piece gathers for several requests.
_MOST_SCORES = 1 << 25
_MOST_KEYS = 1 << 21
# Batch-invariant attention uses no GEMM, and so holds every product of a piece's queries and keys.
_MOST_PRODUCTS = 1 << 21


@dataclass(frozen=True)
class _Piece:
    """Some queries and the blocks that they read, as one padded rectangle."""

    tokens: Tensor | slice  # places in `q`, request by request
    positions: Tensor  # [requests, queries], counted from the start of `blocks`
    blocks: Tensor  # [requests, blocks]
    layer: LayerShape

    def visible(self) -> Tensor:
        """[requests, 1, queries, keys]."""
        keys = torch.arange(self.blocks.shape[1] * self.layer.block_size, device=self.blocks.device)
        behind = self.positions[:, None, :, None] - keys
        return behind >= 0 if self.layer.window is None else (behind >= 0) & (behind < self.layer.window)

    @cached_property
    def decode_mask(self) -> Tensor:
        """Small enough to keep for all layers."""
        return torch.where(self.visible(), 0.0, -torch.inf)


@dataclass(frozen=True)
class TorchPlan:
    batch: Batch
    pieces: list[_Piece]


class TorchBackend(AttentionBackend):
    """A base class for plugins. It declares only the common forms, so that a subclass need not handle the others."""

    capabilities = Capabilities(window=True, lse=True, latent=True, fp8_cache=True)

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TorchPlan:
        return TorchPlan(batch, [_piece(batch, requests, queries) for requests, queries in _rectangles(batch)])

    def attend(
        self, q: Tensor, cache: KVCache, plan: TorchPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        layer = plan.batch.layer
        out = q.new_empty(*q.shape[:2], layer.value_dim)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
        for piece in plan.pieces:
            keys = _gather(cache.keys, piece.blocks)
            values = keys[..., : layer.value_dim] if layer.latent else _gather(cache.values, piece.blocks)
            queries = q[piece.tokens].float().unflatten(0, piece.positions.shape)
            if lse is not None or layer.value_dim != layer.head_dim or layer.batch_invariant:
                compute = _attend_in_fixed_order if layer.batch_invariant else _attend_with_lse
                result, logs = compute(queries.transpose(1, 2), keys, values, piece.visible(), layer)
                result = result.transpose(1, 2)
                if lse is not None:
                    lse[piece.tokens] = logs.transpose(1, 2).flatten(0, 1)
            elif queries.shape[1] == 1:  # a KV head's query heads go as its rows, so its keys are read once
                rows = queries.view(len(keys), layer.num_kv_heads, -1, layer.head_dim)
                result = F.scaled_dot_product_attention(rows, keys, values, piece.decode_mask, scale=layer.scale)
                result = result.reshape(queries.shape)
            else:
                arguments = (queries.transpose(1, 2), keys, values, piece.visible())
                result = F.scaled_dot_product_attention(*arguments, scale=layer.scale, enable_gqa=True).transpose(1, 2)
            out[piece.tokens] = result.flatten(0, 1).to(out.dtype)
        return out, lse


class ReferenceBackend(TorchBackend):
    """The backend named TORCH."""

    capabilities = replace(TorchBackend.capabilities, expanded_mla=True, sparse=True, batch_invariant=True)

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TorchPlan:
        return TorchPlan(batch, []) if batch.layer.sparse else super().plan(batch)

    def attend(
        self, q: Tensor, cache: KVCache, plan: TorchPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        if plan.batch.layer.sparse:
            plan = TorchPlan(plan.batch, list(_sparse_pieces(plan.batch)))
        return super().attend(q, cache, plan, return_lse=return_lse)


def _sparse_pieces(batch: Batch) -> Iterator[_Piece]:
    """From what the device holds now."""
    layer, width = batch.layer, max(int(batch.host_kv_lens.max()), 1)
    step = max(_MOST_KEYS // (width * layer.num_kv_heads * layer.head_dim), 1)
    for start in range(0, batch.num_requests, step):
        rows = slice(start, start + step)
        yield _Piece(rows, batch.kv_lens[rows, None] - 1, batch.block_table[rows, :width], layer)


def _gather(stored: Tensor, blocks: Tensor) -> Tensor:
    """Float32 [requests, KV heads, keys, dim]."""
    gathered = as_bytes(stored).index_select(0, blocks.flatten()).view(stored.dtype).float()
    return gathered.view(len(blocks), -1, *stored.shape[2:]).transpose(1, 2)


def _attend_with_lse(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, layer: LayerShape) -> tuple[Tensor, Tensor]:
    requests, heads, queries, dim = q.shape
    # A KV head's query heads become more rows of one GEMM, so that no key is copied for each of them.
    scores = (q * layer.scale).reshape(requests, layer.num_kv_heads, -1, dim) @ k.transpose(2, 3)
    scores = scores.view(requests, heads, queries, -1).masked_fill_(~visible, -torch.inf)
    lse = scores.logsumexp(dim=-1)
    weights = scores.sub_(lse.nan_to_num(neginf=0.0).unsqueeze(-1)).exp_()
    out = weights.view(requests, layer.num_kv_heads, -1, k.shape[2]) @ v
    return out.view(requests, heads, queries, -1), lse


def _attend_in_fixed_order(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, layer: LayerShape
) -> tuple[Tensor, Tensor]:
    """A key that is not visible adds a zero, so neither the piece's padding nor its first block changes a bit."""
    rows = (q * layer.scale).unflatten(1, (layer.num_kv_heads, -1))  # [requests, KV heads, group, queries, dim]
    scores = fixed_sum(rows.unsqueeze(-1) * k.mT.contiguous()[:, :, None, None], -2)
    out, lse = softmax_sum(scores.masked_fill_(~visible.unsqueeze(1), -torch.inf), v[:, :, None, None], 4)
    return out.flatten(1, 2), lse.flatten(1, 2)


def _rectangles(batch: Batch) -> Iterator[tuple[np.ndarray, range]]:
    """Requests and a range of their queries: decodes of like length together, and each prefill in slices."""
    layer, lens = batch.layer, np.maximum(batch.host_kv_lens, 64)
    most_keys, most_scores = _MOST_KEYS, _MOST_SCORES
    if layer.batch_invariant:
        most_keys = _MOST_PRODUCTS * layer.num_kv_heads // layer.num_heads
        most_scores = _MOST_PRODUCTS // layer.head_dim
    decodes = np.flatnonzero(batch.host_query_lens == 1)
    decodes = decodes[np.argsort(-lens[decodes], kind="stable")]
    while len(decodes):
        longest = lens[decodes[0]]
        room = most_keys // (longest * layer.num_kv_heads * layer.head_dim)
        count = max(min(int((2 * lens[decodes] > longest).sum()), room), 1)
        yield decodes[:count], range(1)
        decodes = decodes[count:]
    for request in np.flatnonzero(batch.host_query_lens > 1):
        queries = range(batch.host_query_lens[request])
        step = int(np.clip(most_scores // (layer.num_heads * lens[request]), 1, 512))
        for start in queries[::step]:
            yield np.array([request]), queries[start : start + step]


def _piece(batch: Batch, requests: np.ndarray, queries: range) -> _Piece:
    size, device = batch.layer.block_size, batch.block_table.device
    positions = (batch.host_kv_lens - batch.host_query_lens)[requests, None] + np.array(queries)
    if not batch.causal:
        positions[:] = batch.host_kv_lens[requests, None] - 1
    first = np.maximum(positions[:, :1] - (batch.layer.window or np.inf) + 1, 0).astype(np.int64) // size
    positions = positions - first * size
    columns = first + np.arange(max(ceil_div(int(positions.max()) + 1, size), 1))
    columns = np.minimum(columns, batch.block_table.shape[1] - 1)
    tokens = (batch.host_query_starts[requests, None] + np.array(queries)).ravel()
    on_device = [torch.from_numpy(x).to(device) for x in (tokens, positions, requests[:, None], columns)]
    places = slice(int(tokens[0]), int(tokens[-1]) + 1) if (np.diff(tokens) == 1).all() else on_device[0]
    return _Piece(places, on_device[1], batch.block_table[on_device[2], on_device[3]], batch.layer)
