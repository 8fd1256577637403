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
_MAX_SCORES = 1 << 25
_MAX_KEYS = 1 << 21
# Batch-invariant attention uses no GEMM, and so holds every product of a piece's queries and keys.
_MAX_PRODUCTS = 1 << 21
_MAX_QUERIES = 512  # in one piece of a prefill
_MIN_KV_LEN = 64  # shorter requests count as this long, so that they share a piece


@dataclass(frozen=True)
class _AttentionPiece:
    """Some queries and the blocks that they read, as one padded rectangle."""

    tokens: Tensor | slice  # places in `q`, request by request
    positions: Tensor  # [requests, queries], counted from the start of `blocks`
    blocks: Tensor  # [requests, blocks]
    layer: LayerShape
    key_starts: Tensor | None = None  # [requests, 1], counted in the same way

    def visible(self) -> Tensor:
        """[requests, 1, queries, keys]: whether each query sees each key."""
        keys = torch.arange(self.blocks.shape[1] * self.layer.block_size, device=self.blocks.device)
        distance = self.positions[:, None, :, None] - keys
        if self.key_starts is not None:
            return (distance >= 0) & (keys >= self.key_starts[:, None, :, None])
        if self.layer.window is None:
            return distance >= 0
        return (distance >= 0) & (distance < self.layer.window)

    @cached_property
    def decode_mask(self) -> Tensor:
        """`visible` as a bias on the scores. For decodes it is small enough to keep for all layers."""
        return torch.where(self.visible(), 0.0, -torch.inf)


@dataclass(frozen=True)
class TorchPlan:
    batch: Batch
    pieces: list[_AttentionPiece]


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
            if lse is None and layer.value_dim == layer.head_dim and not layer.batch_invariant:
                result = _attend_with_sdpa(queries, keys, values, piece)
            else:
                compute = _attend_in_fixed_order if layer.batch_invariant else _attend_with_lse
                result, piece_lse = compute(queries.transpose(1, 2), keys, values, piece.visible(), layer)
                result = result.transpose(1, 2)
                if lse is not None:
                    lse[piece.tokens] = piece_lse.transpose(1, 2).flatten(0, 1)
            out[piece.tokens] = result.flatten(0, 1).to(out.dtype)
        return out, lse


class ReferenceBackend(TorchBackend):
    """The backend named TORCH."""

    capabilities = replace(
        TorchBackend.capabilities, expanded_mla=True, sparse=True, batch_invariant=True, key_ranges=True
    )

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TorchPlan:
        return TorchPlan(batch, []) if batch.layer.sparse else super().plan(batch)

    def attend(
        self, q: Tensor, cache: KVCache, plan: TorchPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        if plan.batch.layer.sparse:
            plan = TorchPlan(plan.batch, list(_sparse_pieces(plan.batch)))
        return super().attend(q, cache, plan, return_lse=return_lse)


def _sparse_pieces(batch: Batch) -> Iterator[_AttentionPiece]:
    """The pieces of a sparse batch. They are made in `attend`, since the device rewrites the block table until then."""
    layer = batch.layer
    width = max(int(batch.host_kv_lens.max()), 1)
    requests_per_piece = max(_MAX_KEYS // (width * layer.num_kv_heads * layer.head_dim), 1)
    for start in range(0, batch.num_requests, requests_per_piece):
        rows = slice(start, start + requests_per_piece)
        yield _AttentionPiece(
            tokens=rows, positions=batch.kv_lens[rows, None] - 1, blocks=batch.block_table[rows, :width], layer=layer
        )


def _gather(stored: Tensor, blocks: Tensor) -> Tensor:
    """The keys or values in some blocks, as float32 [requests, KV heads, keys, dim]."""
    gathered = as_bytes(stored).index_select(0, blocks.flatten()).view(stored.dtype).float()
    return gathered.view(len(blocks), -1, *stored.shape[2:]).transpose(1, 2)


def _attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor, piece: _AttentionPiece) -> Tensor:
    """The quickest way, which gives no LSE. `q` and the result are [requests, queries, heads, dim]."""
    layer = piece.layer
    if q.shape[1] == 1:  # a KV head's query heads go as its rows, so its keys are read once
        rows = q.view(len(k), layer.num_kv_heads, -1, layer.head_dim)
        return F.scaled_dot_product_attention(rows, k, v, piece.decode_mask, scale=layer.scale).reshape(q.shape)
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, piece.visible(), scale=layer.scale, enable_gqa=True)
    return out.transpose(1, 2)


