"""The gated delta net for one token of each request. It reads each state once, and writes it every few tokens.

A program takes one head of one request, and goes through its state [value dim, key dim] in tiles of rows:

| Batch | Tile | Why |
| --- | --- | --- |
| All programs run at once | The whole state | It is in registers before the step's input exists. |
| Larger | Some rows | More programs fit on a multiprocessor, so some always load while others compute. |
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import L2_EPS, DeltaNetWeights, StateBatch, StateCache
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, multiprocessors, pdl
from dist_engine.kernels.triton.recurrences.delta_net_common import (
    DeltaNetLayout,
    apply_updates,
    count_at,
    history_at,
    keep_history,
    log_decay,
    prefetch_entry,
    silu,
    state_places,
    updates_at,
)

_L2_EPS = tl.constexpr(L2_EPS)
# The most updates that a decode leaves pending, although a state has room for more if it verifies drafts.
_MAX_PENDING = tl.constexpr(3)
# So many programs that each hold a whole state fit on a multiprocessor.
_RESIDENT_WHOLE_STATES = 2


class _DecodeTiling(NamedTuple):
    rows: int
    warps: int
    max_registers: int | None = None
    prefetch: int = 0
    early: bool = True


@triton.jit
def _convolve_history(history, filters, DIM: tl.constexpr, BLOCK: tl.constexpr, S: tl.constexpr):
    """Return the convolution without the new token, and the taps that multiply that token."""
    columns = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(tl.constexpr(S.taps - 1)):
        inputs = tl.load(history + tap * S.history_row + columns, columns < DIM, 0.0)
        total += inputs.to(tl.float32) * tl.load(filters + columns * S.taps + tap, columns < DIM, 0.0).to(tl.float32)
    last_taps = tl.load(filters + columns * S.taps + S.taps - 1, columns < DIM, 0.0).to(tl.float32)
    return total, last_taps


@triton.jit
def _convolve_token(x, convolved_history, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Add the new token to the result of `_convolve_history`, and apply the activation."""
    total, last_taps = convolved_history
    columns = tl.arange(0, BLOCK)
    return silu(total + tl.load(x + columns, columns < DIM, 0.0).to(tl.float32) * last_taps)


