"""Dispatch and combine through peer memory, in fixed slots. `kernels/triton/peer.py` has the protocol.

A token has as many channels as its hidden states fill. On each, every rank sends every rank a header: the token's top
k, as the receiver numbers its experts. The hidden states follow only if the header names an expert.

    message    | WORDS words of hidden states | top-k ids | top-k weights, in a dispatch |

So a token crosses only the links to its experts, and every call still hears from every rank, as the protocol needs.
A word is cleared once it is read, since it may not be written again before its tag comes round.

A program sends on all of its channels before it polls any.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels import mailbox
from dist_engine.kernels.mailbox import Mailbox
from dist_engine.kernels.triton.launch import cdiv, release_after_inputs
from dist_engine.kernels.triton.peer import begin_call, clear, launch_collective, receive, send, unpack

_WORDS = tl.constexpr(mailbox.WORDS)
# Where eight ranks are streams of one H100, two kernels of each must fit at once. It holds 528 of these programs.
_MAX_PROGRAMS = 32


@triton.jit
def _names_an_expert(headers, TOP_K: tl.constexpr):
    """Return [ranks, 1]: whether each header has an id."""
    is_id = (tl.arange(0, _WORDS)[None, :] < TOP_K) & (headers >= 0)
    return tl.max(is_id.to(tl.int32), 1, keep_dims=True) > 0


@triton.jit
def _send_messages(call, headers, states, HEADER_WORDS: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr):
    outgoing, _, tag, _ = call
    ranks = tl.arange(0, outgoing.shape[0])[:, None]
    words = tl.arange(0, _WORDS)[None, :]
    send(outgoing + _WORDS + words, headers, tag, (ranks < RANKS) & (words < HEADER_WORDS))
    send(outgoing + words, states, tag, (ranks < RANKS) & _names_an_expert(headers, TOP_K))


@triton.jit
def _receive_messages(call, counter, HEADER_WORDS: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr):
    """Return each rank's header and hidden states, which are 0 where it sent none. This ends the channel's call."""
    _, incoming, tag, limits = call
    ranks = tl.arange(0, incoming.shape[0])[:, None]
    words = tl.arange(0, _WORDS)[None, :]
    in_header = (ranks < RANKS) & (words < HEADER_WORDS)
    headers = receive(incoming + _WORDS + words, tag, in_header, ranks, limits)
    has_states = (ranks < RANKS) & _names_an_expert(headers, TOP_K)
    states = receive(incoming + words, tag, has_states, ranks, limits)
    clear(incoming + _WORDS + words, in_header)
    clear(incoming + words, has_states)
    tl.store(counter, tag)
    return headers, states


@triton.jit(do_not_specialize=["rank", "tokens"])
def _dispatch(
    inboxes, calls, timeout, gave_up_on, rank, x, ids, weights, bounds, slot_x, slot_ids, slot_weights, tokens,
    ROW_WORDS: tl.constexpr, TOKEN_CHANNELS: tl.constexpr, TOP_K: tl.constexpr,
    RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Every tensor is viewed as int32."""
    ranks = tl.arange(0, PADDED_RANKS)[:, None]
    words = tl.arange(0, _WORDS)[None, :]
    is_id = words < TOP_K
    is_weight = (words >= TOP_K) & (words < 2 * TOP_K)
    release_after_inputs(PDL)
    starts = tl.load(bounds + 2 * ranks, ranks < RANKS, 0)
    stops = tl.load(bounds + 2 * ranks + 1, ranks < RANKS, 0)

    for channel in range(tl.program_id(0), tokens * TOKEN_CHANNELS, tl.num_programs(0)):
        token = channel // TOKEN_CHANNELS
        columns = channel % TOKEN_CHANNELS * _WORDS + words
        token_ids = tl.load(ids + token * TOP_K + words, is_id, -1)
        token_weights = tl.load(weights + token * TOP_K + words - TOP_K, is_weight, 0)
        local_ids = tl.where((token_ids >= starts) & (token_ids < stops), token_ids - starts, -1)
        states = tl.load(x + token * ROW_WORDS + columns, columns < ROW_WORDS, 0)
        call = begin_call(inboxes, calls, timeout, gave_up_on, rank, channel, RANKS, PADDED_RANKS, False)
        _send_messages(call, tl.where(is_id, local_ids, token_weights), states, 2 * TOP_K, TOP_K, RANKS)

    for channel in range(tl.program_id(0), tokens * TOKEN_CHANNELS, tl.num_programs(0)):
        slots = ranks * tokens + channel // TOKEN_CHANNELS
        columns = channel % TOKEN_CHANNELS * _WORDS + words
        call = begin_call(inboxes, calls, timeout, gave_up_on, rank, channel, RANKS, PADDED_RANKS, False)
        headers, received = _receive_messages(call, calls + channel, 2 * TOP_K, TOP_K, RANKS)
        tl.store(slot_x + slots * ROW_WORDS + columns, received, (ranks < RANKS) & (columns < ROW_WORDS))
        keeps_header = (ranks < RANKS) & (channel % TOKEN_CHANNELS == 0)
        tl.store(slot_ids + slots * TOP_K + words, headers, keeps_header & is_id)
        tl.store(slot_weights + slots * TOP_K + words - TOP_K, headers, keeps_header & is_weight)