def _attend_with_lse(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, layer: LayerShape) -> tuple[Tensor, Tensor]:
    """The output [requests, heads, queries, value dim] and the LSE [requests, heads, queries]."""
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
    """The same as `_attend_with_lse`, with bits that do not depend on the batch.

    A key that is not visible adds a zero, so neither the piece's padding nor its first block changes a bit.
    """
    rows = (q * layer.scale).unflatten(1, (layer.num_kv_heads, -1))  # [requests, KV heads, group, queries, dim]
    products = rows.unsqueeze(-1) * k.mT.contiguous()[:, :, None, None]  # [..., dim, keys]
    scores = fixed_sum(products, -2)
    scores.masked_fill_(~visible.unsqueeze(1), -torch.inf)
    out, lse = softmax_sum(scores, v[:, :, None, None], 4)
    return out.flatten(1, 2), lse.flatten(1, 2)


def _rectangles(batch: Batch) -> Iterator[tuple[np.ndarray, range]]:
    """Requests and a range of their queries: decodes of like length together, and each prefill in slices."""
    layer = batch.layer
    kv_lens = np.maximum(batch.host_kv_lens, _MIN_KV_LEN)
    max_keys = _MAX_KEYS
    max_scores = _MAX_SCORES
    if layer.batch_invariant:
        max_keys = _MAX_PRODUCTS * layer.num_kv_heads // layer.num_heads
        max_scores = _MAX_PRODUCTS // layer.head_dim

    decodes = np.flatnonzero(batch.host_query_lens == 1)
    decodes = decodes[np.argsort(-kv_lens[decodes], kind="stable")]  # longest first
    while len(decodes):
        longest = kv_lens[decodes[0]]
        num_alike = np.count_nonzero(2 * kv_lens[decodes] > longest)  # so that less than half is padding
        num_fitting = max_keys // (longest * layer.num_kv_heads * layer.head_dim)
        count = max(min(num_alike, num_fitting), 1)
        yield decodes[:count], range(1)
        decodes = decodes[count:]

    for request in np.flatnonzero(batch.host_query_lens > 1):
        queries = range(batch.host_query_lens[request])
        per_piece = int(np.clip(max_scores // (layer.num_heads * kv_lens[request]), 1, _MAX_QUERIES))
        for start in queries[::per_piece]:
            yield np.array([request]), queries[start : start + per_piece]


def _piece(batch: Batch, requests: np.ndarray, queries: range) -> _AttentionPiece:
    """The piece for one rectangle. It reads only the blocks from its first query's window to its last query."""
    layer = batch.layer

    def on_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(batch.block_table.device)

    context_lens = batch.host_kv_lens - batch.host_query_lens
    positions = context_lens[requests, None] + np.array(queries)  # [requests, queries]
    if not batch.causal:  # every query sees what the last one would
        positions[:] = batch.host_kv_lens[requests, None] - 1

    first_block = np.zeros((len(requests), 1), dtype=np.int64)
    if layer.window:
        first_key = np.maximum(positions[:, :1] - layer.window + 1, 0)
        first_block = first_key // layer.block_size
    key_starts = None
    if batch.host_key_starts is not None:
        first_block, offsets = np.divmod(batch.host_key_starts[requests, None], layer.block_size)
        key_starts = on_device(offsets)
    positions = positions - first_block * layer.block_size
    num_blocks = max(ceil_div(int(positions.max()) + 1, layer.block_size), 1)
    columns = np.minimum(first_block + np.arange(num_blocks), batch.block_table.shape[1] - 1)
    blocks = batch.block_table[on_device(requests[:, None]), on_device(columns)]

    tokens = (batch.host_query_starts[requests, None] + np.array(queries)).ravel()
    is_contiguous = (np.diff(tokens) == 1).all()
    places = slice(int(tokens[0]), int(tokens[-1]) + 1) if is_contiguous else on_device(tokens)
    return _AttentionPiece(
        tokens=places, positions=on_device(positions), blocks=blocks, layer=layer, key_starts=key_starts
    )
