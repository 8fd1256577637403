"""KDA's prefills, in chunks of tokens. `chunks.py` has the method.

Each key channel has its own cumulative log-decay g, so token i's score for an earlier token j is

    sum over channels of q[i] * k[j] * exp(g[i] - g[j])

A GEMM needs a factor for i and one for j, and exp(-g[j]) would overflow. So the chunk is halved again and again. For
the pairs that one cut separates, the decay is split at that cut, which makes both factors at most 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.kda import KdaWeights
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import CHUNK, CHUNK_FIELDS, StateBatch, StateCache
from dist_engine.kernels.triton.recurrences.chunks import (
    Solved,
    convolve_chunks,
    finish_chunks,
    invert,
    scan_chunks,
)
from dist_engine.kernels.triton.recurrences.states import StateLayout, dot

_CHUNK = tl.constexpr(CHUNK)
_LOG2_CHUNK = tl.constexpr(CHUNK.bit_length() - 1)
_CHUNK_FIELDS = tl.constexpr(len(CHUNK_FIELDS))
_SOLVE_CHANNELS = 32  # at a time. More would spill registers.


@triton.jit
def _accumulate_decays(forget, log_decays, chunks, a_logs, dt_biases, min_log_decay, L: tl.constexpr):
    """Fill `log_decays` with g, for one chunk and head. Past the chunk's tokens it stays as it is at the last."""
    chunk_head = tl.program_id(0).to(tl.int64)
    chunk = chunks + chunk_head // L.heads * _CHUNK_FIELDS
    head = tl.program_id(0) % L.heads
    first_token = tl.load(chunk).to(tl.int64)
    tokens = tl.arange(0, _CHUNK)[:, None]
    key_dims = tl.arange(0, L.key_block)[None, :]
    mask = (tokens < tl.load(chunk + 1)) & (key_dims < L.key_dim)
    logits = tl.load(forget + ((first_token + tokens) * L.heads + head) * L.key_dim + key_dims, mask, 0.0)
    dt_bias = tl.load(dt_biases + head * L.key_dim + key_dims, key_dims < L.key_dim, 0.0)
    rate = tl.exp(tl.load(a_logs + head))
    steps = min_log_decay * tl.sigmoid(rate * (logits.to(tl.float32) + dt_bias))
    g = tl.cumsum(tl.where(mask, steps, 0.0), 0)
    tl.store(log_decays + (chunk_head * _CHUNK + tokens) * L.key_block + key_dims, g)


@triton.jit
def _add_scores(query_scores, key_scores, q, k, g, first_g, L: tl.constexpr):
    """Add some channels' terms to the queries' scores, and to the keys' scores for each other below the diagonal.

    `first_g` points at those channels' g for the chunk's first token.
    """
    rows = tl.arange(0, _CHUNK)[:, None]
    columns = tl.arange(0, _CHUNK)[None, :]
    query_scores += tl.where(rows == columns, dot(q, tl.trans(k)), 0.0)
    for level in range(_LOG2_CHUNK):
        half = 1 << level
        before_cut = (rows & (-2 * half)) + half - 1  # the last token in the first half of each token's block
        factors = tl.exp(-tl.abs(g - tl.load(first_g + before_cut * L.key_block)))
        cut_queries = (q * factors).to(q.dtype)
        cut_keys = (k * factors).to(k.dtype)
        is_cut = (rows > columns) & ((rows ^ columns) >> level == 1)
        query_scores += tl.where(is_cut, dot(cut_queries, tl.trans(cut_keys)), 0.0)
        key_scores += tl.where(is_cut, dot(cut_keys, tl.trans(cut_keys)), 0.0)
    return query_scores, key_scores


@triton.jit
def _solve(b, qkv, inverses, scores, log_decays, end_keys, chunks, L: tl.constexpr, CHANNELS: tl.constexpr):
    """Fill the rest of a `Solved`, and decay the queries and keys in `qkv`, for one chunk and head."""
    chunk_head = tl.program_id(0).to(tl.int64)
    chunk = chunks + chunk_head // L.heads * _CHUNK_FIELDS
    head = tl.program_id(0) % L.heads
    first_token = tl.load(chunk).to(tl.int64)
    num_tokens = tl.load(chunk + 1)
    tokens = tl.arange(0, _CHUNK)
    rows = tokens[:, None]
    columns = tokens[None, :]
    qkv += first_token * L.qkv_width + head * L.key_dim
    log_decays += chunk_head * _CHUNK * L.key_block
    end_keys += chunk_head * _CHUNK * L.key_block

    query_scores = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    key_scores = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    for start in range(0, L.key_block, CHANNELS):
        channels = start + tl.arange(0, CHANNELS)[None, :]
        queries = qkv + rows * L.qkv_width + channels
        mask = (rows < num_tokens) & (channels < L.key_dim)
        q = tl.load(queries, mask, 0.0)
        k = tl.load(queries + L.k_start, mask, 0.0)
        g = tl.load(log_decays + rows * L.key_block + channels)
        last_g = tl.load(log_decays + (_CHUNK - 1) * L.key_block + channels)
        tl.debug_barrier()  # every thread has read what is overwritten next
        tl.store(queries, q * tl.exp(g), mask)
        tl.store(queries + L.k_start, k * tl.exp(g), mask)
        tl.store(end_keys + rows * L.key_block + channels, k * tl.exp(last_g - g))
        query_scores, key_scores = _add_scores(query_scores, key_scores, q, k, g, log_decays + channels, L)
    square = (chunk_head * _CHUNK + rows) * _CHUNK + columns
    tl.store(scores + square, query_scores)

    is_token = tokens < num_tokens
    beta_logits = tl.load(b + (first_token + tokens) * L.ba_stride + head, is_token, 0.0)
    beta = tl.where(is_token, tl.sigmoid(beta_logits.to(tl.float32)), 0.0)
    inverse = invert(key_scores * beta[:, None], rows, columns, qkv.dtype.element_ty)
    tl.store(inverses + square, inverse * beta[None, :])


def prefill(
    x: Tensor,
    b: Tensor,
    forget: Tensor,
    gates: Tensor,
    out: Tensor,
    weights: KdaWeights,
    cache: StateCache,
    batch: StateBatch,
    layout: StateLayout,
) -> None:
    """Fill the rows of `out` that belong to the batch's prefills. `forget` is contiguous."""
    by_token = (len(batch.chunks), layout.heads, CHUNK)
    solved = Solved(
        inverses=x.new_empty(*by_token, CHUNK),
        scores=x.new_empty(*by_token, CHUNK),
        log_decays=x.new_empty(*by_token, layout.key_block, dtype=torch.float32),
        end_keys=x.new_empty(*by_token, layout.key_block),
    )
    num_programs = len(batch.chunks) * layout.heads
    qkv = convolve_chunks(x, weights.conv, cache, batch, layout)
    launch(_accumulate_decays, num_programs)(
        forget, solved.log_decays, batch.chunks, weights.a_log, weights.dt_bias, weights.min_log_decay, layout,
        num_warps=8,
    )  # fmt: skip
    channels = min(layout.key_block, _SOLVE_CHANNELS)
    launch(_solve, num_programs)(b, qkv, *solved, batch.chunks, layout, channels, num_warps=4, num_stages=1)
    scan_chunks(qkv, solved, out, cache, batch, layout)
    finish_chunks(x, gates, out, weights.norm, weights.eps, cache, batch, layout, sigmoid_gate=True)