@triton.jit(do_not_specialize=["rank", "tokens"])
def _combine(
    inboxes, calls, timeout, gave_up_on, rank, slot_outputs, slot_ids, out, tokens,
    ROW_WORDS: tl.constexpr, TOKEN_CHANNELS: tl.constexpr, TOP_K: tl.constexpr,
    RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`slot_outputs` is viewed as int32. The ranks' terms are added in their order, in float32."""
    word_values: tl.constexpr = 32 // out.dtype.element_ty.primitive_bitwidth
    ranks = tl.arange(0, PADDED_RANKS)[:, None]
    words = tl.arange(0, _WORDS)[None, :]
    release_after_inputs(PDL)

    for channel in range(tl.program_id(0), tokens * TOKEN_CHANNELS, tl.num_programs(0)):
        slots = ranks * tokens + channel // TOKEN_CHANNELS
        columns = channel % TOKEN_CHANNELS * _WORDS + words
        headers = tl.load(slot_ids + slots * TOP_K + words, (ranks < RANKS) & (words < TOP_K), -1)
        states = tl.load(slot_outputs + slots * ROW_WORDS + columns, (ranks < RANKS) & (columns < ROW_WORDS), 0)
        call = begin_call(inboxes, calls, timeout, gave_up_on, rank, channel, RANKS, PADDED_RANKS, False)
        _send_messages(call, headers, states, TOP_K, TOP_K, RANKS)

    for channel in range(tl.program_id(0), tokens * TOKEN_CHANNELS, tl.num_programs(0)):
        call = begin_call(inboxes, calls, timeout, gave_up_on, rank, channel, RANKS, PADDED_RANKS, False)
        _, terms = _receive_messages(call, calls + channel, TOP_K, TOP_K, RANKS)
        total = tl.sum(unpack(terms, out.dtype.element_ty), 0, keep_dims=True)
        values = channel % TOKEN_CHANNELS * _WORDS * word_values + tl.arange(0, _WORDS * word_values)[None, :]
        row = out + channel // TOKEN_CHANNELS * ROW_WORDS * word_values
        tl.store(row + values, total, values < ROW_WORDS * word_values)


def _words(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.int32)


def _launch(kernel: Any, box: Mailbox, x: Tensor, top_k: int, *tensors: Tensor) -> None:
    """Launch a kernel on its `tensors`, for as many tokens as `x` has, and as wide."""
    tokens, row_words = _words(x).shape
    token_channels = cdiv(row_words, mailbox.WORDS)
    programs = min(tokens * token_channels, _MAX_PROGRAMS)
    launch_collective(kernel, box, programs, *tensors, tokens, row_words, token_channels, top_k)


def dispatch(box: Mailbox, x: Tensor, ids: Tensor, weights: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens, ids and weights of this rank's slots, [ranks * tokens, ...].

    `bounds` [ranks, 2] has the range of each rank's experts. The ids count from this rank's first, and others are -1.
    """
    slots = len(box.inboxes) * len(x)
    slot_x, slot_ids, slot_weights = (tensor.new_empty(slots, tensor.shape[1]) for tensor in (x, ids, weights))
    inputs = (_words(x), _words(ids), _words(weights), bounds)
    _launch(_dispatch, box, x, ids.shape[1], *inputs, _words(slot_x), slot_ids, _words(slot_weights))
    return slot_x, slot_ids, slot_weights


def combine(box: Mailbox, slot_outputs: Tensor, slot_ids: Tensor) -> Tensor:
    """Return each token's sum over the ranks that it was dispatched to. `slot_ids` are those from `dispatch`."""
    slots, hidden = slot_outputs.shape
    out = slot_outputs.new_empty(slots // len(box.inboxes), hidden)
    _launch(_combine, box, out, slot_ids.shape[1], _words(slot_outputs), slot_ids, out)
    return out
