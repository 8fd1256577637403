"""Collectives through peer memory: each rank writes into every rank's inbox, and polls its own.

`kernels/mailbox.py` has the layout. A word holds 32 bits of payload and a tag, which is the call's number. It arrives
whole, so no fence and no barrier is needed. Calls alternate between the two halves of a channel. A rank can start call
n + 2 only once it has every rank's words of call n + 1, which they send after they have read those of call n. So
nothing is overwritten before it is read.

A program uses the channel with its id. It waits only for the programs with the same id on other ranks, and in a norm
for the other programs of its token. A GPU starts programs in the order of their ids, so a grid need not fit on it at
once. A group's calls must all be on one stream.

Tiles are [PADDED_RANKS, words], where PADDED_RANKS is the count of ranks rounded up to a power of two.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

from dist_engine.kernels import mailbox
from dist_engine.kernels.mailbox import Mailbox, channels_for
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import INTERPRETED, next_power_of_2, pdl

_WORDS = tl.constexpr(mailbox.WORDS)
_EXTRA_WORDS = tl.constexpr(mailbox.EXTRA_WORDS)
# The states of a polled word. A poll's state is the highest of its words'.
_ARRIVED = tl.constexpr(0)
_WAITING = tl.constexpr(1)
_TIMED_OUT = tl.constexpr(2)
# A thread then has 16 bytes of each rank's words. No two threads may hold the same element of a tile that is polled:
# they could see it differently, and leave the loop apart.
_WARPS = mailbox.WORDS // 64


@triton.jit
def _trap():
    """End the CUDA context, once the host can see what was stored."""
    code: tl.constexpr = "fence.sc.sys; bar.sync 0; trap; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def begin_call(
    inboxes, calls, timeout, gave_up_on, rank, channel,
    RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Wait for the inputs, and return the tuple that describes a channel's call.

    That is where its words go on each rank [PADDED_RANKS, 1], where each rank's words arrive here [PADDED_RANKS, 1],
    their tag, and the limits of a poll.
    """
    ranks = tl.arange(0, PADDED_RANKS)[:, None]
    all_inboxes = tl.multiple_of(tl.load(inboxes + ranks, ranks < RANKS, 0).to(tl.pointer_type(tl.int64)), [16, 16])
    local_inbox = tl.multiple_of(tl.load(inboxes + rank).to(tl.pointer_type(tl.int64)), 16)
    if PDL:
        # In this order, so that kernels which only wait cannot fill a GPU that another rank shares.
        gdc_wait()
        gdc_launch_dependents()
    tag = (tl.load(calls + channel) & 0x3FFFFFFF) + 1  # never 0, and odd and even in turn
    first_message = (channel * 2 + (tag & 1)) * RANKS
    message_words: tl.constexpr = _WORDS + _EXTRA_WORDS
    outgoing = all_inboxes + (first_message + rank) * message_words
    incoming = local_inbox + (first_message + ranks) * message_words
    return outgoing, incoming, tag, (tl.load(timeout), timeout, gave_up_on)


