"""The gated delta net. Decodes and verifications have kernels of their own, and this file has the prefill's.

A prefill goes in chunks. With the cumulative log-decays g and the state S before a chunk, its updates are
U = T (V - exp(g) K S), where T inverts a triangular matrix of the chunk's own keys. Only S passes between chunks,
so the convolution and all the inverses are computed side by side first. S is kept transposed, [value dim, key dim],
which leaves the left operand of every GEMM in the scan in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import CHUNK, L2_EPS, DeltaNetWeights, StateBatch, StateCache
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, stages
from dist_engine.kernels.triton.recurrences.delta_net_common import (
    count_at,
    dot,
    history_at,
    keep_history,
    load_state,
    log_decay,
    shape_of,
    silu,
    state_places,
)
from dist_engine.kernels.triton.recurrences.delta_net_decode import decode
from dist_engine.kernels.triton.recurrences.delta_net_drafts import verify

_CHUNK = tl.constexpr(CHUNK)
_L2_EPS = tl.constexpr(L2_EPS)
# The registers of a thread with which a multiprocessor holds three programs of four warps.
_THREE_PROGRAMS = 168


@triton.jit
def _convolve_chunk(x, filters, history, count, source, DIM: tl.constexpr, BLOCK: tl.constexpr, S: tl.constexpr):
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    total, inside = tl.zeros([_CHUNK, BLOCK], tl.float32), (rows < count) & (columns < DIM)
    for tap in tl.static_range(tl.constexpr(S.taps)):
        earlier = rows + (tap + 1 - S.taps)
        inputs = tl.load(x + earlier * S.row + columns, inside & ((earlier >= 0) | (source < 0)), 0.0)
        total += inputs.to(tl.float32) * tl.load(filters + columns * S.taps + tap, columns < DIM, 0.0).to(tl.float32)
    if source > 0:
        for tap in tl.static_range(tl.constexpr(S.taps - 1)):
            inputs = tl.load(history + (rows + tap) * S.history_row + columns, inside & (rows + tap < S.taps - 1), 0.0)
            total += inputs.to(tl.float32) * tl.load(filters + columns * S.taps + tap, columns < DIM, 0.0).to(
                tl.float32
            )
    return silu(total), rows * S.gates + columns, inside


@triton.jit
def _convolve(x, qkv, histories, chunks, conv, S: tl.constexpr, PDL: tl.constexpr):
    """One chunk of one query, key or value head. Queries and keys leave normalised."""
    parts: tl.constexpr = 2 * S.key_heads + S.heads
    chunk, part = chunks + tl.program_id(0) // parts * 3, tl.program_id(0) % parts
    first, count, source = tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 2)
    await_inputs(PDL)
    x, qkv = x + first * S.row, qkv + first * S.gates
    if part < 2 * S.key_heads:
        at, is_key = part * S.key_dim, part // S.key_heads
        history = history_at(histories, source, tl.maximum(part % S.key_heads * S.group - S.offset, 0), S)
        y, places, inside = _convolve_chunk(
            x + at, conv + at * S.taps, history + is_key * S.key_dim, count, source, S.key_dim, S.key_block, S
        )
        y *= tl.rsqrt((tl.sum(y * y, 1) + _L2_EPS) * tl.where(is_key > 0, 1, S.key_dim))[:, None]
        tl.store(qkv + at + places, y, inside)
    else:
        head = part - 2 * S.key_heads
        at, history = S.v_start + head * S.value_dim, history_at(histories, source, head, S) + 2 * S.key_dim
        v, v_places, v_inside = _convolve_chunk(
            x + at, conv + at * S.taps, history, count, source, S.value_dim, S.value_block, S
        )
        tl.store(qkv + at + v_places, v, v_inside)


@triton.jit
def _queries_and_keys(qkv, head, count, S: tl.constexpr):
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, S.key_block)[None, :]
    places, inside = qkv + (head + S.offset) // S.group * S.key_dim + rows * S.gates + columns, rows < count
    if S.key_dim < S.key_block:
        inside &= columns < S.key_dim
    return tl.load(places, inside, 0.0), tl.load(places + S.k_start, inside, 0.0)


@triton.jit
def _solve(ba, qkv, inverses, scores, log_decays, chunks, a_log, dt_bias, S: tl.constexpr, PDL: tl.constexpr):
    """For one chunk and head: T, its decayed attention scores, and g."""
    job = tl.program_id(0).to(tl.int64)
    chunk, head = chunks + job // S.heads * 3, tl.program_id(0) % S.heads
    first, count, index = tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.arange(0, _CHUNK)
    await_inputs(PDL)
    q, k = _queries_and_keys(qkv + first * S.gates, head, count, S)
    ba += (first + index) * S.ba_row + head
    beta = tl.where(index < count, tl.sigmoid(tl.load(ba, index < count, 0.0).to(tl.float32)), 0.0)
    g = log_decay(tl.load(ba + S.heads, index < count, 0.0), (tl.load(a_log + head), tl.load(dt_bias + head)))
    g = tl.cumsum(tl.where(index < count, g, 0.0), 0)
    tl.store(log_decays + job * _CHUNK + index, g)
    rows, columns = index[:, None], index[None, :]
    decay = tl.where(rows >= columns, tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0)), 0.0)
    square = (job * _CHUNK + rows) * _CHUNK + columns
    tl.store(scores + square, dot(q, tl.trans(k)) * decay)
    # No entry exceeds 1, so float16 holds them, with three more bits than bfloat16.
    dtype: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    lower = dot(k, tl.trans(k)) * decay * beta[:, None]
    # From the inverses of the diagonal blocks to those of blocks twice as large. Summing powers would be unstable.
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        joining, known = tl.where((rows ^ columns) >> level == 1, -lower, 0.0).to(dtype), inverse.to(dtype)
        inverse = dot(dot(known, joining).to(dtype), known, inverse)
    tl.store(inverses + square, inverse * beta[None, :])


@triton.jit
def _scan(
    qkv, inverses, scores, log_decays, out, states, pending, requests,
    S: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Carries some rows of one head's state through a request's chunks."""
    parts: tl.constexpr = (S.value_dim + ROWS - 1) // ROWS
    request, head = requests + tl.program_id(0) // (parts * S.heads) * 5, tl.program_id(0) // parts % S.heads
    first, count = tl.load(request).to(tl.int64), tl.load(request + 1)
    source, target, job = tl.load(request + 2), tl.load(request + 3), tl.load(request + 4).to(tl.int64) * S.heads + head
    values, index = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS), tl.arange(0, _CHUNK)
    real = (values < S.value_dim) | (S.value_dim % ROWS == 0)
    state, _ = load_state(states, pending, source, head, values, S)
    square = index[:, None] * _CHUNK + index[None, :]
    dtype: tl.constexpr = qkv.dtype.element_ty
    await_inputs(PDL)
    for start in range(0, count, _CHUNK):
        here, token = job + start // _CHUNK * S.heads, first + start
        q, k = _queries_and_keys(qkv + token * S.gates, head, count - start, S)
        present = real[:, None] & (index < count - start)[None, :]
        at = head * S.value_dim + values[:, None]
        v = tl.load(qkv + token * S.gates + S.v_start + at + index[None, :] * S.gates, present, 0.0)
        g, last = tl.load(log_decays + here * _CHUNK + index), tl.load(log_decays + here * _CHUNK + _CHUNK - 1)
        before, decay = state.to(dtype), tl.exp(g)[None, :]
        error = v - dot(before, tl.trans(k)) * decay
        y = dot(before, tl.trans(q)) * decay
        # Loaded no earlier than needed, so that in float32 these reuse the queries' shared memory.
        inverse = tl.load(inverses + here * _CHUNK * _CHUNK + square)
        update = dot(error.to(dtype), tl.trans(inverse))
        score = tl.load(scores + here * _CHUNK * _CHUNK + square)
        y = dot(update.to(dtype), tl.trans(score), y)
        state = dot((update * tl.exp(last - g)[None, :]).to(dtype), k, state * tl.exp(last))
        tl.store(out + token * (S.heads * S.value_dim) + at + index[None, :] * (S.heads * S.value_dim), y, present)
    places, inside = state_places(states, target, head, values, S)
    tl.store(places, state, inside & (target > 0))


