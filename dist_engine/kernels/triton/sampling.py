import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.ahead import launch
from dist_engine.kernels.sampling import MULTIPLIERS
from dist_engine.kernels.triton.launch import cdiv, next_power_of_2
from dist_engine.protocol import NOT_FINITE

_CHUNK = 2048
_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x):
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def _best_of_chunk(
    logits, temperatures, keys, thresholds, scores, tokens, stride, VOCAB: tl.constexpr, CHUNK: tl.constexpr
):
    chunk, row = tl.program_id(0), tl.program_id(1)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    score = tl.load(logits + row.to(tl.int64) * stride + ids, ids < VOCAB, -_INF).to(tl.float32)
    score = tl.where(score == score, score, _INF)  # so that a NaN wins, and the row is reported
    if thresholds is not None:
        score = tl.where((score < tl.load(thresholds + row)), -_INF, score)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        bits = _mix(_mix(ids ^ tl.load(keys + 2 * row)) + tl.load(keys + 2 * row + 1))
        uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))  # -log1p(-uniform)
        score = score * (1 / temperature) - tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))
    best, place = tl.max(score, 0, return_indices=True)
    tl.store(scores + row * tl.num_programs(0) + chunk, best)
    tl.store(tokens + row * tl.num_programs(0) + chunk, chunk * CHUNK + place)


@triton.jit
def _best_of_row(scores, tokens, out, CHUNKS: tl.constexpr, BLOCK: tl.constexpr):
    row, chunks = tl.program_id(0), tl.arange(0, BLOCK)
    score, best = tl.max(tl.load(scores + row * CHUNKS + chunks, chunks < CHUNKS, -_INF), 0, return_indices=True)
    tl.store(out + row, tl.where(score < _INF, tl.load(tokens + row * CHUNKS + best), _NOT_FINITE))


def sample_tokens(logits: Tensor, temperatures: Tensor, keys: Tensor, thresholds: Tensor | None = None) -> Tensor:
    rows, vocab = logits.shape
    chunks = cdiv(vocab, _CHUNK)
    scores, tokens, out = temperatures.new_empty(rows, chunks), keys.new_empty(rows, chunks), keys.new_empty(rows)
    launch(_best_of_chunk, chunks, rows)(
        logits, temperatures, keys, thresholds, scores, tokens, logits.stride(0), vocab, _CHUNK
    )
    launch(_best_of_row, rows)(scores, tokens, out, chunks, next_power_of_2(chunks), num_warps=1)
    return out


@triton.jit
def _survey(row, pivot, top, sharpness, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the logits from `pivot` up, the lowest of those, and the highest of the others.

    A logit weighs exp((logit - top) * sharpness), so a sharpness of 0 counts them.
    """
    weight = tl.zeros([BLOCK], tl.float32)
    above, below = tl.full([BLOCK], _INF, tl.float32), tl.full([BLOCK], -_INF, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -_INF).to(tl.float32)
        kept = (x >= pivot) & (x > -_INF)
        weight += tl.where(kept, tl.exp(tl.where(kept, x - top, 0.0) * sharpness), 0.0)
        above, below = tl.minimum(above, tl.where(kept, x, _INF)), tl.maximum(below, tl.where(kept, -_INF, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _bisect(row, low, top, sharpness, wanted, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest logit from which up the weight reaches `wanted`. The bounds snap to logits, so it ends exactly."""
    high = top
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        weight, above, below = _survey(row, pivot, top, sharpness, VOCAB, BLOCK)
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _find_thresholds(
    logits, temperatures, top_ks, top_ps, min_ps, thresholds, stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * stride
    temperature, top_k = tl.load(temperatures + index), tl.load(top_ks + index)
    top_p, min_p = tl.load(top_ps + index), tl.load(min_ps + index)
    threshold = -_INF
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        _, _, top = _survey(row, _INF, 0.0, 0.0, VOCAB, BLOCK)
        _, threshold, _ = _survey(row, top + temperature * tl.log(min_p), top, 0.0, VOCAB, BLOCK)
        if top_k > 0:
            threshold = _bisect(row, threshold, top, 0.0, top_k.to(tl.float32), VOCAB, BLOCK)
        if top_p < 1:
            mass, _, _ = _survey(row, threshold, top, 1 / temperature, VOCAB, BLOCK)
            threshold = _bisect(row, threshold, top, 1 / temperature, top_p * mass, VOCAB, BLOCK)
    tl.store(thresholds + index, threshold)


def find_thresholds(logits: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    rows, vocab = logits.shape
    thresholds = torch.empty_like(temperatures)
    launch(_find_thresholds, rows)(
        logits, temperatures, top_k, top_p, min_p, thresholds, logits.stride(0), vocab, 8192, num_warps=32
    )
    return thresholds
