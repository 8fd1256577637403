"""The gated delta net over a token and its drafts, with one state for each request.

The tokens' updates are left pending, and never written into the state, so a rejection only lowers their count.
All the tokens meet the state in two small GEMMs, as in a chunk of a prefill. What they add to one another then
follows from their own keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import OFFSET_UNIT, VERIFICATION_FIELDS, LayerStates, StateBatch, StateCache
from dist_engine.kernels.triton.launch import await_inputs, multiprocessors, next_power_of_2, pdl
from dist_engine.kernels.triton.recurrences.states import (
    EPS,
    StateLayout,
    dot,
    history_at,
    load_state,
    log_decay,
    num_pending_at,
    output_gate,
    prefetch_entry,
    query_start,
    silu,
    state_pointers,
    store_history,
    updates_at,
)

_FIELDS = tl.constexpr(len(VERIFICATION_FIELDS))
_OFFSET_BITS = tl.constexpr(8 * OFFSET_UNIT)
# With these warps and registers two programs share a multiprocessor, so that one computes while the other loads.
_RESIDENT_PROGRAMS = 2
_WARPS = 8
_REGISTERS = 128


@triton.jit
def _convolve(
    x, filters, history, num_tokens, DIM: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr, L: tl.constexpr
):
    """Return one head's convolution after SiLU, [TOKENS, BLOCK]. With no branch, all loads are in flight together."""
    tokens = tl.arange(0, TOKENS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros([TOKENS, BLOCK], tl.float32)
    mask = (tokens < num_tokens) & (channels < DIM)
    for tap in tl.static_range(tl.constexpr(L.taps)):
        earlier = tokens + (tap + 1 - L.taps)
        inputs = tl.load(x + earlier * L.x_stride + channels, mask & (earlier >= 0), 0.0)
        if tap < L.taps - 1:
            inputs += tl.load(history + (tokens + tap) * L.history_width + channels, mask & (earlier < 0), 0.0)
        acc += inputs.to(tl.float32) * tl.load(filters + channels * L.taps + tap, channels < DIM, 0.0).to(tl.float32)
    return silu(acc)


@triton.jit
def _delta_rule(state, q, k, v, beta, g, TOKENS: tl.constexpr, L: tl.constexpr):
    """Return the outputs and the deltas, each [value dim, tokens]. `g` is the cumulative log-decay."""
    q = tl.trans(q.to(state.dtype))
    k = tl.trans(k.to(state.dtype))
    rows = tl.arange(0, TOKENS)[:, None]
    columns = tl.arange(0, TOKENS)[None, :]
    # These three are [earlier token, later token].
    decay = tl.exp(tl.minimum(g[None, :] - g[:, None], 0.0))
    key_overlaps = dot(tl.trans(k), k) * decay * beta[None, :]
    scores = dot(tl.trans(k), q) * decay
    # First as if each token came right after the state.
    deltas = (tl.trans(v) - dot(state, k) * tl.exp(g)[None, :]) * beta[None, :]
    y = dot(state, q) * tl.exp(g)[None, :]
    # Then each token's delta reaches the later ones. A product with zero in place of `where` would let a draft that is
    # not finite spoil the tokens before it.
    for token in tl.static_range(tl.constexpr(1 + L.max_drafts)):
        delta = tl.sum(tl.where(columns == token, deltas, 0.0), 1)[:, None]
        is_later = columns > token
        token_overlaps = tl.sum(tl.where(rows == token, key_overlaps, 0.0), 0)[None, :]
        deltas -= tl.where(is_later, delta * token_overlaps, 0.0)
        sees_token = columns >= token
        token_scores = tl.sum(tl.where(rows == token, scores, 0.0), 0)[None, :]
        y += tl.where(sees_token, delta * token_scores, 0.0)
    return y, deltas


@triton.jit
def _verify(
    x, ba, out, states, pending, histories, requests, num_requests, conv, a_logs, dt_biases, norm, eps,
    L: tl.constexpr, TOKENS: tl.constexpr, SIGMOID_GATE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A job is one head of one request. Programs loop over them, since a graph has room for far more than it gets."""
    num_jobs = tl.load(num_requests) * L.heads
    value_dims = tl.arange(0, L.value_block)
    key_dims = tl.arange(0, L.key_block)
    for job in tl.range(tl.program_id(0), num_jobs, tl.num_programs(0), num_stages=1, disable_licm=True):
        request = requests + job // L.heads * _FIELDS
        head = job % L.heads
        tokens = tl.arange(0, TOKENS)
        first_token = tl.load(request).to(tl.int64)
        num_tokens = tl.load(request + 1)
        source = tl.load(request + 2)
        target = tl.load(request + 3)
        is_token = tokens < num_tokens

        # No other kernel of this step touches the target, so it is even written before this step's input exists.
        state, num_pending = load_state(states, pending, source, head, value_dims, L)
        writes_old_state = (source != target) | (num_pending + num_tokens > L.max_pending)
        pointers, state_mask = state_pointers(states, target, head, value_dims, L)
        tl.store(pointers, state, state_mask & writes_old_state & (target > 0))
        state = state.to(x.dtype.element_ty)
        num_pending = tl.where(writes_old_state, 0, num_pending)
        next_job = job + tl.num_programs(0)
        if PDL and next_job < num_jobs:
            next_source = tl.load(requests + next_job // L.heads * _FIELDS + 2)
            prefetch_entry(states, pending, histories, next_source, next_job % L.heads, L.max_pending, L)
        q_start = query_start(head, L)
        history = history_at(histories, source, head, L)
        k_start = L.k_start + q_start
        v_start = L.v_start + head * L.value_dim
        inputs = x + first_token * L.x_stride
        a_log = tl.load(a_logs + head)
        dt_bias = tl.load(dt_biases + head)
        norm_weight = tl.load(norm + value_dims, value_dims < L.value_dim, 0.0)[None, :]
        await_inputs(PDL)

        mask = is_token[:, None] & (value_dims < L.value_dim)[None, :]
        gates = inputs + tokens[:, None] * L.x_stride + L.qkv_width
        gate = tl.load(gates + head * L.value_dim + value_dims[None, :], mask, 0.0)
        token_ba = ba + (first_token + tokens) * L.ba_stride
        b = tl.load(token_ba + head, is_token, 0.0)
        a = tl.load(token_ba + L.heads + head, is_token, 0.0)
        q = _convolve(inputs + q_start, conv + q_start * L.taps, history, num_tokens, L.key_dim, L.key_block, TOKENS, L)
        k = _convolve(
            inputs + k_start, conv + k_start * L.taps, history + L.key_dim, num_tokens,
            L.key_dim, L.key_block, TOKENS, L,
        )  # fmt: skip
        v = _convolve(
            inputs + v_start, conv + v_start * L.taps, history + 2 * L.key_dim, num_tokens,
            L.value_dim, L.value_block, TOKENS, L,
        )  # fmt: skip
        q *= tl.rsqrt((tl.sum(q * q, 1) + EPS) * L.key_dim)[:, None]
        k *= tl.rsqrt(tl.sum(k * k, 1) + EPS)[:, None]
        g = log_decay(a, a_log, dt_bias)
        beta = tl.sigmoid(b.to(tl.float32))
        y, deltas = _delta_rule(state, q, k, v, beta, tl.cumsum(g, 0), TOKENS, L)
        y = tl.trans(y)
        y *= tl.rsqrt(tl.sum(y * y, 1) / L.value_dim + eps)[:, None] * norm_weight * output_gate(gate, SIGMOID_GATE)
        tl.store(out + ((first_token + tokens[:, None]) * L.heads + head) * L.value_dim + value_dims[None, :], y, mask)

        # The barrier in this call also ends every thread's reading of the updates that are replaced next.
        store_history(inputs, histories, source, target, head, num_tokens, L.max_drafts, L)
        updates = updates_at(pending, target, head, L) + (num_pending + tokens) * L.update_width
        is_stored = is_token & (target > 0)
        tl.store(updates[:, None] + key_dims[None, :], k, is_stored[:, None] & (key_dims < L.key_dim)[None, :])
        tl.store(updates[:, None] + L.key_dim + value_dims[None, :], tl.trans(deltas), mask & (target > 0))
        tl.store(updates + L.key_dim + L.value_dim, tl.exp(g), is_stored)
        tl.store(num_pending_at(pending, target, head, L), (num_pending + num_tokens).to(tl.float32), target > 0)


def verify(
    x: Tensor,
    ba: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    batch: StateBatch,
    layout: StateLayout,
) -> None:
    """Fill the rows of `out` that belong to the batch's verifications."""
    programs = min(len(batch.verifications) * layout.heads, _RESIDENT_PROGRAMS * multiprocessors(x.device))
    tile_tokens = max(next_power_of_2(1 + layout.max_drafts), 8)
    launch(_verify, programs)(
        x, ba, out, cache.recurrent, cache.pending, cache.conv, batch.verifications, batch.num_verifications,
        weights.conv, weights.a_log, weights.dt_bias, weights.norm, weights.eps, layout, tile_tokens,
        weights.has_sigmoid_gate, num_warps=_WARPS, maxnreg=_REGISTERS, **pdl(x.device),
    )  # fmt: skip


@triton.jit
def _reject(
    rejections, layer_offsets, pending, histories,
    HEADS: tl.constexpr, PENDING_STRIDE: tl.constexpr, PENDING_HEAD_STRIDE: tl.constexpr, COUNT_COLUMN: tl.constexpr,
    HISTORY_STRIDE: tl.constexpr, HISTORY_ROWS: tl.constexpr, HISTORY_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one request, in one layer. It lowers the count of updates, and shifts the history.

    It runs without PDL, since the other kernels read what it writes before they wait.
    """
    pending_per_unit: tl.constexpr = _OFFSET_BITS // 32
    history_per_unit: tl.constexpr = _OFFSET_BITS // histories.dtype.element_ty.primitive_bitwidth
    rejection = rejections + tl.program_id(0) // HEADS * 2
    head = tl.program_id(0) % HEADS
    entry = tl.load(rejection).to(tl.int64)
    num_rejected = tl.load(rejection + 1)
    offsets = layer_offsets + 2 * tl.program_id(1)
    layer_pending = pending + tl.load(offsets) * pending_per_unit
    counter = layer_pending + entry * PENDING_STRIDE + head * PENDING_HEAD_STRIDE + COUNT_COLUMN
    history = histories + tl.load(offsets + 1) * history_per_unit
    history += entry * HISTORY_STRIDE + head * (HISTORY_ROWS * HISTORY_WIDTH)
    index = tl.arange(0, BLOCK)
    is_kept = (index < (HISTORY_ROWS - num_rejected) * HISTORY_WIDTH) & (entry > 0)
    inputs = tl.load(history + index, is_kept)
    num_pending = tl.load(counter)
    tl.debug_barrier()  # the history shifts in place
    tl.store(history + num_rejected * HISTORY_WIDTH + index, inputs, is_kept)
    tl.store(counter, num_pending - num_rejected, entry > 0)


def reject_drafts(rejections: Tensor, layers: LayerStates) -> None:
    pending = layers.caches[0].pending
    histories = layers.caches[0].conv
    _, heads, rows, width = histories.shape
    launch(_reject, len(rejections) * heads, len(layers.caches))(
        rejections, layers.offsets, pending, histories, heads, pending.stride(0), pending.stride(1),
        pending.shape[3] - 1, histories.stride(0), rows, width, next_power_of_2(rows * width), num_warps=2,
    )  # fmt: skip