@triton.jit(do_not_specialize=["num_requests"])
def _finish(x, out, pending, histories, chunks, requests, num_requests, norm, eps, S: tl.constexpr, PDL: tl.constexpr):
    """A chunk's gated RMSNorm. The first programs also replace what the other kernels had to read until now."""
    chunk, head = chunks + tl.program_id(0) // S.heads * 3, tl.program_id(0) % S.heads
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 1)
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, S.value_block)[None, :]
    inside = (rows < count) & (columns < S.value_dim)
    factors = tl.load(norm + columns, columns < S.value_dim, 0.0).to(tl.float32)
    await_inputs(PDL)
    places = out + ((first + rows) * S.heads + head) * S.value_dim + columns
    y = tl.load(places, inside, 0.0).to(tl.float32)
    gate = tl.load(x + (first + rows) * S.row + S.gates + head * S.value_dim + columns, inside, 0.0).to(tl.float32)
    tl.store(places, y * tl.rsqrt(tl.sum(y * y, 1) / S.value_dim + eps)[:, None] * factors * silu(gate), inside)
    if tl.program_id(0) // S.heads < num_requests:
        request = requests + tl.program_id(0) // S.heads * 5
        start, source, target = tl.load(request).to(tl.int64), tl.load(request + 2), tl.load(request + 3)
        keep_history(x + start * S.row, histories, source, target, head, tl.load(request + 1), 0, S)
        tl.store(count_at(pending, target, head, S), 0.0, target > 0)


