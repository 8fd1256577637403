"""Counts the tokens of requests' histories, and applies the penalties to logits as they are loaded."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.sampling import TOKENS_PER_WORD, Penalties
from dist_engine.kernels.triton.launch import cdiv

INF = tl.constexpr(float("inf"))
_TOKENS_PER_WORD = tl.constexpr(TOKENS_PER_WORD)
_PROGRAMS_PER_HISTORY = 8
_BLOCK = 512
_NO_PENALTIES = (None,) * len(Penalties._fields)


@triton.jit
def _count_tokens(table, histories, seen, counts, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """With `seen`, mark a history's tokens and clear their counts. Without, count the tokens of its output."""
    row = tl.program_id(0)
    start_column: tl.constexpr = 1 if seen is None else 0
    start = tl.load(histories + 3 * row + start_column)
    stop = tl.load(histories + 3 * row + 2)
    counts += row.to(tl.int64) * VOCAB
    for block_start in range(start + tl.program_id(1) * BLOCK, stop, tl.num_programs(1) * BLOCK):
        offsets = block_start + tl.arange(0, BLOCK)
        ids = tl.load(table + offsets, offsets < stop, VOCAB)
        if seen is None:
            tl.atomic_add(counts + ids, 1, ids < VOCAB, sem="relaxed")
        else:
            words = seen + row * tl.cdiv(VOCAB, _TOKENS_PER_WORD) + ids // _TOKENS_PER_WORD
            tl.atomic_or(words, 1 << (ids % _TOKENS_PER_WORD), ids < VOCAB, sem="relaxed")
            tl.store(counts + ids, 0, ids < VOCAB)


def count_tokens(table: Tensor, histories: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    rows = len(histories)
    seen = table.new_zeros(rows, cdiv(vocab_size, TOKENS_PER_WORD))
    counts = table.new_empty(rows, vocab_size)
    launch(_count_tokens, rows, _PROGRAMS_PER_HISTORY)(table, histories, seen, counts, vocab_size, _BLOCK)
    launch(_count_tokens, rows, _PROGRAMS_PER_HISTORY)(table, histories, None, counts, vocab_size, _BLOCK)
    return seen, counts


def penalty_operands(penalties: Penalties | None) -> tuple[Tensor | None, ...]:
    """Return the arguments of `load_logits` from `seen` to `frequencies`."""
    return _NO_PENALTIES if penalties is None else penalties


@triton.jit
def load_logits(logits, seen, counts, repetitions, presences, frequencies, row, ids, VOCAB: tl.constexpr):
    """Return some of a row's logits with their penalties. `logits` points at the row.

    A NaN becomes +inf, so that it wins and the row is reported.
    """
    x = tl.load(logits + ids, ids < VOCAB, -INF).to(tl.float32)
    if seen is not None:
        repetition = tl.load(repetitions + row)
        presence = tl.load(presences + row)
        frequency = tl.load(frequencies + row)
        if (repetition != 1) | (presence != 0) | (frequency != 0):
            words = tl.load(seen + row * tl.cdiv(VOCAB, _TOKENS_PER_WORD) + ids // _TOKENS_PER_WORD, ids < VOCAB, 0)
            has_occurred = ((words >> (ids % _TOKENS_PER_WORD)) & 1) != 0
            factor = tl.where(has_occurred, tl.where(x > 0, 1 / repetition, repetition), 1.0)
            if (presence != 0) | (frequency != 0):
                count = tl.load(counts + row.to(tl.int64) * VOCAB + ids, has_occurred, 0).to(tl.float32)
                # Fused by hand, so that the kernel that finds a threshold and the one that applies it round alike.
                shift = tl.fma(count, -frequency, tl.where(count > 0, -presence, 0.0))
                x = tl.fma(x, factor, shift)
            else:
                x *= factor
    return tl.where(x == x, x, INF)
