"""The gated delta net for one token of each request. It reads each state once, and writes it every few tokens.

A program takes one head of one request, and goes through its state [value dim, key dim] in tiles of rows:

| Batch | Tile | Why |
| --- | --- | --- |
| All programs run at once | The whole state | It is in registers before the step's input exists. |
| Larger | Some rows | More programs fit on a multiprocessor, so some always load while others compute. |
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import L2_EPS, DeltaNetWeights
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.kernels.triton.launch import await_inputs, multiprocessors, pdl
from dist_engine.kernels.triton.recurrences.states import (
    StateLayout,
    apply_updates,
    history_at,
    log_decay,
    num_pending_at,
    output_gate,
    silu,
    state_pointers,
    store_history,
    updates_at,
)

_L2_EPS = tl.constexpr(L2_EPS)
# The most updates that a decode leaves pending, although a state has room for more if it verifies drafts.
_MAX_PENDING = tl.constexpr(3)
# So many programs that each hold a whole state fit on a multiprocessor.
_RESIDENT_WHOLE_STATES = 2
_TILE_ROWS = 16


@triton.jit
def _convolve_history(history, filters, DIM: tl.constexpr, BLOCK: tl.constexpr, L: tl.constexpr):
    """Return the convolution without the new token, and the taps that multiply that token."""
    columns = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(tl.constexpr(L.taps - 1)):
        inputs = tl.load(history + tap * L.history_width + columns, columns < DIM, 0.0)
        total += inputs.to(tl.float32) * tl.load(filters + columns * L.taps + tap, columns < DIM, 0.0).to(tl.float32)
    last_taps = tl.load(filters + columns * L.taps + L.taps - 1, columns < DIM, 0.0).to(tl.float32)
    return total, last_taps


@triton.jit
def _convolve_token(x, convolved_history, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Add the new token to the result of `_convolve_history`, and apply the activation."""
    total, last_taps = convolved_history
    columns = tl.arange(0, BLOCK)
    return silu(total + tl.load(x + columns, columns < DIM, 0.0).to(tl.float32) * last_taps)


@triton.jit
def _load_tile(states, entry, head, rows, L: tl.constexpr):
    pointers, inside = state_pointers(states, entry, head, rows, L)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _decode(
    x, ba, out, states, pending, histories, requests, conv, a_log, dt_bias, norm, eps,
    L: tl.constexpr, ROWS: tl.constexpr, SIGMOID_GATE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    request = requests + tl.program_id(0) // L.heads * 3
    head = tl.program_id(0) % L.heads
    token = tl.load(request).to(tl.int64)
    source = tl.load(request + 1)
    target = tl.load(request + 2)
    values = tl.arange(0, L.value_block)
    keys = tl.arange(0, L.key_block)
    is_whole: tl.constexpr = L.value_block == ROWS

    # Earlier steps wrote all of this, so it is read before this step's input exists.
    history = history_at(histories, source, head, L)
    q_start = (head + L.offset) // L.group * L.key_dim
    k_start = L.k_start + q_start
    v_start = L.v_start + head * L.value_dim
    q_history = _convolve_history(history, conv + q_start * L.taps, L.key_dim, L.key_block, L)
    k_history = _convolve_history(history + L.key_dim, conv + k_start * L.taps, L.key_dim, L.key_block, L)
    v_history = _convolve_history(history + 2 * L.key_dim, conv + v_start * L.taps, L.value_dim, L.value_block, L)
    norm_weights = tl.load(norm + values, values < L.value_dim, 0.0)
    rates = (tl.load(a_log + head), tl.load(dt_bias + head))
    num_pending = tl.load(num_pending_at(pending, source, head, L)).to(tl.int32)
    updates = updates_at(pending, source, head, L)
    rows = tl.arange(0, ROWS)
    tile = apply_updates(_load_tile(states, source, head, rows, L), updates, num_pending, rows, L)

    await_inputs(PDL)
    x += token * L.x_stride
    q = _convolve_token(x + q_start, q_history, L.key_dim, L.key_block)
    k = _convolve_token(x + k_start, k_history, L.key_dim, L.key_block)
    v = _convolve_token(x + v_start, v_history, L.value_dim, L.value_block)
    gates = output_gate(tl.load(x + L.qkv_width + head * L.value_dim + values, values < L.value_dim, 0.0), SIGMOID_GATE)
    beta = tl.sigmoid(tl.load(ba + token * L.ba_stride + head).to(tl.float32))
    decay = tl.exp(log_decay(tl.load(ba + token * L.ba_stride + L.heads + head), *rates))
    store_history(x, histories, source, target, head, 1, 0, L)
    q *= tl.rsqrt((tl.sum(q * q) + _L2_EPS) * L.key_dim)
    k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)

    # The delta rule. Its update is either written into the state, or left pending. Entry 0 is never written.
    is_due = (source != target) | (num_pending >= _MAX_PENDING)
    writes_state = is_due & (target > 0)
    writes_update = ~is_due & (target > 0)
    new_update = updates_at(pending, target, head, L) + num_pending * L.update_width
    y = tl.zeros_like(v)
    for first_row in tl.static_range(0, tl.constexpr(L.value_block), ROWS):
        if first_row + ROWS < L.value_block:
            next_tile = _load_tile(states, source, head, rows + ROWS, L)  # in flight while this one is computed
        tile_v = v if is_whole else tl.gather(v, rows, 0)
        change = (tile_v - tl.sum(tile * k[None, :], 1) * decay) * beta
        tile = tile * decay + change[:, None] * k[None, :]
        tile_y = tl.sum(tile * q[None, :], 1)
        y = tile_y if is_whole else tl.where(values >= first_row, tl.gather(tile_y, values % ROWS, 0), y)
        pointers, inside = state_pointers(states, target, head, rows, L)
        tl.store(pointers, tile, inside & writes_state)
        tl.store(new_update + L.key_dim + rows, change, (rows < L.value_dim) & writes_update)
        if first_row + ROWS < L.value_block:
            rows += ROWS
            tile = apply_updates(next_tile, updates, num_pending, rows, L)
    tl.store(new_update + keys, k, (keys < L.key_dim) & writes_update)
    tl.store(new_update + L.key_dim + L.value_dim, decay, writes_update)
    tl.store(num_pending_at(pending, target, head, L), tl.where(is_due, 0.0, num_pending + 1.0), target > 0)

    # The gated RMSNorm.
    y *= tl.rsqrt(tl.sum(y * y) / L.value_dim + eps) * (norm_weights * gates)
    tl.store(out + (token * L.heads + head) * L.value_dim + values, y, values < L.value_dim)


def decode(
    x: Tensor,
    ba: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    batch: StateBatch,
    layout: StateLayout,
) -> None:
    """Fill the rows of `out` that belong to the batch's decodes."""
    programs = len(batch.decodes) * layout.heads
    all_run_at_once = programs <= _RESIDENT_WHOLE_STATES * multiprocessors(x.device)
    rows = layout.value_block if all_run_at_once else _TILE_ROWS
    launch(_decode, programs)(
        x, ba, out, cache.recurrent, cache.pending, cache.conv, batch.decodes,
        weights.conv, weights.a_log, weights.dt_bias, weights.norm, weights.eps,
        layout, rows, weights.has_sigmoid_gate, num_warps=4, **pdl(x.device),
    )  # fmt: skip
