"""What the gated delta net's kernels share: the layout of their operands, and the reading of a state."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import DeltaNetWeights, StateCache
from dist_engine.kernels.triton.launch import next_power_of_2


class DeltaNetLayout(NamedTuple):
    """Known while compiling. A block is a size rounded up to a power of two."""

    heads: int
    key_heads: int
    group: int
    offset: int
    key_dim: int
    key_block: int
    value_dim: int
    value_block: int
    taps: int
    taps_block: int
    # In a token's row of `x`: the row's length, and where its parts start.
    row: int
    k_start: int
    v_start: int  # not `values`, which under Triton 3.8 names the tuple's own items
    gates: int
    ba_row: int  # the length of a token's row of betas and decays
    # Of the caches.
    state_stride: int
    updates: int
    update_stride: int
    update_row: int
    history_stride: int
    history_row: int
    history_block: int
    drafts: int  # the most that can be taken back, for which a history has as many older rows


@triton.jit
def dot(a, b, total=None):
    # Only for float32, whose "ieee" GEMMs are unrolled into so much code that these kernels take minutes to compile.
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def log_decay(a, rates):
    a_log, dt_bias = rates
    a = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(a))
    # The series keeps the softplus of a very negative input, which 1 + small would round away.
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return -tl.exp(a_log) * softplus


@triton.jit
def history_at(histories, entry, head, S: tl.constexpr):
    """The inputs that the next token's convolution reads."""
    row = head * (S.drafts + S.taps - 1) + S.drafts
    return histories + entry.to(tl.int64) * S.history_stride + row * S.history_row


@triton.jit
def keep_history(x, histories, source, target, head, count, OLDER: tl.constexpr, S: tl.constexpr):
    """Leave a head's last inputs to the convolution, and `OLDER` more, after the `count` tokens at `x`."""
    block: tl.constexpr = triton.next_power_of_2(S.taps + OLDER)
    taps, columns = tl.arange(0, block)[:, None] - OLDER, tl.arange(0, S.history_block)[None, :]
    q_at, v_at = (head + S.offset) // S.group * S.key_dim, S.v_start + head * S.value_dim - 2 * S.key_dim
    starts = tl.where(columns < S.key_dim, q_at, tl.where(columns < 2 * S.key_dim, S.k_start + q_at - S.key_dim, v_at))
    tokens, inside = count + taps + (1 - S.taps), (taps < S.taps - 1) & (columns < S.history_row) & (target > 0)
    fresh = tl.load(x + tokens.to(tl.int64) * S.row + starts + columns, inside & (tokens >= 0))
    older = history_at(histories, source, head, S) + (count + taps) * S.history_row + columns
    inputs = tl.where(tokens >= 0, fresh, tl.load(older, inside & (tokens < 0)))
    tl.debug_barrier()  # it can shift in place
    tl.store(history_at(histories, target, head, S) + taps * S.history_row + columns, inputs, inside)


@triton.jit
def updates_at(pending, entry, head, S: tl.constexpr):
    return pending + entry.to(tl.int64) * S.update_stride + head * S.updates * S.update_row


@triton.jit
def count_at(pending, entry, head, S: tl.constexpr):
    return updates_at(pending, entry, head, S) + S.update_row - 1


@triton.jit
def state_places(states, entry, head, values, S: tl.constexpr):
    keys = tl.arange(0, S.key_block)[None, :]
    places = states + entry.to(tl.int64) * S.state_stride + (head * S.value_dim + values[:, None]) * S.key_dim + keys
    return places, (values < S.value_dim)[:, None] & (keys < S.key_dim)


@triton.jit
def apply_updates(state, update, count, values, S: tl.constexpr):
    """Return the rows `values` of a state, after the `count` pending updates from `update` on."""
    keys = tl.arange(0, S.key_block)
    for _ in range(count):
        k = tl.load(update + keys, keys < S.key_dim, 0.0)
        change = tl.load(update + S.key_dim + values, values < S.value_dim, 0.0)
        state = state * tl.load(update + S.key_dim + S.value_dim) + change[:, None] * k[None, :]
        update += S.update_row
    return state


@triton.jit
def load_state(states, pending, entry, head, values, S: tl.constexpr):
    """Return some rows of a state with its pending updates, and how many those are."""
    places, inside = state_places(states, entry, head, values, S)
    state = tl.load(places, inside, 0.0)
    updates = updates_at(pending, entry, head, S)
    count = tl.load(count_at(pending, entry, head, S)).to(tl.int32)
    return apply_updates(state, updates, count, values, S), count


@triton.jit
def _prefetch(start, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Ask for so many items to be brought into the L2 cache."""
    line: tl.constexpr = 1024 // start.dtype.element_ty.primitive_bitwidth
    places = start + tl.minimum(tl.arange(0, (BLOCK + line - 1) // line) * line, COUNT - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [places.to(tl.int64)], tl.int32, False, 1
    )


@triton.jit
def prefetch_entry(states, pending, histories, entry, head, UPDATES: tl.constexpr, S: tl.constexpr):
    size: tl.constexpr = S.value_dim * S.key_dim
    _prefetch(states + entry.to(tl.int64) * S.state_stride + head * size, size, S.value_block * S.key_block)
    rows: tl.constexpr = triton.next_power_of_2(UPDATES)
    _prefetch(updates_at(pending, entry, head, S), UPDATES * S.update_row, rows * S.history_block)
    _prefetch(history_at(histories, entry, head, S), (S.taps - 1) * S.history_row, S.taps_block * S.history_block)


def shape_of(x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache) -> DeltaNetLayout:
    (_, heads, value_dim, key_dim), (channels, _, taps) = cache.recurrent.shape, weights.conv.shape
    return DeltaNetLayout(
        heads=heads,
        key_heads=weights.key_heads,
        group=weights.group,
        offset=weights.offset,
        key_dim=key_dim,
        key_block=max(next_power_of_2(key_dim), 16),
        value_dim=value_dim,
        value_block=max(next_power_of_2(value_dim), 16),
        taps=taps,
        taps_block=next_power_of_2(taps),
        row=x.stride(0),
        k_start=weights.key_heads * key_dim,
        v_start=2 * weights.key_heads * key_dim,
        gates=channels,
        ba_row=ba.stride(0),
        state_stride=cache.recurrent.stride(0),
        updates=cache.pending.shape[2],
        update_stride=cache.pending.stride(0),
        update_row=cache.pending.stride(2),
        history_stride=cache.conv.stride(0),
        history_row=cache.conv.stride(2),
        history_block=next_power_of_2(cache.conv.stride(2)),
        drafts=cache.conv.shape[2] - (taps - 1),
    )
