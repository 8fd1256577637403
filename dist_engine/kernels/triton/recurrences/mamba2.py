"""Mamba-2. Decodes and verifications go token by token, and prefills chunk by chunk on the tensor cores.

`kernels/mamba2.py` has the equations. `L` is a `StateLayout`, whose `ba_stride` is that of `dt`.
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.mamba2 import Mamba2Weights
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import CHUNK, CHUNK_FIELDS, PREFILL_FIELDS, StateBatch, StateCache
from dist_engine.kernels.triton.recurrences.states import (
    convolve,
    dot,
    history_at,
    layout_of,
    load_state,
    log_decay,
    num_pending_at,
    query_start,
    silu,
    state_pointers,
    store_history,
    updates_at,
)

_CHUNK = tl.constexpr(CHUNK)
_CHUNK_FIELDS = tl.constexpr(len(CHUNK_FIELDS))
_PREFILL_FIELDS = tl.constexpr(len(PREFILL_FIELDS))


@triton.jit
def _time_step(dt, dt_bias):
    """Return softplus(dt + dt_bias)."""
    return -log_decay(dt, tl.zeros_like(dt_bias), dt_bias)


@triton.jit
def _recur(
    x, dt, out, states, pending, histories, requests, conv, conv_bias, a_logs, dt_biases, skips,
    FIELDS: tl.constexpr, VERIFIES: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one decode or verification, and logs its tokens' updates as pending."""
    request = requests + tl.program_id(0) // L.heads * FIELDS
    head = tl.program_id(0) % L.heads
    first_token = tl.load(request).to(tl.int64)
    source = tl.load(request + FIELDS - 2)
    target = tl.load(request + FIELDS - 1)
    num_tokens = tl.full([], 1, tl.int32)
    if VERIFIES:
        num_tokens = tl.load(request + 1)
    if num_tokens == 0:  # a graph's padding
        return
    value_dims = tl.arange(0, L.value_block)
    key_dims = tl.arange(0, L.key_block)
    is_value = value_dims < L.value_dim
    is_key = key_dims < L.key_dim
    state, num_pending = load_state(states, pending, source, head, value_dims, L)
    tl.debug_barrier()  # the updates that were just read can be replaced next
    writes_old_state = (source != target) | (num_pending + num_tokens > L.max_pending)
    pointers, mask = state_pointers(states, target, head, value_dims, L)
    tl.store(pointers, state, mask & writes_old_state & (target > 0))
    num_pending = tl.where(writes_old_state, 0, num_pending)

    q_start = query_start(head, L)
    v_start = L.v_start + head * L.value_dim
    history = history_at(histories, source, head, L)
    x += first_token * L.x_stride
    rate = tl.exp(tl.load(a_logs + head))
    dt_bias = tl.load(dt_biases + head)
    skip = tl.load(skips + head)
    for index in range(num_tokens):
        token = tl.cast(index, tl.int64)
        q = convolve(x, conv, conv_bias, q_start, history, True, token, key_dims, is_key, L)
        k = convolve(x, conv, conv_bias, L.k_start + q_start, history + L.key_dim, True, token, key_dims, is_key, L)
        v = convolve(x, conv, conv_bias, v_start, history + 2 * L.key_dim, True, token, value_dims, is_value, L)
        gate = tl.load(x + token * L.x_stride + L.qkv_width + head * L.value_dim + value_dims, is_value, 0.0)
        step = _time_step(tl.load(dt + (first_token + token) * L.ba_stride + head), dt_bias)
        decay = tl.exp(-rate * step)
        delta = step * v
        state = state * decay + delta[:, None] * k[None, :]
        y = (tl.sum(state * q[None, :], 1) + skip * v) * silu(gate.to(tl.float32))
        tl.store(out + ((first_token + token) * L.heads + head) * L.value_dim + value_dims, y, is_value)
        if target > 0:
            update = updates_at(pending, target, head, L) + (num_pending + token) * L.update_width
            tl.store(update + key_dims, k, is_key)
            tl.store(update + L.key_dim + value_dims, delta, is_value)
            tl.store(update + L.key_dim + L.value_dim, decay)
    store_history(x, histories, source, target, head, num_tokens, L.max_drafts * VERIFIES, L)
    tl.store(num_pending_at(pending, target, head, L), (num_pending + num_tokens).to(tl.float32), target > 0)


