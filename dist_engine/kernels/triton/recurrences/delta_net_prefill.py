"""The gated delta net for prefills, in chunks of tokens. `chunks.py` has the method."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import CHUNK, CHUNK_FIELDS, StateBatch, StateCache
from dist_engine.kernels.triton.launch import await_inputs, pdl
from dist_engine.kernels.triton.recurrences.chunks import (
    Solved,
    convolve_chunks,
    finish_chunks,
    invert,
    load_queries_and_keys,
    scan_chunks,
)
from dist_engine.kernels.triton.recurrences.states import (
    StateLayout,
    dot,
    log_decay,
)

_CHUNK = tl.constexpr(CHUNK)
_CHUNK_FIELDS = tl.constexpr(len(CHUNK_FIELDS))
# With so many registers for a thread, a multiprocessor holds three programs of four warps.
_SOLVE_REGISTERS = 168


@triton.jit
def _solve(ba, qkv, inverses, scores, log_decays, chunks, a_logs, dt_biases, L: tl.constexpr, PDL: tl.constexpr):
    """Fill `inverses` and `scores`, both [chunks, heads, chunk, chunk], and `log_decays` [chunks, heads, chunk]."""
    chunk_head = tl.program_id(0).to(tl.int64)
    chunk = chunks + chunk_head // L.heads * _CHUNK_FIELDS
    head = tl.program_id(0) % L.heads
    first_token = tl.load(chunk).to(tl.int64)
    num_tokens = tl.load(chunk + 1)
    tokens = tl.arange(0, _CHUNK)
    await_inputs(PDL)
    q, k = load_queries_and_keys(qkv + first_token * L.qkv_width, head, num_tokens, L)
    ba += (first_token + tokens) * L.ba_stride + head
    is_token = tokens < num_tokens
    beta = tl.where(is_token, tl.sigmoid(tl.load(ba, is_token, 0.0).to(tl.float32)), 0.0)
    a = tl.load(ba + L.heads, is_token, 0.0)
    g = log_decay(a, tl.load(a_logs + head), tl.load(dt_biases + head))
    g = tl.cumsum(tl.where(is_token, g, 0.0), 0)
    tl.store(log_decays + chunk_head * _CHUNK + tokens, g)

    rows = tokens[:, None]
    columns = tokens[None, :]
    decay = tl.where(rows >= columns, tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0)), 0.0)
    offsets = (chunk_head * _CHUNK + rows) * _CHUNK + columns
    tl.store(scores + offsets, dot(q, tl.trans(k)) * decay)
    lower = dot(k, tl.trans(k)) * decay * beta[:, None]
    inverse = invert(lower, rows, columns, k.dtype)
    tl.store(inverses + offsets, inverse * beta[None, :])


def prefill(
    x: Tensor,
    ba: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    batch: StateBatch,
    layout: StateLayout,
) -> None:
    """Fill the rows of `out` that belong to the batch's prefills."""
    heads = layout.heads
    num_chunks = len(batch.chunks)
    inverses, scores = x.new_empty(2, num_chunks, heads, CHUNK, CHUNK)
    log_decays = x.new_empty(num_chunks, heads, CHUNK, dtype=torch.float32)

    qkv = convolve_chunks(x, weights.conv, cache, batch, layout)
    launch(_solve, num_chunks * heads)(
        ba, qkv, inverses, scores, log_decays, batch.chunks, weights.a_log, weights.dt_bias, layout,
        num_warps=4, maxnreg=_SOLVE_REGISTERS, **pdl(x.device),
    )  # fmt: skip
    scan_chunks(qkv, Solved(inverses, scores, log_decays), out, cache, batch, layout)
    gates = x[:, layout.qkv_width :]
    finish_chunks(x, gates, out, weights.norm, weights.eps, cache, batch, layout, weights.has_sigmoid_gate)
