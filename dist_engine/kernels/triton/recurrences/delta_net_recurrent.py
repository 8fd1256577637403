"""The gated delta net token by token, so that a token has the same bits in a prefill, a decode and a verification."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import L2_EPS, DeltaNetWeights, StateBatch, StateCache
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, pdl
from dist_engine.kernels.triton.recurrences.delta_net_common import (
    count_at,
    history_at,
    keep_history,
    load_state,
    log_decay,
    shape_of,
    silu,
    state_places,
    updates_at,
)

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _convolve(x, filters, history, token, DIM: tl.constexpr, BLOCK: tl.constexpr, S: tl.constexpr):
    columns, total = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(tl.constexpr(S.taps)):
        earlier = token + (tap + 1 - S.taps)
        row = tl.where(earlier >= 0, x + earlier.to(tl.int64) * S.row, history + (token + tap) * S.history_row)
        factors = tl.load(filters + columns * S.taps + tap, columns < DIM, 0.0)
        total += tl.load(row + columns, columns < DIM, 0.0).to(tl.float32) * factors.to(tl.float32)
    return silu(total)


@triton.jit
def _recur(
    x, ba, out, states, pending, histories, requests, conv, a_log, dt_bias, norm, eps,
    S: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    request, head = requests + tl.program_id(0) // S.heads * 4, tl.program_id(0) % S.heads
    first, count = tl.load(request).to(tl.int64), tl.load(request + 1)
    source, target = tl.load(request + 2), tl.load(request + 3)
    await_inputs(PDL)
    if count == 0:  # a graph's padding
        return
    values, keys = tl.arange(0, S.value_block), tl.arange(0, S.key_block)
    state, earlier = load_state(states, pending, source, head, values, S)
    tl.debug_barrier()  # the updates that it read can be replaced next
    # Tokens that could be taken back leave their updates pending, behind the earlier ones if there is room.
    defers, writes = count <= 1 + S.drafts, (source != target) | (earlier + count > S.updates)
    places, inside = state_places(states, target, head, values, S)
    tl.store(places, state, inside & defers & writes & (target > 0))
    earlier = tl.where(writes, 0, earlier)

    q_at, history = (head + S.offset) // S.group * S.key_dim, history_at(histories, source, head, S)
    k_at, v_at, x = S.k_start + q_at, S.v_start + head * S.value_dim, x + first * S.row
    factors, rates = tl.load(norm + values, values < S.value_dim, 0.0), (tl.load(a_log + head), tl.load(dt_bias + head))
    for nth in range(count):
        token = tl.cast(nth, tl.int64)
        q = _convolve(x + q_at, conv + q_at * S.taps, history, token, S.key_dim, S.key_block, S)
        k = _convolve(x + k_at, conv + k_at * S.taps, history + S.key_dim, token, S.key_dim, S.key_block, S)
        v = _convolve(x + v_at, conv + v_at * S.taps, history + 2 * S.key_dim, token, S.value_dim, S.value_block, S)
        row = x + token * S.row
        gate = tl.load(row + S.gates + head * S.value_dim + values, values < S.value_dim, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(ba + (first + token) * S.ba_row + head).to(tl.float32))
        decay = tl.exp(log_decay(tl.load(ba + (first + token) * S.ba_row + S.heads + head), rates))
        q *= tl.rsqrt((tl.sum(q * q) + _L2_EPS) * S.key_dim)
        k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)
        state *= decay
        change = (v - tl.sum(state * k[None, :], 1)) * beta
        state += change[:, None] * k[None, :]
        y = tl.sum(state * q[None, :], 1)
        y *= tl.rsqrt(tl.sum(y * y) / S.value_dim + eps) * factors * silu(gate)
        tl.store(out + ((first + token) * S.heads + head) * S.value_dim + values, y, values < S.value_dim)
        if defers & (target > 0):
            update = updates_at(pending, target, head, S) + (earlier + token) * S.update_row
            tl.store(update + keys, k, keys < S.key_dim)
            tl.store(update + S.key_dim + values, change, values < S.value_dim)
            tl.store(update + S.key_dim + S.value_dim, decay)
    tl.store(places, state, inside & ~defers & (target > 0))
    keep_history(x, histories, source, target, head, count, S.drafts, S)
    tl.store(count_at(pending, target, head, S), tl.where(defers, earlier + count, 0).to(tl.float32), target > 0)


def recurrent_delta_net(
    x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch
) -> Tensor:
    shape = shape_of(x, ba, weights, cache)
    out = x.new_empty(len(x), shape.heads * shape.value_dim)
    # With no fused multiply-adds, an update that `load_state` applies later rounds as it did when it was made.
    launch(_recur, len(batch.verifications) * shape.heads)(
        x, ba, out, cache.recurrent, cache.pending, cache.conv, batch.verifications, weights.conv, weights.a_log,
        weights.dt_bias, weights.norm, weights.eps, shape, num_warps=8, enable_fp_fusion=False, **pdl(x.device),
    )  # fmt: skip
    return out
