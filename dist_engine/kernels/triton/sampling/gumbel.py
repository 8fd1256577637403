"""Penalties, Gumbel noise and the argmax, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.sampling import MULTIPLIERS, TOKENS_PER_WORD, Penalties
from dist_engine.kernels.triton.launch import INTERPRETED, cdiv, next_power_of_2
from dist_engine.protocol import NOT_FINITE

_CHUNK = 2048
# Programs that share a row's history, and the tokens that each takes at a time.
_COUNTERS, _COUNTED = 8, 512
_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_PER_WORD = tl.constexpr(TOKENS_PER_WORD)
INF = tl.constexpr(float("inf"))


@triton.jit
def _count_tokens(table, histories, seen, counts, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """With `seen`, it marks a history's tokens and clears their counts. Without, it counts those of the output."""
    row = tl.program_id(0)
    start, end = tl.load(histories + 3 * row + (1 if seen is None else 0)), tl.load(histories + 3 * row + 2)
    counts += row.to(tl.int64) * VOCAB
    for first in range(start + tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        places = first + tl.arange(0, BLOCK)
        ids = tl.load(table + places, places < end, VOCAB)
        if seen is None:
            tl.atomic_add(counts + ids, 1, ids < VOCAB, sem="relaxed")
        else:
            words = seen + row * tl.cdiv(VOCAB, _PER_WORD) + ids // _PER_WORD
            tl.atomic_or(words, 1 << ids % _PER_WORD, ids < VOCAB, sem="relaxed")
            tl.store(counts + ids, 0, ids < VOCAB)


def count_tokens(table: Tensor, histories: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    rows = len(histories)
    seen, counts = table.new_zeros(rows, cdiv(vocab_size, TOKENS_PER_WORD)), table.new_empty(rows, vocab_size)
    for marks in (seen, None):
        launch(_count_tokens, rows, _COUNTERS)(table, histories, marks, counts, vocab_size, _COUNTED)
    return seen, counts


def unpacked(penalties: Penalties | None) -> tuple[Tensor | None, ...]:
    return (None,) * len(Penalties._fields) if penalties is None else penalties


@triton.jit
def load_logits(logits, seen, counts, repetitions, presences, frequencies, row, ids, VOCAB: tl.constexpr):
    """Some of a row's logits with their penalties. A NaN becomes +inf, so that it wins and the row is reported."""
    x = tl.load(logits + ids, ids < VOCAB, -INF).to(tl.float32)
    if seen is not None:
        repetition, presence = tl.load(repetitions + row), tl.load(presences + row)
        frequency = tl.load(frequencies + row)
        if (repetition != 1) | (presence != 0) | (frequency != 0):
            words = tl.load(seen + row * tl.cdiv(VOCAB, _PER_WORD) + ids // _PER_WORD, ids < VOCAB, 0)
            occurred = (words >> ids % _PER_WORD & 1) != 0
            factor = tl.where(occurred, tl.where(x > 0, 1 / repetition, repetition), 1.0)
            if (presence != 0) | (frequency != 0):
                count = tl.load(counts + row.to(tl.int64) * VOCAB + ids, occurred, 0).to(tl.float32)
                # Fused by hand, so that the kernel that finds a threshold and the one that applies it round alike.
                x = tl.fma(x, factor, tl.fma(count, -frequency, tl.where(count > 0, -presence, 0.0)))
            else:
                x *= factor
    return tl.where(x == x, x, INF)


@triton.jit
def _mix(x):
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def _log(x):
    """One instruction in place of twenty. It is off by under 4e-7 near 1, and elsewhere by 3 in the last place."""
    return tl.log(x) if INTERPRETED else libdevice.fast_logf(x)


@triton.jit
def _best_of_chunk(
    logits, seen, counts, repetitions, presences, frequencies, temperatures, keys, thresholds, winners, stride,
    FIRST_ID: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunk, row = tl.program_id(0), tl.program_id(1)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    logits += row.to(tl.int64) * stride
    score = load_logits(logits, seen, counts, repetitions, presences, frequencies, row, ids, VOCAB)
    temperature = tl.load(temperatures + row)
    if thresholds is not None:
        score = tl.where((score < tl.load(thresholds + row)), -INF, score)
        # The noise is most of the work, and most chunks have no logit left.
        temperature = tl.where(tl.max(score) > -INF, temperature, 0.0)
    if temperature > 0:
        bits = _mix(_mix((FIRST_ID + ids) ^ tl.load(keys + 2 * row)) + tl.load(keys + 2 * row + 1))
        uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))  # -log1p(-uniform)
        score = score * (1 / temperature) - _log(tl.where(uniform < 0.03, series, -_log(1 - uniform)))
    best, place = tl.max(score, 0, return_indices=True)
    winner = winners + (row * tl.num_programs(0) + chunk) * 2
    tl.store(winner, best)
    tl.store(winner + 1, (FIRST_ID + chunk * CHUNK + place).to(tl.float32))


@triton.jit
def _best(winners, stride, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The first of the best of some (score, token) pairs."""
    index = tl.arange(0, BLOCK)
    score, best = tl.max(tl.load(winners + index * stride, index < COUNT, -INF), 0, return_indices=True)
    return score, tl.load(winners + best * stride + 1)


@triton.jit
def _best_of_row(winners, out, CHUNKS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    score, token = _best(winners + row * CHUNKS * 2, 2, CHUNKS, BLOCK)
    tl.store(out + 2 * row, score)
    tl.store(out + 2 * row + 1, token)


def find_winners(
    logits: Tensor,
    temperatures: Tensor,
    keys: Tensor,
    first_id: int = 0,
    thresholds: Tensor | None = None,
    penalties: Penalties | None = None,
) -> Tensor:
    rows, vocab = logits.shape
    if not vocab:
        return temperatures.new_full((rows, 2), -torch.inf)
    chunks = cdiv(vocab, _CHUNK)
    winners, out = temperatures.new_empty(rows, chunks, 2), temperatures.new_empty(rows, 2)
    launch(_best_of_chunk, chunks, rows)(
        logits, *unpacked(penalties), temperatures, keys, thresholds, winners, logits.stride(0), first_id, vocab, _CHUNK
    )
    launch(_best_of_row, rows)(winners, out, chunks, next_power_of_2(chunks), num_warps=1)
    return out


@triton.jit
def _pick_tokens(winners, table, places, out, SHARDS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    score, token = _best(winners + 2 * row, 2 * tl.num_programs(0), SHARDS, BLOCK)
    is_finite = tl.abs(score) < INF
    tl.store(out + row, tl.where(is_finite, token.to(tl.int32), _NOT_FINITE))
    tl.store(table + tl.load(places + row), tl.where(is_finite, token.to(tl.int32), 0))


def pick_tokens(winners: Tensor, table: Tensor, places: Tensor) -> Tensor:
    out, shards = torch.empty_like(places), len(winners)
    launch(_pick_tokens, len(places))(
        winners.contiguous(), table, places, out, shards, next_power_of_2(shards), num_warps=1
    )
    return out
