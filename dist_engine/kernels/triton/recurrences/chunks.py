"""What the chunked prefills of the delta net and of KDA share.

With the cumulative log-decays g and the state S before a chunk, the chunk's deltas are U = T (V - exp(g) K S), where T
inverts a triangular matrix of the chunk's own keys. Only S passes between chunks, so only the scan takes them in turn:

| Kernel | A program computes |
| --- | --- |
| `_convolve` | One chunk of one query, key or value head |
| Each recurrence's `_solve` | T, g and the decayed attention scores, of one chunk and head |
| `_scan` | Some rows of one head's S, and its outputs, through all of a request's chunks |
| `_finish` | The gated RMSNorm of one chunk and head |

S is kept transposed, [value dim, key dim], which leaves the left operand of every GEMM in the scan in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import CHUNK, CHUNK_FIELDS, PREFILL_FIELDS, StateBatch, StateCache
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, stages
from dist_engine.kernels.triton.recurrences.states import (
    EPS,
    StateLayout,
    dot,
    history_at,
    load_state,
    num_pending_at,
    output_gate,
    query_start,
    silu,
    state_pointers,
    store_history,
)

_CHUNK = tl.constexpr(CHUNK)
_LOG2_CHUNK = tl.constexpr(CHUNK.bit_length() - 1)
_CHUNK_FIELDS = tl.constexpr(len(CHUNK_FIELDS))
_PREFILL_FIELDS = tl.constexpr(len(PREFILL_FIELDS))


class Solved(NamedTuple):
    """What a `_solve` leaves for the scan.

    Where the decay is by channel, it has also multiplied the queries and keys in `qkv` by exp(g).
    """

    inverses: Tensor  # [chunks, heads, chunk, chunk]: T, times each token's beta
    scores: Tensor  # [chunks, heads, chunk, chunk]
    log_decays: Tensor  # float32 [chunks, heads, chunk], and by channel [chunks, heads, chunk, key block]
    end_keys: Tensor | None = None  # by channel, in that shape: each key, decayed to the chunk's end


@triton.jit
def _convolve_chunk(x, filters, history, num_tokens, source, DIM: tl.constexpr, BLOCK: tl.constexpr, L: tl.constexpr):
    """Return one head's convolution after SiLU, [chunk, BLOCK], with its offsets in `qkv` and its mask.

    The inputs before the chunk are in the history, or in `x` if the source is -1.
    """
    tokens = tl.arange(0, _CHUNK)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros([_CHUNK, BLOCK], tl.float32)
    mask = (tokens < num_tokens) & (channels < DIM)
    for tap in tl.static_range(tl.constexpr(L.taps)):
        earlier = tokens + (tap + 1 - L.taps)
        inputs = tl.load(x + earlier * L.x_stride + channels, mask & ((earlier >= 0) | (source < 0)), 0.0)
        acc += inputs.to(tl.float32) * tl.load(filters + channels * L.taps + tap, channels < DIM, 0.0).to(tl.float32)
    if source > 0:
        for tap in tl.static_range(tl.constexpr(L.taps - 1)):
            pointers = history + (tokens + tap) * L.history_width + channels
            old_inputs = tl.load(pointers, mask & (tokens + tap < L.taps - 1), 0.0).to(tl.float32)
            acc += old_inputs * tl.load(filters + channels * L.taps + tap, channels < DIM, 0.0).to(tl.float32)
    return silu(acc), tokens * L.qkv_width + channels, mask


@triton.jit
def _convolve(x, qkv, histories, chunks, conv, L: tl.constexpr, PDL: tl.constexpr):
    """Fill `qkv` [tokens, queries | keys | values]. The queries and the keys are normalised."""
    qkv_heads: tl.constexpr = 2 * L.key_heads + L.heads
    chunk = chunks + tl.program_id(0) // qkv_heads * _CHUNK_FIELDS
    qkv_head = tl.program_id(0) % qkv_heads
    first_token = tl.load(chunk).to(tl.int64)
    num_tokens = tl.load(chunk + 1)
    source = tl.load(chunk + 2)
    await_inputs(PDL)
    x += first_token * L.x_stride
    qkv += first_token * L.qkv_width
    if qkv_head < 2 * L.key_heads:
        start = qkv_head * L.key_dim
        q_or_k = qkv_head // L.key_heads  # 0 for a query, 1 for a key
        # Every value head that reads this key head has a copy of its history.
        head = tl.maximum(qkv_head % L.key_heads * L.group - L.offset, 0)
        history = history_at(histories, source, head, L)
        y, offsets, mask = _convolve_chunk(
            x + start, conv + start * L.taps, history + q_or_k * L.key_dim, num_tokens, source,
            L.key_dim, L.key_block, L,
        )  # fmt: skip
        y *= tl.rsqrt((tl.sum(y * y, 1) + EPS) * tl.where(q_or_k > 0, 1, L.key_dim))[:, None]
        tl.store(qkv + start + offsets, y, mask)
    else:
        head = qkv_head - 2 * L.key_heads
        start = L.v_start + head * L.value_dim
        history = history_at(histories, source, head, L) + 2 * L.key_dim
        v, v_offsets, v_mask = _convolve_chunk(
            x + start, conv + start * L.taps, history, num_tokens, source, L.value_dim, L.value_block, L
        )
        tl.store(qkv + start + v_offsets, v, v_mask)


@triton.jit
def load_queries_and_keys(qkv, head, num_tokens, L: tl.constexpr):
    tokens = tl.arange(0, _CHUNK)[:, None]
    key_dims = tl.arange(0, L.key_block)[None, :]
    pointers = qkv + query_start(head, L) + tokens * L.qkv_width + key_dims
    mask = tokens < num_tokens
    if L.key_dim < L.key_block:
        mask &= key_dims < L.key_dim
    return tl.load(pointers, mask, 0.0), tl.load(pointers + L.k_start, mask, 0.0)


@triton.jit
def invert(lower, rows, columns, model_dtype: tl.constexpr):
    """Return the inverse of I + L, where L is the part of `lower` below the diagonal.

    It goes from the inverses of the diagonal blocks to those of blocks twice as large. Summing powers would be
    unstable. `lower` must be zero above the diagonal.
    """
    # No entry exceeds 1, so float16 holds them, with three more bits than bfloat16.
    dtype: tl.constexpr = tl.float32 if model_dtype == tl.float32 else tl.float16
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in tl.static_range(1, _LOG2_CHUNK):
        between_blocks = tl.where((rows ^ columns) >> level == 1, -lower, 0.0).to(dtype)
        block_inverses = inverse.to(dtype)
        inverse = dot(dot(block_inverses, between_blocks).to(dtype), block_inverses, inverse)
    return inverse


@triton.jit
def _scan(
    qkv, inverses, scores, log_decays, end_keys, out, states, pending, prefills,
    L: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Carry ROWS rows of one head's state through a request's chunks. Values and outputs are [ROWS, chunk]."""
    programs_per_head: tl.constexpr = (L.value_dim + ROWS - 1) // ROWS
    out_width: tl.constexpr = L.heads * L.value_dim
    dtype: tl.constexpr = qkv.dtype.element_ty
    request = prefills + tl.program_id(0) // (programs_per_head * L.heads) * _PREFILL_FIELDS
    head = tl.program_id(0) // programs_per_head % L.heads
    first_token = tl.load(request).to(tl.int64)
    num_tokens = tl.load(request + 1)
    source = tl.load(request + 2)
    target = tl.load(request + 3)
    first_chunk_head = tl.load(request + 4).to(tl.int64) * L.heads + head
    value_dims = tl.program_id(0) % programs_per_head * ROWS + tl.arange(0, ROWS)
    tokens = tl.arange(0, _CHUNK)
    key_dims = tl.arange(0, L.key_block)[None, :]
    is_value_dim = (value_dims < L.value_dim) | (L.value_dim % ROWS == 0)
    state, _ = load_state(states, pending, source, head, value_dims, L)
    square = tokens[:, None] * _CHUNK + tokens[None, :]
    await_inputs(PDL)
    for start in range(0, num_tokens, _CHUNK):
        chunk_head = first_chunk_head + start // _CHUNK * L.heads
        token = first_token + start
        q, k = load_queries_and_keys(qkv + token * L.qkv_width, head, num_tokens - start, L)
        mask = is_value_dim[:, None] & (tokens < num_tokens - start)[None, :]
        channels = head * L.value_dim + value_dims[:, None]
        v = tl.load(qkv + token * L.qkv_width + L.v_start + channels + tokens[None, :] * L.qkv_width, mask, 0.0)
        if L.decays_by_channel:
            last_g = tl.load(log_decays + (chunk_head * _CHUNK + _CHUNK - 1) * L.key_block + key_dims)
            decay = 1.0  # it is in the queries and keys
        else:
            g = tl.load(log_decays + chunk_head * _CHUNK + tokens)
            last_g = tl.load(log_decays + chunk_head * _CHUNK + _CHUNK - 1)
            decay = tl.exp(g)[None, :]
        old_state = state.to(dtype)
        error = v - dot(old_state, tl.trans(k)) * decay
        y = dot(old_state, tl.trans(q)) * decay
        # Loaded no earlier than needed, so that in float32 these reuse the queries' shared memory.
        inverse = tl.load(inverses + chunk_head * _CHUNK * _CHUNK + square)
        deltas = dot(error.to(dtype), tl.trans(inverse))
        chunk_scores = tl.load(scores + chunk_head * _CHUNK * _CHUNK + square)
        y = dot(deltas.to(dtype), tl.trans(chunk_scores), y)
        if L.decays_by_channel:
            k = tl.load(end_keys + (chunk_head * _CHUNK + tokens[:, None]) * L.key_block + key_dims)
        else:
            deltas *= tl.exp(last_g - g)[None, :]
        state = dot(deltas.to(dtype), k, state * tl.exp(last_g))
        tl.store(out + token * out_width + channels + tokens[None, :] * out_width, y, mask)
    pointers, state_mask = state_pointers(states, target, head, value_dims, L)
    tl.store(pointers, state, state_mask & (target > 0))


