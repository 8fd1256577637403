"""What the recurrences' kernels share: the layout of their operands, and access to a state.

`kernels/states.py` has diagrams of the cache. In the kernels, `states`, `pending` and `histories`
are the cache's `recurrent`, `pending` and `conv`. `head` is a value head, and `L` is a `StateLayout`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.delta_net import L2_EPS
from dist_engine.kernels.states import ConvolvedHeads, StateCache
from dist_engine.kernels.triton.launch import next_power_of_2

EPS = tl.constexpr(L2_EPS)


class StateLayout(NamedTuple):
    """Sizes and strides, which are known while compiling. A `_block` is a size rounded up to a power of two."""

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
    # Of a token's inputs.
    x_stride: int
    k_start: int
    v_start: int  # not `values`, which under Triton 3.8 names the tuple's own items
    qkv_width: int  # and so the start of the output gates
    ba_stride: int
    # Of the cache. A stride is from one entry to the next.
    state_stride: int
    max_pending: int
    pending_stride: int
    update_width: int
    decays_by_channel: bool
    history_stride: int
    history_width: int
    history_block: int
    max_drafts: int  # that can be taken back. A history keeps so many older tokens.


def layout_of(x: Tensor, ba: Tensor, weights: ConvolvedHeads, cache: StateCache) -> StateLayout:
    _, heads, value_dim, key_dim = cache.recurrent.shape
    channels, _, taps = weights.conv.shape
    return StateLayout(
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
        x_stride=x.stride(0),
        k_start=weights.key_heads * key_dim,
        v_start=2 * weights.key_heads * key_dim,
        qkv_width=channels,
        ba_stride=ba.stride(0),
        state_stride=cache.recurrent.stride(0),
        max_pending=cache.pending.shape[2],
        pending_stride=cache.pending.stride(0),
        update_width=cache.pending.stride(2),
        decays_by_channel=cache.decay_dim > 1,
        history_stride=cache.conv.stride(0),
        history_width=cache.conv.stride(2),
        history_block=next_power_of_2(cache.conv.stride(2)),
        max_drafts=cache.conv.shape[2] - (taps - 1),
    )


@triton.jit
def dot(a, b, acc=None):
    # The precision matters only in float32, where "ieee" unrolls into so much code that compiling takes minutes.
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def output_gate(logits, SIGMOID_GATE: tl.constexpr):
    logits = logits.to(tl.float32)
    return tl.sigmoid(logits) if SIGMOID_GATE else silu(logits)


@triton.jit
def convolve(x, conv, conv_bias, start, history, has_history, tokens, channels, mask, L: tl.constexpr):
    """Return the convolution after SiLU, for the channels from `start` on. `tokens` count from the row at `x`.

    Inputs before that row are in the history, or else in the rows before it.
    """
    in_range = start + channels < L.qkv_width
    if conv_bias is None:
        acc = tl.zeros(mask.shape, tl.float32)
    else:
        acc = tl.where(mask, tl.load(conv_bias + start + channels, in_range, 0.0).to(tl.float32), 0.0)
    for tap in tl.static_range(tl.constexpr(L.taps)):
        earlier = tokens + (tap + 1 - L.taps)
        is_old = (earlier < 0) & has_history
        new = tl.load(x + earlier.to(tl.int64) * L.x_stride + start + channels, mask & ~is_old, 0.0)
        old = tl.load(history + (tokens + tap) * L.history_width + channels, mask & is_old, 0.0)
        w = tl.load(conv + (start + channels) * L.taps + tap, in_range, 0.0)
        acc += (new.to(tl.float32) + old.to(tl.float32)) * w.to(tl.float32)
    return silu(acc)


@triton.jit
def log_decay(a, a_log, dt_bias):
    """Return g = -exp(a_log) * softplus(a + dt_bias)."""
    a = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(a))
    # The series keeps the softplus of a very negative input, which 1 + small would round away.
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return -tl.exp(a_log) * softplus


@triton.jit
def query_start(head, L: tl.constexpr):
    """Return the first channel of the query that a value head reads. Its key is `k_start` further on."""
    return (head + L.offset) // L.group * L.key_dim


@triton.jit
def history_at(histories, entry, head, L: tl.constexpr):
    """Point at the `taps - 1` earlier inputs that the next token's convolution reads."""
    row = head * (L.max_drafts + L.taps - 1) + L.max_drafts
    return histories + entry.to(tl.int64) * L.history_stride + row * L.history_width