@triton.jit
def _store_relaxed(pointers, words, mask):
    """Store words that another GPU polls or writes, as relaxed stores at system scope.

    `tl.store` is a weak store. One that races with a poll is undefined in PTX's memory model, and may arrive torn.
    """
    if INTERPRETED:
        tl.store(pointers, words, mask)
    else:
        code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.relaxed.sys.global.b64 [$1], $2; }"
        operands = [pointers.to(tl.int64), words, mask.to(tl.int32)]
        tl.inline_asm_elementwise(code, "=r,l,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def send(pointers, payload, tag, mask):
    _store_relaxed(pointers, (tag.to(tl.int64) << 32) | (payload.to(tl.int64) & 0xFFFFFFFF), mask)


@triton.jit
def clear(pointers, mask):
    _store_relaxed(pointers, tl.zeros(pointers.shape, tl.int64), mask)


@triton.jit
def _has_tag(words, tag):
    return (words >> 32).to(tl.int32) == tag


@triton.jit
def receive(pointers, tag, mask, senders, limits):
    """Poll until the words have the tag, or time runs out. Return their payloads, and 0 where masked."""
    timeout_ns, timeout, gave_up_on = limits
    deadline = globaltimer() + timeout_ns
    empty_word = tag.to(tl.int64) << 32
    words = tl.zeros(pointers.shape, tl.int64)
    state = tl.full([], _WAITING, tl.int32)
    while state == _WAITING:
        words = tl.load(pointers, mask, empty_word, volatile=True)
        state_if_missing = tl.where(globaltimer() > deadline, _TIMED_OUT, _WAITING)
        state = tl.max(tl.max(tl.where(_has_tag(words, tag), _ARRIVED, state_if_missing), 0), 0)
    if state == _TIMED_OUT:
        tl.store(gave_up_on, tl.max(tl.max(tl.where(_has_tag(words, tag), 0, 1 + senders), 0), 0))
        is_fatal = tl.load(timeout + 1) != 0
        if is_fatal:
            _trap()  # nothing may run after this, or its garbage would reach other ranks, and a user
        tl.store(timeout, 0)  # later polls give up at once
    return words.to(tl.int32)


@triton.jit
def _exchange(call, calls, payload, RANKS: tl.constexpr):
    """Send each rank its row of `payload`, or all of them the only row. Return what each rank sent, one row each.

    Every word is written in every call, so none grows old enough for its tag to come round again.
    """
    outgoing, incoming, tag, limits = call
    ranks = tl.arange(0, incoming.shape[0])[:, None]
    words = tl.arange(0, _WORDS)[None, :]
    send(outgoing + words, payload, tag, ranks < RANKS)
    received = receive(incoming + words, tag, ranks < RANKS, ranks, limits)
    tl.store(calls + tl.program_id(0), tag)
    return received


@triton.jit
def _pack(x):
    """Return the bits of 32-bit floats, or of pairs of 16-bit ones, as one int32 for each word."""
    if x.shape[1] == _WORDS:
        payload = x.to(tl.int32, bitcast=True)
    else:
        low, high = tl.split(tl.reshape(x.to(tl.int16, bitcast=True).to(tl.int32), [x.shape[0], _WORDS, 2]))
        payload = (high << 16) | (low & 0xFFFF)
    return payload


@triton.jit
def unpack(payload, dtype: tl.constexpr):
    """Undo `_pack` for values of `dtype`, and return them in float32."""
    if dtype == tl.float32:
        x = payload.to(tl.float32, bitcast=True)
    else:
        x = tl.interleave(payload.to(tl.int16), (payload >> 16).to(tl.int16)).to(dtype, bitcast=True).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["rank", "count"])