@triton.jit(do_not_specialize=["num_prefills"])
def _finish(
    x, gates, out, pending, histories, chunks, prefills, num_prefills, norm, eps,
    GATE_STRIDE: tl.constexpr, SIGMOID_GATE: tl.constexpr, L: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Apply the gated RMSNorm to `out`, in place.

    The first programs also store each request's history and clear its pending updates, which the other kernels had to
    read until now.
    """
    index = tl.program_id(0) // L.heads
    chunk = chunks + index * _CHUNK_FIELDS
    head = tl.program_id(0) % L.heads
    first_token = tl.load(chunk).to(tl.int64)
    num_tokens = tl.load(chunk + 1)
    tokens = tl.arange(0, _CHUNK)[:, None]
    value_dims = tl.arange(0, L.value_block)[None, :]
    mask = (tokens < num_tokens) & (value_dims < L.value_dim)
    norm_weight = tl.load(norm + value_dims, value_dims < L.value_dim, 0.0).to(tl.float32)
    await_inputs(PDL)
    pointers = out + ((first_token + tokens) * L.heads + head) * L.value_dim + value_dims
    y = tl.load(pointers, mask, 0.0).to(tl.float32)
    gate_pointers = gates + (first_token + tokens) * GATE_STRIDE + head * L.value_dim + value_dims
    gate = output_gate(tl.load(gate_pointers, mask, 0.0), SIGMOID_GATE)
    inverse_rms = tl.rsqrt(tl.sum(y * y, 1) / L.value_dim + eps)[:, None]
    tl.store(pointers, y * inverse_rms * norm_weight * gate, mask)
    if index < num_prefills:
        request = prefills + index * _PREFILL_FIELDS
        request_start = tl.load(request).to(tl.int64)
        source = tl.load(request + 2)
        target = tl.load(request + 3)
        store_history(x + request_start * L.x_stride, histories, source, target, head, tl.load(request + 1), 0, L)
        tl.store(num_pending_at(pending, target, head, L), 0.0, target > 0)


def convolve_chunks(x: Tensor, conv: Tensor, cache: StateCache, batch: StateBatch, layout: StateLayout) -> Tensor:
    """Return `qkv` [tokens, queries | keys | values], with the rows of the prefills filled."""
    qkv = x.new_empty(len(x), layout.qkv_width)
    launch(_convolve, len(batch.chunks) * (2 * layout.key_heads + layout.heads))(
        x, qkv, cache.conv, batch.chunks, conv, layout, num_warps=8, **pdl(x.device)
    )
    return qkv


def scan_chunks(
    qkv: Tensor, solved: Solved, out: Tensor, cache: StateCache, batch: StateBatch, layout: StateLayout
) -> None:
    """Store the prefills' states, and their outputs before the norm."""
    rows = min(layout.value_block, 64)
    num_stages = stages(qkv.device, 2) if qkv.itemsize == 2 else 1
    launch(_scan, len(batch.prefills) * layout.heads * cdiv(layout.value_dim, rows))(
        qkv, *solved, out, cache.recurrent, cache.pending, batch.prefills, layout, rows,
        num_warps=4, num_stages=num_stages, **pdl(qkv.device),
    )  # fmt: skip


def finish_chunks(
    x: Tensor,
    gates: Tensor,
    out: Tensor,
    norm: Tensor,
    eps: float,
    cache: StateCache,
    batch: StateBatch,
    layout: StateLayout,
    sigmoid_gate: bool,
) -> None:
    """Normalise and gate the prefills' rows of `out`, with SiLU unless `sigmoid_gate`. Store their histories."""
    launch(_finish, len(batch.chunks) * layout.heads)(
        x, gates, out, cache.pending, cache.conv, batch.chunks, batch.prefills, len(batch.prefills), norm, eps,
        gates.stride(0), sigmoid_gate, layout, num_warps=16, **pdl(x.device),
    )  # fmt: skip