@triton.jit
def store_history(x, histories, source, target, head, num_tokens, OLDER: tl.constexpr, L: tl.constexpr):
    """Store a head's last `taps - 1` inputs, and OLDER more, as they are after the tokens at `x`.

    Those from before the first token come from the source's history.
    """
    block: tl.constexpr = triton.next_power_of_2(L.taps + OLDER)
    rows = tl.arange(0, block)[:, None] - OLDER
    columns = tl.arange(0, L.history_block)[None, :]
    # What to add to a history's column to get its channel in `x`.
    q_shift = query_start(head, L)
    v_shift = L.v_start + head * L.value_dim - 2 * L.key_dim
    is_query = columns < L.key_dim
    kv_shift = tl.where(columns < 2 * L.key_dim, L.k_start + q_shift - L.key_dim, v_shift)
    shift = tl.where(is_query, q_shift, kv_shift)
    tokens = num_tokens + rows + (1 - L.taps)
    mask = (rows < L.taps - 1) & (columns < L.history_width) & (target > 0)
    new_inputs = tl.load(x + tokens.to(tl.int64) * L.x_stride + shift + columns, mask & (tokens >= 0))
    old_pointers = history_at(histories, source, head, L) + (num_tokens + rows) * L.history_width + columns
    inputs = tl.where(tokens >= 0, new_inputs, tl.load(old_pointers, mask & (tokens < 0)))
    tl.debug_barrier()  # the source can be the target
    tl.store(history_at(histories, target, head, L) + rows * L.history_width + columns, inputs, mask)


@triton.jit
def updates_at(pending, entry, head, L: tl.constexpr):
    """Point at a head's first pending update."""
    return pending + entry.to(tl.int64) * L.pending_stride + head * L.max_pending * L.update_width


@triton.jit
def num_pending_at(pending, entry, head, L: tl.constexpr):
    """Point at a head's count of pending updates, which is a float."""
    return updates_at(pending, entry, head, L) + L.update_width - 1


@triton.jit
def state_pointers(states, entry, head, value_dims, L: tl.constexpr):
    """Return the pointers to some rows of a state, [value dims, key block], and their mask."""
    key_dims = tl.arange(0, L.key_block)[None, :]
    entry_start = states + entry.to(tl.int64) * L.state_stride
    pointers = entry_start + (head * L.value_dim + value_dims[:, None]) * L.key_dim + key_dims
    return pointers, (value_dims < L.value_dim)[:, None] & (key_dims < L.key_dim)


@triton.jit
def apply_updates(state, update, num_pending, value_dims, L: tl.constexpr):
    """Return some rows of a state, after the pending updates from `update` on."""
    key_dims = tl.arange(0, L.key_block)
    for _ in range(num_pending):
        k = tl.load(update + key_dims, key_dims < L.key_dim, 0.0)
        delta = tl.load(update + L.key_dim + value_dims, value_dims < L.value_dim, 0.0)
        if L.decays_by_channel:
            decay = tl.load(update + L.key_dim + L.value_dim + key_dims, key_dims < L.key_dim, 0.0)[None, :]
        else:
            decay = tl.load(update + L.key_dim + L.value_dim)
        state = state * decay + delta[:, None] * k[None, :]
        update += L.update_width
    return state


@triton.jit
def load_state(states, pending, entry, head, value_dims, L: tl.constexpr):
    """Return some rows of a state with its pending updates applied, and how many updates those are."""
    pointers, mask = state_pointers(states, entry, head, value_dims, L)
    state = tl.load(pointers, mask, 0.0)
    updates = updates_at(pending, entry, head, L)
    num_pending = tl.load(num_pending_at(pending, entry, head, L)).to(tl.int32)
    return apply_updates(state, updates, num_pending, value_dims, L), num_pending


@triton.jit
def _prefetch(start, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Bring COUNT elements into L2. BLOCK is a power of two that is at least COUNT."""
    per_line: tl.constexpr = 1024 // start.dtype.element_ty.primitive_bitwidth
    pointers = start + tl.minimum(tl.arange(0, (BLOCK + per_line - 1) // per_line) * per_line, COUNT - 1)
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_entry(states, pending, histories, entry, head, UPDATES: tl.constexpr, L: tl.constexpr):
    """Bring a head's state, its first UPDATES pending updates and its history into L2."""
    size: tl.constexpr = L.value_dim * L.key_dim
    _prefetch(states + entry.to(tl.int64) * L.state_stride + head * size, size, L.value_block * L.key_block)
    updates_block: tl.constexpr = triton.next_power_of_2(UPDATES)
    _prefetch(updates_at(pending, entry, head, L), UPDATES * L.update_width, updates_block * L.history_block)
    _prefetch(history_at(histories, entry, head, L), (L.taps - 1) * L.history_width, L.taps_block * L.history_block)