def gated_delta_net(x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch) -> Tensor:
    shape, options = shape_of(x, ba, weights, cache), pdl(x.device)
    heads, rates, norm = shape.heads, (weights.a_log, weights.dt_bias), (weights.norm, weights.eps)
    out, states = x.new_empty(len(x), heads * shape.value_dim), (cache.recurrent, cache.pending)
    if len(batch.decodes):
        decode(x, ba, out, weights, cache, batch, shape)
    if len(batch.verifications):
        verify(x, ba, out, weights, cache, batch, shape)
    if chunks := len(batch.chunks):
        qkv, (inverses, scores) = x.new_empty(len(x), shape.gates), x.new_empty(2, chunks, heads, CHUNK, CHUNK)
        solved = inverses, scores, x.new_empty(chunks, heads, CHUNK, dtype=torch.float32)
        requests, rows = len(batch.prefills), min(shape.value_block, 64)
        launch(_convolve, chunks * (2 * shape.key_heads + heads))(
            x, qkv, cache.conv, batch.chunks, weights.conv, shape, num_warps=8, **options
        )
        launch(_solve, chunks * heads)(
            ba, qkv, *solved, batch.chunks, *rates, shape, num_warps=4, maxnreg=_THREE_PROGRAMS, **options
        )
        launch(_scan, requests * heads * cdiv(shape.value_dim, rows))(
            qkv, *solved, out, *states, batch.prefills, shape, rows,
            num_warps=4, num_stages=stages(x.device, 2) if x.itemsize == 2 else 1, **options,
        )  # fmt: skip
        launch(_finish, chunks * heads)(
            x, out, cache.pending, cache.conv, batch.chunks, batch.prefills, requests, *norm, shape,
            num_warps=16, **options,
        )  # fmt: skip
    return out
