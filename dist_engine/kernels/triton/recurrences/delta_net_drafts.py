"""The gated delta net over a token and its drafts, with one state for each request.

The tokens' updates are left pending, and never written into the state, so a rejection only lowers their count.
All the tokens meet the state in two small GEMMs, as in a chunk of a prefill. What they add to one another then
follows from their own keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import L2_EPS, OFFSET_UNIT, DeltaNetWeights, LayerStates, StateBatch, StateCache
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, multiprocessors, next_power_of_2, pdl
from dist_engine.kernels.triton.recurrences.delta_net_common import (
    DeltaNetLayout,
    count_at,
    dot,
    history_at,
    keep_history,
    load_state,
    log_decay,
    prefetch_entry,
    silu,
    state_places,
    updates_at,
)

_L2_EPS = tl.constexpr(L2_EPS)
_OFFSET_BITS = tl.constexpr(8 * OFFSET_UNIT)
# So many programs share a multiprocessor, with these warps and registers, so that one computes while another loads.
_RESIDENT, _WARPS, _REGISTERS = 2, 8, 128


@triton.jit
def _convolve(x, filters, history, count, DIM: tl.constexpr, BLOCK: tl.constexpr, T: tl.constexpr, S: tl.constexpr):
    """Without a branch, so that all the loads are in flight together."""
    rows, columns = tl.arange(0, T)[:, None], tl.arange(0, BLOCK)[None, :]
    total, inside = tl.zeros([T, BLOCK], tl.float32), (rows < count) & (columns < DIM)
    for tap in tl.static_range(tl.constexpr(S.taps)):
        token = rows + (tap + 1 - S.taps)
        inputs = tl.load(x + token * S.row + columns, inside & (token >= 0), 0.0)
        if tap < S.taps - 1:
            inputs += tl.load(history + (rows + tap) * S.history_row + columns, inside & (token < 0), 0.0)
        total += inputs.to(tl.float32) * tl.load(filters + columns * S.taps + tap, columns < DIM, 0.0).to(tl.float32)
    return silu(total)


@triton.jit
def _recur(state, q, k, v, beta, g, T: tl.constexpr, S: tl.constexpr):
    """The outputs and the changes of the values, each [value dim, tokens]. `g` is the cumulative log-decay."""
    q, k = tl.trans(q.to(state.dtype)), tl.trans(k.to(state.dtype))
    rows, columns = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :]
    decay = tl.exp(tl.minimum(g[None, :] - g[:, None], 0.0))
    overlaps, scores = dot(tl.trans(k), k) * decay * beta[None, :], dot(tl.trans(k), q) * decay
    changes = (tl.trans(v) - dot(state, k) * tl.exp(g)[None, :]) * beta[None, :]
    y = dot(state, q) * tl.exp(g)[None, :]
    # Selecting, where a product with zero would let a draft that is not finite spoil the tokens before it.
    for token in tl.static_range(tl.constexpr(1 + S.drafts)):
        change = tl.sum(tl.where(columns == token, changes, 0.0), 1)[:, None]
        changes -= tl.where(columns > token, change * tl.sum(tl.where(rows == token, overlaps, 0.0), 0)[None, :], 0.0)
        y += tl.where(columns >= token, change * tl.sum(tl.where(rows == token, scores, 0.0), 0)[None, :], 0.0)
    return y, changes


@triton.jit
def _verify(
    x, ba, out, states, pending, histories, requests, num_requests, conv, a_log, dt_bias, norm, eps,
    S: tl.constexpr, T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Programs loop over the requests' heads, since a graph has rows for far more requests than it is given."""
    jobs, values, keys = tl.load(num_requests) * S.heads, tl.arange(0, S.value_block), tl.arange(0, S.key_block)
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), num_stages=1, disable_licm=True):
        request, head, index = requests + job // S.heads * 4, job % S.heads, tl.arange(0, T)
        first, count = tl.load(request).to(tl.int64), tl.load(request + 1)
        source, target, real = tl.load(request + 2), tl.load(request + 3), index < count
        # No other kernel of this step touches the target, so it is even written before this step's input exists.
        state, earlier = load_state(states, pending, source, head, values, S)
        writes = (source != target) | (earlier + count > S.updates)
        places, inside = state_places(states, target, head, values, S)
        tl.store(places, state, inside & writes & (target > 0))
        state, earlier = state.to(x.dtype.element_ty), tl.where(writes, 0, earlier)
        later = job + tl.num_programs(0)
        if PDL and later < jobs:
            entry = tl.load(requests + later // S.heads * 4 + 2)
            prefetch_entry(states, pending, histories, entry, later % S.heads, S.updates, S)
        q_at, history = (head + S.offset) // S.group * S.key_dim, history_at(histories, source, head, S)
        k_at, v_at, own = S.k_start + q_at, S.v_start + head * S.value_dim, x + first * S.row
        rates = tl.load(a_log + head), tl.load(dt_bias + head)
        factors = tl.load(norm + values, values < S.value_dim, 0.0)[None, :]
        await_inputs(PDL)
        present = real[:, None] & (values < S.value_dim)[None, :]
        gate = tl.load(own + index[:, None] * S.row + S.gates + head * S.value_dim + values[None, :], present, 0.0)
        b = tl.load(ba + (first + index) * S.ba_row + head, real, 0.0)
        a = tl.load(ba + (first + index) * S.ba_row + S.heads + head, real, 0.0)
        q = _convolve(own + q_at, conv + q_at * S.taps, history, count, S.key_dim, S.key_block, T, S)
        k = _convolve(own + k_at, conv + k_at * S.taps, history + S.key_dim, count, S.key_dim, S.key_block, T, S)
        v = _convolve(
            own + v_at, conv + v_at * S.taps, history + 2 * S.key_dim, count, S.value_dim, S.value_block, T, S
        )
        q *= tl.rsqrt((tl.sum(q * q, 1) + _L2_EPS) * S.key_dim)[:, None]
        k *= tl.rsqrt(tl.sum(k * k, 1) + _L2_EPS)[:, None]
        g = log_decay(a, rates)
        y, changes = _recur(state, q, k, v, tl.sigmoid(b.to(tl.float32)), tl.cumsum(g, 0), T, S)
        y = tl.trans(y)
        y *= tl.rsqrt(tl.sum(y * y, 1) / S.value_dim + eps)[:, None] * factors * silu(gate.to(tl.float32))
        tl.store(out + ((first + index[:, None]) * S.heads + head) * S.value_dim + values[None, :], y, present)
        # Its barrier also ends every thread's reading of the updates that are replaced next.
        keep_history(own, histories, source, target, head, count, S.drafts, S)
        updates, kept = updates_at(pending, target, head, S) + (earlier + index) * S.update_row, real & (target > 0)
        tl.store(updates[:, None] + keys[None, :], k, kept[:, None] & (keys < S.key_dim)[None, :])
        tl.store(updates[:, None] + S.key_dim + values[None, :], tl.trans(changes), present & (target > 0))
        tl.store(updates + S.key_dim + S.value_dim, tl.exp(g), kept)
        tl.store(count_at(pending, target, head, S), (earlier + count).to(tl.float32), target > 0)


def verify(
    x: Tensor,
    ba: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    batch: StateBatch,
    shape: DeltaNetLayout,
) -> None:
    """Fills the rows of `out` that belong to the batch's verifications."""
    launch(_verify, min(len(batch.verifications) * shape.heads, _RESIDENT * multiprocessors(x.device)))(
        x, ba, out, cache.recurrent, cache.pending, cache.conv, batch.verifications, batch.num_verifications,
        weights.conv, weights.a_log, weights.dt_bias, weights.norm, weights.eps,
        shape, max(next_power_of_2(1 + shape.drafts), 8), num_warps=_WARPS, maxnreg=_REGISTERS, **pdl(x.device),
    )  # fmt: skip


@triton.jit
def _reject(
    rejections, offsets, pending, histories,
    HEADS: tl.constexpr, UPDATE_STRIDE: tl.constexpr, UPDATES_SIZE: tl.constexpr, COUNT_AT: tl.constexpr,
    HISTORY_STRIDE: tl.constexpr, ROWS: tl.constexpr, ROW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Without PDL, since the other kernels read what it writes before they wait."""
    rejection, head = rejections + tl.program_id(0) // HEADS * 2, tl.program_id(0) % HEADS
    entry, count, offset = tl.load(rejection).to(tl.int64), tl.load(rejection + 1), offsets + 2 * tl.program_id(1)
    counter = pending + tl.load(offset) * (_OFFSET_BITS // 32) + entry * UPDATE_STRIDE + head * UPDATES_SIZE + COUNT_AT
    history = histories + tl.load(offset + 1) * (_OFFSET_BITS // histories.dtype.element_ty.primitive_bitwidth)
    history += entry * HISTORY_STRIDE + head * (ROWS * ROW)
    index = tl.arange(0, BLOCK)
    moved = (index < (ROWS - count) * ROW) & (entry > 0)
    inputs, updates = tl.load(history + index, moved), tl.load(counter)
    tl.debug_barrier()  # it shifts in place
    tl.store(history + count * ROW + index, inputs, moved)
    tl.store(counter, updates - count, entry > 0)


def reject_drafts(rejections: Tensor, layers: LayerStates) -> None:
    pending, conv = layers.caches[0].pending, layers.caches[0].conv
    _, heads, rows, row = conv.shape
    launch(_reject, len(rejections) * heads, len(layers.caches))(
        rejections, layers.offsets, pending, conv, heads, pending.stride(0), pending.stride(1), pending.shape[3] - 1,
        conv.stride(0), rows, row, next_power_of_2(rows * row), num_warps=2,
    )  # fmt: skip
