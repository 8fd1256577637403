"""Collectives through peer memory: each rank writes into every rank's inbox, and polls its own.

A word holds 32 bits of payload and the call's number. It arrives whole, so no fence and no barrier is needed.
Calls alternate between the two halves of a channel. A rank can start call n + 2 only once it has every rank's words
of call n + 1, which they send after they have read those of call n. So nothing is overwritten before it is read.

Programs wait only for those with the same id on other ranks, and for the others of their row. A GPU starts programs in
the order of their ids, so a grid need not fit on it at once. A group's calls must all be on one stream.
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
_WAITING, _TOO_LATE = tl.constexpr(1), tl.constexpr(2)
# A thread then has 16 bytes of each rank's words. No two threads may hold the same element of a tile that is polled:
# they could see it differently, and leave the loop apart.
_WARPS = mailbox.WORDS // 64


@triton.jit
def _trap():
    """Ends the CUDA context, once the host can see what was stored."""
    tl.inline_asm_elementwise("fence.sc.sys; bar.sync 0; trap; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def _begin(inboxes, calls, rules, late, rank, RANKS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr):
    """Where this program's words go [ROWS, 1], where each rank's arrive [ROWS, 1], their tag, and a poll's bounds."""
    ranks, channel = tl.arange(0, ROWS)[:, None], tl.program_id(0)
    theirs = tl.multiple_of(tl.load(inboxes + ranks, ranks < RANKS, 0).to(tl.pointer_type(tl.int64)), [16, 16])
    own = tl.multiple_of(tl.load(inboxes + rank).to(tl.pointer_type(tl.int64)), 16)
    if PDL:
        # In this order, so that kernels which only wait cannot fill a GPU that another rank shares.
        gdc_wait()
        gdc_launch_dependents()
    tag = (tl.load(calls + channel) & 0x3FFFFFFF) + 1  # never 0, and odd and even in turn
    half, stride = (channel * 2 + (tag & 1)) * RANKS, _WORDS + _EXTRA_WORDS
    return theirs + (half + rank) * stride, own + (half + ranks) * stride, tag, (tl.load(rules), rules, late)


@triton.jit
def _store_relaxed(places, words, wanted):
    """Store words that another GPU polls or writes, as relaxed stores at system scope.

    `tl.store` is a weak store. One that races with a poll is undefined in PTX's memory model, and may arrive torn.
    """
    if INTERPRETED:
        tl.store(places, words, wanted)
    else:
        code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.relaxed.sys.global.b64 [$1], $2; }"
        operands = [places.to(tl.int64), words, wanted.to(tl.int32)]
        tl.inline_asm_elementwise(code, "=r,l,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def _send(places, payload, tag, wanted):
    _store_relaxed(places, (tag.to(tl.int64) << 32) | (payload.to(tl.int64) & 0xFFFFFFFF), wanted)


@triton.jit
def _clear(places, wanted):
    _store_relaxed(places, tl.zeros(places.shape, tl.int64), wanted)


@triton.jit
def _receive(places, tag, wanted, senders, bounds):
    """The payloads, and 0 where none is wanted."""
    patience, rules, late = bounds
    deadline, empty = globaltimer() + patience, tag.to(tl.int64) << 32
    words, state = tl.zeros(places.shape, tl.int64), tl.full([], _WAITING, tl.int32)
    while state == _WAITING:
        words = tl.load(places, wanted, empty, volatile=True)
        verdict = tl.where(globaltimer() > deadline, _TOO_LATE, _WAITING)
        state = tl.max(tl.max(tl.where((words >> 32).to(tl.int32) == tag, 0, verdict), 0), 0)
    if state == _TOO_LATE:
        tl.store(late, tl.max(tl.max(tl.where((words >> 32).to(tl.int32) == tag, 0, 1 + senders), 0), 0))
        if tl.load(rules + 1) != 0:
            _trap()  # nothing may run after this, or its garbage would reach other ranks, and a user
        tl.store(rules, 0)  # later polls give up at once
    return words.to(tl.int32)


@triton.jit
def _exchange(call, calls, payload, RANKS: tl.constexpr):
    """Send each rank its row of `payload`, or all the one row. Returns what each rank sent [ROWS, _WORDS].

    Every word is written in every call, so none grows old enough for its tag to come round again.
    """
    outgoing, incoming, tag, bounds = call
    ranks, words = tl.arange(0, incoming.shape[0])[:, None], tl.arange(0, _WORDS)[None, :]
    _send(outgoing + words, payload, tag, ranks < RANKS)
    received = _receive(incoming + words, tag, ranks < RANKS, ranks, bounds)
    tl.store(calls + tl.program_id(0), tag)
    return received


@triton.jit
def _pack(x):
    if x.shape[1] == _WORDS:
        payload = x.to(tl.int32, bitcast=True)
    else:
        low, high = tl.split(tl.reshape(x.to(tl.int16, bitcast=True).to(tl.int32), [x.shape[0], _WORDS, 2]))
        payload = (high << 16) | (low & 0xFFFF)
    return payload


@triton.jit
def _unpack(payload, dtype: tl.constexpr):
    """As float32."""
    if dtype == tl.float32:
        x = payload.to(tl.float32, bitcast=True)
    else:
        x = tl.interleave(payload.to(tl.int16), (payload >> 16).to(tl.int16)).to(dtype, bitcast=True).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["rank", "count"])
