"""Penalties, Gumbel noise and the argmax, in one pass over the logits. A *winner* is a best score and its token."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.sampling import MULTIPLIERS, Penalties
from dist_engine.kernels.triton.launch import INTERPRETED, cdiv, next_power_of_2
from dist_engine.kernels.triton.sampling.penalties import INF, load_logits, penalty_operands
from dist_engine.protocol import NOT_FINITE

_CHUNK = 2048
_FIRST_MULTIPLIER = tl.constexpr(MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(MULTIPLIERS[1])
_NOT_FINITE = tl.constexpr(NOT_FINITE)


@triton.jit
def _hash(x):
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST_MULTIPLIER
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND_MULTIPLIER
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def _fast_log(x):
    """Take one instruction in place of twenty. It is off by under 4e-7 near 1, and elsewhere by 3 in the last place."""
    return tl.log(x) if INTERPRETED else libdevice.fast_logf(x)


@triton.jit
def _best_of_chunk(
    logits, seen, counts, repetitions, presences, frequencies, temperatures, keys, thresholds, winners, stride,
    FIRST_ID: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Fill `winners` [rows, chunks, 2]."""
    chunk = tl.program_id(0)
    row = tl.program_id(1)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    logits += row.to(tl.int64) * stride
    scores = load_logits(logits, seen, counts, repetitions, presences, frequencies, row, ids, VOCAB)
    temperature = tl.load(temperatures + row)
    if thresholds is not None:
        scores = tl.where(scores < tl.load(thresholds + row), -INF, scores)
        # The noise is most of the work, and most chunks have no logit left.
        temperature = tl.where(tl.max(scores) > -INF, temperature, 0.0)
    if temperature > 0:
        bits = _hash((FIRST_ID + ids) ^ tl.load(keys + 2 * row))
        bits = _hash(bits + tl.load(keys + 2 * row + 1))
        uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))  # -log1p(-uniform), near 0
        scores *= 1 / temperature
        exponential = tl.where(uniform < 0.03, series, -_fast_log(1 - uniform))
        scores -= _fast_log(exponential)
    best_score, best_index = tl.max(scores, 0, return_indices=True)
    winner = winners + (row * tl.num_programs(0) + chunk) * 2
    tl.store(winner, best_score)
    tl.store(winner + 1, (FIRST_ID + chunk * CHUNK + best_index).to(tl.float32))


@triton.jit
def _best_winner(winners, stride, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Return the best of COUNT winners. A tie goes to the first."""
    index = tl.arange(0, BLOCK)
    scores = tl.load(winners + index * stride, index < COUNT, -INF)
    best_score, best_index = tl.max(scores, 0, return_indices=True)
    return best_score, tl.load(winners + best_index * stride + 1)


@triton.jit
def _best_of_row(winners, out, CHUNKS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    score, token = _best_winner(winners + row * CHUNKS * 2, 2, CHUNKS, BLOCK)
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
    chunk_winners = temperatures.new_empty(rows, chunks, 2)
    out = temperatures.new_empty(rows, 2)
    launch(_best_of_chunk, chunks, rows)(
        logits, *penalty_operands(penalties), temperatures, keys, thresholds, chunk_winners, logits.stride(0),
        first_id, vocab, _CHUNK,
    )  # fmt: skip
    launch(_best_of_row, rows)(chunk_winners, out, chunks, next_power_of_2(chunks), num_warps=1)
    return out


@triton.jit
def _pick_tokens(winners, table, table_indices, out, SHARDS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    score, token = _best_winner(winners + 2 * row, 2 * tl.num_programs(0), SHARDS, BLOCK)
    is_finite = tl.abs(score) < INF
    tl.store(out + row, tl.where(is_finite, token.to(tl.int32), _NOT_FINITE))
    tl.store(table + tl.load(table_indices + row), tl.where(is_finite, token.to(tl.int32), 0))


def pick_tokens(winners: Tensor, table: Tensor, table_indices: Tensor) -> Tensor:
    shards = len(winners)
    out = torch.empty_like(table_indices)
    launch(_pick_tokens, len(table_indices))(
        winners.contiguous(), table, table_indices, out, shards, next_power_of_2(shards), num_warps=1
    )
    return out