def _all_reduce(
    inboxes, calls, timeout, gave_up_on, rank, x, count,
    BLOCK: tl.constexpr, RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    call = begin_call(inboxes, calls, timeout, gave_up_on, rank, tl.program_id(0), RANKS, PADDED_RANKS, PDL)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    pointers = x + offsets
    mask = offsets < count
    received = _exchange(call, calls, _pack(tl.load(pointers, mask, 0.0)), RANKS)
    tl.store(pointers, tl.sum(unpack(received, x.dtype.element_ty), 0, keep_dims=True), mask)


@triton.jit
def _sum_over_programs(term, squares, rank, limits, PROGRAMS: tl.constexpr):
    """Add up one number from each of a token's PROGRAMS. They exchange those as ranks do, in this rank's `squares`."""
    channel = tl.program_id(0)
    programs = tl.arange(0, _WORDS)[None, :]
    tag = tl.full([], 1, tl.int32)
    program = channel % PROGRAMS
    incoming = squares + channel * _EXTRA_WORDS + programs
    outgoing = squares + (channel - program + programs) * _EXTRA_WORDS + program
    send(outgoing, term.to(tl.int32, bitcast=True), tag, programs < PROGRAMS)
    received = receive(incoming, tag, programs < PROGRAMS, rank, limits)
    clear(incoming, programs < PROGRAMS)
    return tl.sum(tl.sum(received.to(tl.float32, bitcast=True), 0), 0)


@triton.jit(do_not_specialize=["rank"])
def _all_reduce_add_norm(
    inboxes, calls, timeout, gave_up_on, rank, squares, residual, update, weight, new_residual, out, eps, update_scale,
    RESIDUAL_STRIDE: tl.constexpr, WIDTH: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr,
    RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token has several PROGRAMS, since one multiprocessor would take microseconds to send it to eight ranks."""
    token = tl.program_id(0) // PROGRAMS
    columns = tl.program_id(0) % PROGRAMS * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = columns < WIDTH
    offsets = token * WIDTH + columns
    w = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    call = begin_call(inboxes, calls, timeout, gave_up_on, rank, tl.program_id(0), RANKS, PADDED_RANKS, PDL)
    limits = call[3]
    local_update = tl.load(update + offsets, mask, 0.0)
    old_residual = tl.load(residual + token * RESIDUAL_STRIDE + columns, mask, 0.0)
    updates = unpack(_exchange(call, calls, _pack(local_update), RANKS), update.dtype.element_ty)
    x = old_residual.to(tl.float32) + tl.sum(updates, 0, keep_dims=True) * update_scale
    tl.store(new_residual + offsets, x, mask)
    sum_squares = tl.sum(tl.sum(x * x, 0), 0)
    if PROGRAMS > 1:
        sum_squares = _sum_over_programs(sum_squares, squares, rank, limits, PROGRAMS)
    tl.store(out + offsets, x * tl.rsqrt(sum_squares / WIDTH + eps) * w, mask)


@triton.jit(do_not_specialize=["rank", "x", "count", "width", "stride"])
def _all_gather(
    inboxes, calls, timeout, gave_up_on, rank, x, out, count, width, stride,
    RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    call = begin_call(inboxes, calls, timeout, gave_up_on, rank, tl.program_id(0), RANKS, PADDED_RANKS, PDL)
    ranks = tl.arange(0, PADDED_RANKS)[:, None]
    index = tl.program_id(0) * _WORDS + tl.arange(0, _WORDS)[None, :]
    rows = index // width
    columns = index % width
    received = _exchange(call, calls, tl.load(x + rows * stride + columns, index < count, 0), RANKS)
    tl.store(out + (rows * RANKS + ranks) * width + columns, received, (index < count) & (ranks < RANKS))


@triton.jit(do_not_specialize=["rank", "lses", "tokens", "token_stride", "head_stride"])
def _merge_shards(
    inboxes, calls, timeout, gave_up_on, rank, x, lses, out, out_lses, tokens, token_stride, head_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, MAX_VECTOR: tl.constexpr, RANKS: tl.constexpr,
    PADDED_RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK values of the output, [tokens * HEADS, DIM]. Each of its rows' LSEs takes an extra word."""
    call = begin_call(inboxes, calls, timeout, gave_up_on, rank, tl.program_id(0), RANKS, PADDED_RANKS, PDL)
    outgoing, incoming, tag, limits = call
    ranks = tl.arange(0, PADDED_RANKS)[:, None]
    start = tl.program_id(0) * BLOCK
    num_rows = tokens * HEADS
    first_row = start // DIM
    last_row = tl.minimum((start + BLOCK - 1) // DIM, num_rows - 1)
    extra_words = tl.arange(0, _EXTRA_WORDS)[None, :]
    rows = first_row + extra_words
    index = start + tl.arange(0, BLOCK)[None, :]
    has_row = (ranks < RANKS) & (rows <= last_row)
    mask = index < num_rows * DIM

    # Send each rank the outputs and LSEs of its heads.
    lse = tl.load(lses + rows // HEADS * token_stride + (ranks * HEADS + rows % HEADS) * head_stride, has_row, 0.0)
    offsets = (index // (HEADS * DIM) * RANKS + ranks) * (HEADS * DIM) + index % (HEADS * DIM)
    # Wider loads would leave the values in other threads than their words.
    offsets = tl.max_contiguous(offsets, [1, MAX_VECTOR])
    payload = _pack(tl.load(x + offsets, mask & (ranks < RANKS), 0.0))
    send(outgoing + _WORDS + extra_words, lse.to(tl.int32, bitcast=True), tag, has_row)
    shard_outs = unpack(_exchange(call, calls, payload, RANKS), x.dtype.element_ty)

    # Each word reads its own row's LSEs, so that they lie in the thread that needs them.
    word_starts = start + tl.arange(0, _WORDS)[None, :] * (BLOCK // _WORDS)
    word_rows = tl.minimum(word_starts // DIM, last_row)
    lse_bits = receive(incoming + _WORDS + word_rows - first_row, tag, ranks < RANKS, ranks, limits)
    clear(incoming + _WORDS + extra_words, has_row)  # not every call writes these
    shard_lses = tl.where(ranks < RANKS, lse_bits.to(tl.float32, bitcast=True), float("-inf"))

    max_lse = tl.max(shard_lses, 0, keep_dims=True)
    max_lse = tl.where(max_lse == float("-inf"), 0.0, max_lse)  # a padding row is empty on every shard
    weights = tl.exp(shard_lses - max_lse)
    denominator = tl.sum(weights, 0, keep_dims=True)
    weights /= tl.where(denominator == 0, 1.0, denominator)
    if BLOCK > _WORDS:  # a word holds two values
        weights = tl.interleave(weights, weights)
    tl.store(out + index, tl.sum(shard_outs * weights, 0, keep_dims=True), mask)
    tl.store(out_lses + word_rows, max_lse + tl.log(denominator), word_starts == word_rows * DIM)


def launch_collective(kernel: Any, box: Mailbox, programs: int, *arguments: Any) -> None:
    """Launch a kernel with its own `arguments` between those that all share."""
    ranks = len(box.inboxes)
    launch(kernel, programs)(
        box.inboxes, box.calls, box.timeout, box.gave_up_on, box.rank, *arguments, ranks, next_power_of_2(ranks),
        num_warps=_WARPS, num_stages=1, **pdl(box.inboxes.device),
    )  # fmt: skip


def _values_per_channel(x: Tensor) -> int:
    return mailbox.CHANNEL_PAYLOAD // x.itemsize


def all_reduce(box: Mailbox, x: Tensor) -> Tensor:
    """Sum `x` over the ranks, in place. All add the same terms in the same order, in float32, and get the same bits."""
    assert x.is_contiguous()
    launch_collective(_all_reduce, box, channels_for(x.nbytes), x, x.numel(), _values_per_channel(x))
    return x


def all_reduce_add_norm(box: Mailbox, norm: AddNorm) -> tuple[Tensor, Tensor]:
    """As `add_rms_norm`, where `norm.update` is this rank's term of the update."""
    assert norm.update is not None
    residual = norm.residual
    update = norm.update.contiguous()
    tokens, width = residual.shape
    new_residual = residual.new_empty(tokens, width)
    out = residual.new_empty(tokens, width)
    programs_per_token = channels_for(width * update.itemsize)
    launch_collective(
        _all_reduce_add_norm, box, tokens * programs_per_token, box.squares, residual, update, norm.weight,
        new_residual, out, norm.eps, float(norm.scale), residual.stride(0), width, programs_per_token,
        _values_per_channel(update),
    )  # fmt: skip
    return out, new_residual


def all_gather(box: Mailbox, x: Tensor) -> Tensor:
    """Gather [rows, width] into [rows, ranks, width]. A row is a whole number of 32-bit words, of any type."""
    rows_are_aligned = x.storage_offset() * x.itemsize % 4 == 0 and x.stride(0) * x.itemsize % 4 == 0
    if x.stride(1) != 1 or not rows_are_aligned:
        x = x.new_empty(x.shape).copy_(x)
    words = x.view(torch.int32)
    rows, width = words.shape
    out = words.new_empty(rows, len(box.inboxes), width)
    launch_collective(_all_gather, box, channels_for(x.nbytes), words, out, rows * width, width, words.stride(0))
    return out.view(x.dtype)


def merge_shards(box: Mailbox, outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention [tokens, ranks * heads, dim] over this rank's keys into [tokens, heads, dim] over all ranks'.

    `lses` is [tokens, ranks * heads]. The merged LSEs are returned too.
    """
    tokens, all_heads, dim = outputs.shape
    heads = all_heads // len(box.inboxes)
    out = outputs.new_empty(tokens, heads, dim)
    out_lses = lses.new_empty(tokens, heads)
    max_vector = math.gcd(dim, 8 // out.itemsize)  # the payload of a thread's two words
    launch_collective(
        _merge_shards, box, channels_for(out.nbytes), outputs.contiguous(), lses, out, out_lses, tokens,
        *lses.stride(), heads, dim, _values_per_channel(out), max_vector,
    )  # fmt: skip
    return out, out_lses
