"""Attention in plain torch, on any device. It defines what the kernels of the other backends compute."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import (
    AttentionBackend,
    Batch,
    Capabilities,
    KVCache,
    LayerShape,
    SharedKeys,
    TokensAcrossDP,
)
from dist_engine.attention.plans import AttentionState, merge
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
    key_stop: int | None = None  # for keys that several requests share

    def visible(self) -> Tensor:
        """[requests, 1, queries, keys]: whether each query sees each key."""
        keys = torch.arange(self.blocks.shape[1] * self.layer.block_size, device=self.blocks.device)
        distance = self.positions[:, None, :, None] - keys
        visible = distance >= 0
        if self.key_starts is not None:
            visible &= keys >= self.key_starts[:, None, :, None]
        if self.key_stop is not None:
            visible &= keys < self.key_stop
        if self.layer.window is not None:
            visible &= distance < self.layer.window
        return visible

    @cached_property
    def decode_mask(self) -> Tensor:
        """`visible` as a bias on the scores. For decodes it is small enough to keep for all layers."""
        return torch.where(self.visible(), 0.0, -torch.inf)


@dataclass(frozen=True)
class TorchPlan:
    batch: Batch
    pieces: list[_AttentionPiece]
    shared_pieces: list[_AttentionPiece] = field(default_factory=list)  # whose results are merged into the others'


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
            queries, keys, values = _operands(q, cache, piece)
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
        TorchBackend.capabilities,
        expanded_mla=True,
        sparse=True,
        batch_invariant=True,
        key_ranges=True,
        shared_prefixes=True,
    )

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TorchPlan:
        if batch.layer.sparse:
            return TorchPlan(batch, [])
        shared = batch.shared_keys
        if shared is None or batch.num_decodes == 0:
            return super().plan(batch)
        own_starts = np.zeros(batch.num_requests, dtype=np.int64)
        own_starts[shared.order] = shared.own_starts
        own_pieces = super().plan(replace(batch, host_key_starts=own_starts)).pieces
        return TorchPlan(batch, own_pieces, list(_shared_pieces(batch, shared)))

    def attend(
        self, q: Tensor, cache: KVCache, plan: TorchPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        if plan.batch.layer.sparse:
            plan = TorchPlan(plan.batch, list(_sparse_pieces(plan.batch)))
        if not plan.shared_pieces:
            return super().attend(q, cache, plan, return_lse=return_lse)
        out, lse = super().attend(q.float(), cache, plan, return_lse=True)
        assert lse is not None
        for piece in plan.shared_pieces:
            queries, keys, values = _operands(q, cache, piece)
            piece_out, piece_lse = _attend_with_lse(queries.transpose(1, 2), keys, values, piece.visible(), piece.layer)
            on_shared = AttentionState(piece_out[0].transpose(0, 1), piece_lse[0].T)
            merged = merge(AttentionState(out[piece.tokens], lse[piece.tokens]), on_shared)
            assert merged.lse is not None
            out[piece.tokens] = merged.output
            lse[piece.tokens] = merged.lse
        return out.to(q.dtype), lse if return_lse else None


def _shared_pieces(batch: Batch, shared: SharedKeys) -> Iterator[_AttentionPiece]:
    """The pieces in which each group of decodes attends, as the queries of one request, to the keys that it shares."""
    layer = batch.layer
    device = batch.block_table.device
    for first, count, start, stop in zip(
        shared.firsts, shared.counts, shared.key_starts, shared.key_stops, strict=True
    ):
        decodes = torch.from_numpy(shared.order[first : first + count]).to(device)
        first_block, offset = divmod(int(start), layer.block_size)
        blocks = batch.block_table[decodes[:1], first_block : ceil_div(int(stop), layer.block_size)]
        first_key = first_block * layer.block_size
        for tokens in decodes.split(max(_MAX_SCORES // (layer.num_heads * int(stop - start)), 1)):
            yield _AttentionPiece(
                tokens=tokens,
                positions=batch.kv_lens[tokens][None] - 1 - first_key,
                blocks=blocks,
                layer=layer,
                key_starts=tokens.new_full((1, 1), offset),
                key_stop=int(stop) - first_key,
            )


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


def _operands(q: Tensor, cache: KVCache, piece: _AttentionPiece) -> tuple[Tensor, Tensor, Tensor]:
    """A piece's float32 queries [requests, queries, heads, dim], keys and values."""
    layer = piece.layer
    keys = _gather(cache.keys, piece.blocks)
    values = keys[..., : layer.value_dim] if layer.latent else _gather(cache.values, piece.blocks)
    return q[piece.tokens].float().unflatten(0, piece.positions.shape), keys, values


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
    first_keys = 0 if batch.host_key_starts is None else batch.host_key_starts
    kv_lens = np.maximum(batch.host_kv_lens - first_keys, _MIN_KV_LEN)  # of the keys that each reads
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
        first_keys = batch.host_key_starts[requests, None]
        first_block = np.maximum(first_block, first_keys // layer.block_size)
        key_starts = on_device(first_keys - first_block * layer.block_size)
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