@triton.jit
def _convolve_chunk(
    x, convolved, conv, conv_bias, start, history, has_history, num_tokens,
    DIM: tl.constexpr, BLOCK: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    tokens = tl.arange(0, _CHUNK)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    mask = (tokens < num_tokens) & (channels < DIM)
    values = convolve(x, conv, conv_bias, start, history, has_history, tokens, channels, mask, L)
    tl.store(convolved + tokens * L.qkv_width + start + channels, values, mask)


@triton.jit
def _convolve_chunks(x, convolved, histories, chunks, conv, conv_bias, L: tl.constexpr):
    """The grid is [chunks, heads]. A group's first head also convolves its B and C."""
    chunk = chunks + tl.program_id(0) * _CHUNK_FIELDS
    head = tl.program_id(1)
    first_token = tl.load(chunk).to(tl.int64)
    num_tokens = tl.load(chunk + 1)
    source = tl.load(chunk + 2)
    x += first_token * L.x_stride
    convolved += first_token * L.qkv_width
    is_first = source >= 0
    history = history_at(histories, tl.maximum(source, 0), head, L)
    v_start = L.v_start + head * L.value_dim
    v_history = history + 2 * L.key_dim
    _convolve_chunk(
        x, convolved, conv, conv_bias, v_start, v_history, is_first, num_tokens, L.value_dim, L.value_block, L
    )
    if (head == 0) | ((head + L.offset) % L.group == 0):
        for part in tl.static_range(2):  # C and then B
            start = part * L.k_start + query_start(head, L)
            old = history + part * L.key_dim
            _convolve_chunk(x, convolved, conv, conv_bias, start, old, is_first, num_tokens, L.key_dim, L.key_block, L)


@triton.jit
def _scan_chunks(
    x, dt, convolved, out, states, pending, histories, prefills, a_logs, dt_biases, skips, L: tl.constexpr
):
    """The grid is [prefills, heads]. Within a chunk the scan is masked attention, and the state joins the chunks."""
    request = prefills + tl.program_id(0) * _PREFILL_FIELDS
    head = tl.program_id(1)
    first_token = tl.load(request).to(tl.int64)
    num_tokens = tl.load(request + 1)
    source = tl.load(request + 2)
    target = tl.load(request + 3)
    rows = tl.arange(0, _CHUNK)
    value_dims = tl.arange(0, L.value_block)
    key_dims = tl.arange(0, L.key_block)
    q_columns = (query_start(head, L) + key_dims)[None, :]
    v_columns = (head * L.value_dim + value_dims)[None, :]
    is_causal = rows[:, None] >= rows[None, :]
    rate = tl.exp(tl.load(a_logs + head))
    dt_bias = tl.load(dt_biases + head)
    skip = tl.load(skips + head)
    state, _ = load_state(states, pending, source, head, value_dims, L)
    for start in range(0, num_tokens, _CHUNK):
        tokens = first_token + start + rows
        is_token = start + rows < num_tokens
        key_mask = is_token[:, None] & (key_dims < L.key_dim)[None, :]
        value_mask = is_token[:, None] & (value_dims < L.value_dim)[None, :]
        inputs = convolved + tokens[:, None] * L.qkv_width
        q = tl.load(inputs + q_columns, key_mask, 0.0)
        k = tl.load(inputs + L.k_start + q_columns, key_mask, 0.0)
        v = tl.load(inputs + L.v_start + v_columns, value_mask, 0.0)
        gate = tl.load(x + tokens[:, None] * L.x_stride + L.qkv_width + v_columns, value_mask, 0.0)
        steps = tl.where(is_token, _time_step(tl.load(dt + tokens * L.ba_stride + head, is_token, 0.0), dt_bias), 0.0)

        log_decays = tl.cumsum(-rate * steps, 0)  # since the chunk's start
        between = tl.exp(tl.where(is_causal, log_decays[:, None] - log_decays[None, :], -float("inf")))
        scores = dot(q, tl.trans(k)) * between * steps[None, :]
        y = dot(q, tl.trans(state.to(q.dtype))) * tl.exp(log_decays)[:, None]
        y = dot(scores.to(v.dtype), v, y) + skip * v.to(tl.float32)
        tl.store(out + tokens[:, None] * (L.heads * L.value_dim) + v_columns, y * silu(gate.to(tl.float32)), value_mask)

        whole = tl.sum(tl.where(rows == _CHUNK - 1, log_decays, 0.0))
        deltas = v.to(tl.float32) * (steps * tl.exp(whole - log_decays))[:, None]
        state = dot(tl.trans(deltas.to(k.dtype)), k, state * tl.exp(whole))
    tl.debug_barrier()  # the source can be the target
    pointers, mask = state_pointers(states, target, head, value_dims, L)
    tl.store(pointers, state, mask & (target > 0))
    tl.store(num_pending_at(pending, target, head, L), 0.0, target > 0)
    store_history(x + first_token * L.x_stride, histories, source, target, head, num_tokens, 0, L)


def scan(x: Tensor, dt: Tensor, weights: Mamba2Weights, cache: StateCache, batch: StateBatch) -> Tensor:
    layout = layout_of(x, dt, weights, cache)
    out = x.new_empty(len(x), layout.heads * layout.value_dim)
    entries = (cache.recurrent, cache.pending, cache.conv)
    filters = (weights.conv, weights.conv_bias)
    per_head = (weights.a_log, weights.dt_bias, weights.skip)
    for requests, verifies in ((batch.decodes, 0), (batch.verifications, 1)):
        if len(requests):
            launch(_recur, len(requests) * layout.heads)(
                x, dt, out, *entries, requests, *filters, *per_head, requests.shape[1], verifies, layout
            )
    if len(batch.chunks):
        convolved = x.new_empty(len(x), layout.qkv_width)
        launch(_convolve_chunks, len(batch.chunks), layout.heads)(
            x, convolved, cache.conv, batch.chunks, *filters, layout, num_warps=8
        )
        launch(_scan_chunks, len(batch.prefills), layout.heads)(
            x, dt, convolved, out, *entries, batch.prefills, *per_head, layout, num_stages=1 if x.itemsize > 2 else 2
        )
    return out
