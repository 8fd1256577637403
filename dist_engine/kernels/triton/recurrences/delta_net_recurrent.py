"""The gated delta net token by token, so that a token has the same bits in a prefill, a decode and a verification."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import VERIFICATION_FIELDS, StateBatch, StateCache
from dist_engine.kernels.triton.launch import await_inputs, pdl
from dist_engine.kernels.triton.recurrences.states import (
    EPS,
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

_FIELDS = tl.constexpr(len(VERIFICATION_FIELDS))


@triton.jit
def _convolve(x, filters, history, token, DIM: tl.constexpr, BLOCK: tl.constexpr, L: tl.constexpr):
    """Return one head's convolution at one token, after SiLU."""
    channels = tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(tl.constexpr(L.taps)):
        earlier = token + (tap + 1 - L.taps)
        is_in_x = earlier >= 0
        inputs = tl.where(is_in_x, x + earlier.to(tl.int64) * L.x_stride, history + (token + tap) * L.history_width)
        w = tl.load(filters + channels * L.taps + tap, channels < DIM, 0.0)
        acc += tl.load(inputs + channels, channels < DIM, 0.0).to(tl.float32) * w.to(tl.float32)
    return silu(acc)


@triton.jit
def _recur(
    x, ba, out, states, pending, histories, requests, conv, a_logs, dt_biases, norm, eps,
    L: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one request."""
    request = requests + tl.program_id(0) // L.heads * _FIELDS
    head = tl.program_id(0) % L.heads
    first_token = tl.load(request).to(tl.int64)
    num_tokens = tl.load(request + 1)
    source = tl.load(request + 2)
    target = tl.load(request + 3)
    await_inputs(PDL)
    if num_tokens == 0:  # a graph's padding
        return
    value_dims = tl.arange(0, L.value_block)
    key_dims = tl.arange(0, L.key_block)
    state, num_pending = load_state(states, pending, source, head, value_dims, L)
    tl.debug_barrier()  # the updates that were just read can be replaced next
    # Tokens that could be taken back leave their updates pending, behind the earlier ones if there is room.
    leaves_pending = num_tokens <= 1 + L.max_drafts
    writes_old_state = (source != target) | (num_pending + num_tokens > L.max_pending)
    pointers, mask = state_pointers(states, target, head, value_dims, L)
    tl.store(pointers, state, mask & leaves_pending & writes_old_state & (target > 0))
    num_pending = tl.where(writes_old_state, 0, num_pending)

    q_start = query_start(head, L)
    history = history_at(histories, source, head, L)
    k_start = L.k_start + q_start
    v_start = L.v_start + head * L.value_dim
    x += first_token * L.x_stride
    norm_weight = tl.load(norm + value_dims, value_dims < L.value_dim, 0.0)
    a_log = tl.load(a_logs + head)
    dt_bias = tl.load(dt_biases + head)
    for index in range(num_tokens):
        token = tl.cast(index, tl.int64)
        q = _convolve(x + q_start, conv + q_start * L.taps, history, token, L.key_dim, L.key_block, L)
        k = _convolve(x + k_start, conv + k_start * L.taps, history + L.key_dim, token, L.key_dim, L.key_block, L)
        v = _convolve(
            x + v_start, conv + v_start * L.taps, history + 2 * L.key_dim, token, L.value_dim, L.value_block, L
        )
        gates = x + token * L.x_stride + L.qkv_width
        gate = tl.load(gates + head * L.value_dim + value_dims, value_dims < L.value_dim, 0.0).to(tl.float32)
        token_ba = ba + (first_token + token) * L.ba_stride
        beta = tl.sigmoid(tl.load(token_ba + head).to(tl.float32))
        decay = tl.exp(log_decay(tl.load(token_ba + L.heads + head), a_log, dt_bias))
        q *= tl.rsqrt((tl.sum(q * q) + EPS) * L.key_dim)
        k *= tl.rsqrt(tl.sum(k * k) + EPS)
        state *= decay
        delta = (v - tl.sum(state * k[None, :], 1)) * beta
        state += delta[:, None] * k[None, :]
        y = tl.sum(state * q[None, :], 1)
        y *= tl.rsqrt(tl.sum(y * y) / L.value_dim + eps) * norm_weight * silu(gate)
        tl.store(out + ((first_token + token) * L.heads + head) * L.value_dim + value_dims, y, value_dims < L.value_dim)
        if leaves_pending & (target > 0):
            update = updates_at(pending, target, head, L) + (num_pending + token) * L.update_width
            tl.store(update + key_dims, k, key_dims < L.key_dim)
            tl.store(update + L.key_dim + value_dims, delta, value_dims < L.value_dim)
            tl.store(update + L.key_dim + L.value_dim, decay)
    tl.store(pointers, state, mask & ~leaves_pending & (target > 0))
    store_history(x, histories, source, target, head, num_tokens, L.max_drafts, L)
    counter = num_pending_at(pending, target, head, L)
    tl.store(counter, tl.where(leaves_pending, num_pending + num_tokens, 0).to(tl.float32), target > 0)


def recurrent_delta_net(
    x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch
) -> Tensor:
    layout = layout_of(x, ba, weights, cache)
    out = x.new_empty(len(x), layout.heads * layout.value_dim)
    # With no fused multiply-adds, an update that `load_state` applies later rounds as it did when it was made.
    launch(_recur, len(batch.verifications) * layout.heads)(
        x, ba, out, cache.recurrent, cache.pending, cache.conv, batch.verifications, weights.conv, weights.a_log,
        weights.dt_bias, weights.norm, weights.eps, layout, num_warps=8, enable_fp_fusion=False, **pdl(x.device),
    )  # fmt: skip
    return out