def _all_reduce(
    inboxes, calls, rules, late, rank, x, count,
    BLOCK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    call = _begin(inboxes, calls, rules, late, rank, RANKS, ROWS, PDL)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    terms = _exchange(call, calls, _pack(tl.load(x + places, places < count, 0.0)), RANKS)
    tl.store(x + places, tl.sum(_unpack(terms, x.dtype.element_ty), 0, keep_dims=True), places < count)


@triton.jit
def _row_total(own, squares, rank, bounds, PARTS: tl.constexpr):
    """The sum of one number from each program of a row. They exchange those as ranks do, in this rank's memory."""
    channel, parts, full = tl.program_id(0), tl.arange(0, _WORDS)[None, :], tl.full([], 1, tl.int32)
    part, arriving = channel % PARTS, squares + channel * _EXTRA_WORDS + parts
    _send(squares + (channel - part + parts) * _EXTRA_WORDS + part, own.to(tl.int32, bitcast=True), full, parts < PARTS)
    terms = _receive(arriving, full, parts < PARTS, rank, bounds)
    _clear(arriving, parts < PARTS)
    return tl.sum(tl.sum(terms.to(tl.float32, bitcast=True), 0), 0)


@triton.jit(do_not_specialize=["rank"])
def _all_reduce_add_norm(
    inboxes, calls, rules, late, rank, squares, x, update, weight, total, out, eps, scale,
    X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    RANKS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A row has several programs, since one multiprocessor would take microseconds to send it to eight ranks."""
    token, columns = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, places = columns < WIDTH, token * WIDTH + columns
    factors = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    call = _begin(inboxes, calls, rules, late, rank, RANKS, ROWS, PDL)
    own, row = tl.load(update + places, inside, 0.0), tl.load(x + token * X_STRIDE + columns, inside, 0.0)
    terms = _unpack(_exchange(call, calls, _pack(own), RANKS), update.dtype.element_ty)
    row = row.to(tl.float32) + tl.sum(terms, 0, keep_dims=True) * scale
    tl.store(total + places, row, inside)
    sum_squares = tl.sum(tl.sum(row * row, 0), 0)
    if PARTS > 1:
        sum_squares = _row_total(sum_squares, squares, rank, call[3], PARTS)
    tl.store(out + places, row * tl.rsqrt(sum_squares / WIDTH + eps) * factors, inside)


@triton.jit(do_not_specialize=["rank", "x", "count", "width", "stride"])
def _all_gather(
    inboxes, calls, rules, late, rank, x, out, count, width, stride,
    RANKS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    call = _begin(inboxes, calls, rules, late, rank, RANKS, ROWS, PDL)
    ranks, index = tl.arange(0, ROWS)[:, None], tl.program_id(0) * _WORDS + tl.arange(0, _WORDS)[None, :]
    rows, columns = index // width, index % width
    received = _exchange(call, calls, tl.load(x + rows * stride + columns, index < count, 0), RANKS)
    tl.store(out + (rows * RANKS + ranks) * width + columns, received, (index < count) & (ranks < RANKS))


@triton.jit(do_not_specialize=["rank", "lses", "tokens", "token_stride", "head_stride"])
def _merge_shards(
    inboxes, calls, rules, late, rank, x, lses, out, out_lses, tokens, token_stride, head_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr, RANKS: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK values of the output. A row is one token's one head, whose LSE goes in an extra word."""
    call = _begin(inboxes, calls, rules, late, rank, RANKS, ROWS, PDL)
    outgoing, incoming, tag, bounds = call
    ranks, start, rows = tl.arange(0, ROWS)[:, None], tl.program_id(0) * BLOCK, tokens * HEADS
    first, last, extra = start // DIM, tl.minimum((start + BLOCK - 1) // DIM, rows - 1), tl.arange(0, _EXTRA_WORDS)
    row, index = first + extra[None, :], start + tl.arange(0, BLOCK)[None, :]
    has_row, inside = (ranks < RANKS) & (row <= last), index < rows * DIM
    lse = tl.load(lses + row // HEADS * token_stride + (ranks * HEADS + row % HEADS) * head_stride, has_row, 0.0)
    places = (index // (HEADS * DIM) * RANKS + ranks) * (HEADS * DIM) + index % (HEADS * DIM)
    places = tl.max_contiguous(places, [1, RUN])  # wider loads would leave the values in other threads than their words
    payload = _pack(tl.load(x + places, inside & (ranks < RANKS), 0.0))
    _send(outgoing + _WORDS + extra[None, :], lse.to(tl.int32, bitcast=True), tag, has_row)
    outputs = _unpack(_exchange(call, calls, payload, RANKS), x.dtype.element_ty)

    # Each word reads its own row's LSEs, so that they lie in the thread that needs them.
    word_start = start + tl.arange(0, _WORDS)[None, :] * (BLOCK // _WORDS)
    word_row = tl.minimum(word_start // DIM, last)
    shards = _receive(incoming + _WORDS + word_row - first, tag, ranks < RANKS, ranks, bounds)
    _clear(incoming + _WORDS + extra[None, :], has_row)  # not every call writes these
    shards = tl.where(ranks < RANKS, shards.to(tl.float32, bitcast=True), float("-inf"))
    top = tl.max(shards, 0, keep_dims=True)
    top = tl.where(top == float("-inf"), 0.0, top)  # a padding row is empty on every shard
    weights = tl.exp(shards - top)
    mass = tl.sum(weights, 0, keep_dims=True)
    weights /= tl.where(mass == 0, 1.0, mass)
    if BLOCK > _WORDS:
        weights = tl.interleave(weights, weights)
    tl.store(out + index, tl.sum(outputs * weights, 0, keep_dims=True), inside)
    tl.store(out_lses + word_row, top + tl.log(mass), word_start == word_row * DIM)


def _launch(kernel: Any, box: Mailbox, channels: int, *arguments: Any) -> None:
    ranks = len(box.inboxes)
    launch(kernel, channels)(
        box.inboxes, box.calls, box.rules, box.late, box.rank, *arguments, ranks, next_power_of_2(ranks),
        num_warps=_WARPS, num_stages=1, **pdl(box.inboxes.device),
    )  # fmt: skip


def _block(x: Tensor) -> int:
    return mailbox.CHANNEL_PAYLOAD // x.itemsize


def all_reduce(box: Mailbox, x: Tensor) -> Tensor:
    """In place. Every rank adds the same terms in the same order, in float32, and so gets the same bits."""
    assert x.is_contiguous()
    _launch(_all_reduce, box, channels_for(x.nbytes), x, x.numel(), _block(x))
    return x


def all_reduce_add_norm(box: Mailbox, norm: AddNorm) -> tuple[Tensor, Tensor]:
    """As `add_rms_norm`, where `norm.update` is this rank's term of the update."""
    assert norm.update is not None
    x, update, (tokens, width) = norm.residual, norm.update.contiguous(), norm.residual.shape
    total, out, parts = x.new_empty(tokens, width), x.new_empty(tokens, width), channels_for(width * update.itemsize)
    _launch(
        _all_reduce_add_norm, box, tokens * parts, box.squares, x, update, norm.weight, total, out, norm.eps,
        float(norm.scale), x.stride(0), width, parts, _block(update),
    )  # fmt: skip
    return out, total


def all_gather(box: Mailbox, x: Tensor) -> Tensor:
    """From [rows, width] to [rows, ranks, width]. A row is a whole number of 32-bit words, of any type."""
    aligned = x.stride(1) == 1 and not (x.storage_offset() * x.itemsize % 4 or x.stride(0) * x.itemsize % 4)
    words = (x if aligned else x.new_empty(x.shape).copy_(x)).view(torch.int32)
    out = words.new_empty(len(x), len(box.inboxes), words.shape[1])
    _launch(_all_gather, box, channels_for(x.nbytes), words, out, words.numel(), words.shape[1], words.stride(0))
    return out.view(x.dtype)


def merge_shards(box: Mailbox, outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """From [tokens, ranks * heads, dim] over this rank's keys to [tokens, heads, dim] over all, with their LSEs."""
    tokens, heads, dim = len(outputs), outputs.shape[1] // len(box.inboxes), outputs.shape[2]
    out, out_lses = outputs.new_empty(tokens, heads, dim), lses.new_empty(tokens, heads)
    _launch(
        _merge_shards, box, channels_for(out.nbytes), outputs.contiguous(), lses, out, out_lses, tokens,
        *lses.stride(), heads, dim, _block(out), math.gcd(dim, 8 // out.itemsize),
    )  # fmt: skip
    return out, out_lses