@triton.jit
def _load_tile(states, entry, head, rows, S: tl.constexpr):
    pointers, inside = state_places(states, entry, head, rows, S)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _decode(
    x, ba, out, states, pending, histories, requests, conv, a_log, dt_bias, norm, eps,
    S: tl.constexpr, ROWS: tl.constexpr, PREFETCH: tl.constexpr, EARLY: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    request = requests + tl.program_id(0) // S.heads * 3
    head = tl.program_id(0) % S.heads
    token = tl.load(request).to(tl.int64)
    source = tl.load(request + 1)
    target = tl.load(request + 2)
    values = tl.arange(0, S.value_block)
    keys = tl.arange(0, S.key_block)
    is_whole: tl.constexpr = S.value_block == ROWS

    # Earlier steps wrote all of this, so it is read before this step's input exists.
    if PDL and PREFETCH < 0:
        prefetch_entry(states, pending, histories, source, head, _MAX_PENDING, S)
    history = history_at(histories, source, head, S)
    q_start = (head + S.offset) // S.group * S.key_dim
    k_start = S.k_start + q_start
    v_start = S.v_start + head * S.value_dim
    q_history = _convolve_history(history, conv + q_start * S.taps, S.key_dim, S.key_block, S)
    k_history = _convolve_history(history + S.key_dim, conv + k_start * S.taps, S.key_dim, S.key_block, S)
    v_history = _convolve_history(history + 2 * S.key_dim, conv + v_start * S.taps, S.value_dim, S.value_block, S)
    norm_weights = tl.load(norm + values, values < S.value_dim, 0.0)
    rates = (tl.load(a_log + head), tl.load(dt_bias + head))
    num_pending = tl.load(count_at(pending, source, head, S)).to(tl.int32)
    updates = updates_at(pending, source, head, S)
    rows = tl.arange(0, ROWS)
    tile = apply_updates(_load_tile(states, source, head, rows, S), updates, num_pending, rows, S)
    if PDL and PREFETCH > 0:  # noqa: SIM102 - decided while compiling
        if tl.program_id(0) + PREFETCH * S.heads < tl.num_programs(0):
            prefetch_entry(states, pending, histories, tl.load(request + PREFETCH * 3 + 1), head, _MAX_PENDING, S)

    await_inputs(PDL)
    x += token * S.row
    q = _convolve_token(x + q_start, q_history, S.key_dim, S.key_block)
    k = _convolve_token(x + k_start, k_history, S.key_dim, S.key_block)
    v = _convolve_token(x + v_start, v_history, S.value_dim, S.value_block)
    gates = silu(tl.load(x + S.gates + head * S.value_dim + values, values < S.value_dim, 0.0).to(tl.float32))
    beta = tl.sigmoid(tl.load(ba + token * S.ba_row + head).to(tl.float32))
    decay = tl.exp(log_decay(tl.load(ba + token * S.ba_row + S.heads + head), rates))
    keep_history(x, histories, source, target, head, 1, 0, S)
    q *= tl.rsqrt((tl.sum(q * q) + _L2_EPS) * S.key_dim)
    k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)

    # The delta rule. Its update is either written into the state, or left pending. Entry 0 is never written.
    is_due = (source != target) | (num_pending >= _MAX_PENDING)
    writes_state = is_due & (target > 0)
    writes_update = ~is_due & (target > 0)
    new_update = updates_at(pending, target, head, S) + num_pending * S.update_row
    y = tl.zeros_like(v)
    for first_row in tl.static_range(0, tl.constexpr(S.value_block), ROWS):
        if EARLY and first_row + ROWS < S.value_block:
            next_tile = _load_tile(states, source, head, rows + ROWS, S)
        tile_v = v if is_whole else tl.gather(v, rows, 0)
        change = (tile_v - tl.sum(tile * k[None, :], 1) * decay) * beta
        tile = tile * decay + change[:, None] * k[None, :]
        tile_y = tl.sum(tile * q[None, :], 1)
        y = tile_y if is_whole else tl.where(values >= first_row, tl.gather(tile_y, values % ROWS, 0), y)
        pointers, inside = state_places(states, target, head, rows, S)
        tl.store(pointers, tile, inside & writes_state)
        tl.store(new_update + S.key_dim + rows, change, (rows < S.value_dim) & writes_update)
        if first_row + ROWS < S.value_block:
            rows += ROWS
            if not EARLY:
                next_tile = _load_tile(states, source, head, rows, S)
            tile = apply_updates(next_tile, updates, num_pending, rows, S)
    tl.store(new_update + keys, k, (keys < S.key_dim) & writes_update)
    tl.store(new_update + S.key_dim + S.value_dim, decay, writes_update)
    tl.store(count_at(pending, target, head, S), tl.where(is_due, 0.0, num_pending + 1.0), target > 0)

    # The gated RMSNorm.
    y *= tl.rsqrt(tl.sum(y * y) / S.value_dim + eps) * (norm_weights * gates)
    tl.store(out + (token * S.heads + head) * S.value_dim + values, y, values < S.value_dim)


def _tiling(programs: int, layout: DeltaNetLayout, device) -> _DecodeTiling:
    if programs <= _RESIDENT_WHOLE_STATES * multiprocessors(device):
        return _DecodeTiling(rows=layout.value_block, warps=4)
    return _DecodeTiling(rows=min(layout.value_block, 32), warps=4)


def decode(
    x: Tensor,
    ba: Tensor,
    out: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    batch: StateBatch,
    layout: DeltaNetLayout,
) -> None:
    """Fill the rows of `out` that belong to the batch's decodes."""
    programs = len(batch.decodes) * layout.heads
    tiling = _tiling(programs, layout, x.device)
    launch(_decode, programs)(
        x, ba, out, cache.recurrent, cache.pending, cache.conv, batch.decodes,
        weights.conv, weights.a_log, weights.dt_bias, weights.norm, weights.eps,
        S=layout, ROWS=tiling.rows, PREFETCH=tiling.prefetch, EARLY=tiling.early, num_warps=tiling.warps,
        maxnreg=tiling.max_registers, **pdl(x.device),
    )  # fmt: skip
