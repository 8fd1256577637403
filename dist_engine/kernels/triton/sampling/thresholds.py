"""Top-k, top-p and min-p thresholds, without a sort and with about one pass over the logits.

That pass finds the maximum of each group of neighbouring logits. The k highest maxima are k logits, so the threshold
is no lower than the last of them, and the same holds for a probability mass. Only the groups that reach such a bound
are read again: about k for top-k, and all of them only for top-p on a flat distribution.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.sampling import Penalties
from dist_engine.kernels.triton.launch import cdiv, next_power_of_2
from dist_engine.kernels.triton.sampling.gumbel import INF, load_logits, unpacked

_GROUP = tl.constexpr(128)
# The groups that a program takes at a time, in the first pass and in the search.
_SCANNED, _SEARCHED = tl.constexpr(32), tl.constexpr(64)


@triton.jit
def _is_filtered(temperatures, top_ks, top_ps, min_ps, row):
    filters = (tl.load(top_ks + row) > 0) | (tl.load(top_ps + row) < 1) | (tl.load(min_ps + row) > 0)
    return (tl.load(temperatures + row) > 0) & filters


@triton.jit
def _group_maxima(
    logits, seen, counts, repetitions, presences, frequencies, temperatures, top_ks, top_ps, min_ps, maxima, stride,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    row, groups = tl.program_id(1), tl.program_id(0) * _SCANNED + tl.arange(0, _SCANNED)
    if _is_filtered(temperatures, top_ks, top_ps, min_ps, row):
        # In one dimension, the penalties' loads take the layout of the logits', and nothing goes through shared memory.
        ids = tl.program_id(0) * _SCANNED * _GROUP + tl.arange(0, _SCANNED * _GROUP)
        start = logits + row.to(tl.int64) * stride
        x = load_logits(start, seen, counts, repetitions, presences, frequencies, row, ids, VOCAB)
        tl.store(maxima + row * GROUPS + groups, tl.max(tl.reshape(x, [_SCANNED, _GROUP]), 1), groups < GROUPS)


@triton.jit
def _split(x, pivot, top, sharpness):
    """Each logit's weight if it reaches `pivot`, itself if it does, and itself if it does not.

    A logit weighs exp((logit - top) * sharpness), so a sharpness of 0 counts them.
    """
    kept = (x >= pivot) & (x > -INF)
    weight = tl.where(kept, tl.exp(tl.where(kept, x - top, 0.0) * sharpness), 0.0)
    return weight, tl.where(kept, x, INF), tl.where(kept, -INF, x)


@triton.jit
def _survey(source, pivot, top, sharpness, VOCAB: tl.constexpr):
    """The weight of the logits from `pivot` up, the lowest of those, and the highest of the others.

    `source` is how many groups are listed, their list, and the operands of a row. With no VOCAB it is their maxima.
    """
    if VOCAB is None:
        weight, above, below = _split(source, pivot, top, sharpness)
    else:
        count, listed, index = source[0], source[1], tl.arange(0, _SEARCHED * _GROUP)
        weight = tl.zeros([_SEARCHED * _GROUP], tl.float32)
        above, below = weight + INF, weight - INF
        for start in range(0, count, _SEARCHED):
            nth = start + index // _GROUP
            ids = tl.load(listed + nth, nth < count, tl.cdiv(VOCAB, _GROUP)) * _GROUP + index % _GROUP
            x = load_logits(*source[2], ids, VOCAB)
            more, kept, dropped = _split(x, pivot, top, sharpness)
            weight, above, below = weight + more, tl.minimum(above, kept), tl.maximum(below, dropped)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _bisect(source, low, top, sharpness, wanted, VOCAB: tl.constexpr):
    """The highest logit from which up the weight reaches `wanted`, or `low` if none from there up does.

    The bounds snap to logits, so it ends exactly.
    """
    total, lowest, _ = _survey(source, low, top, sharpness, VOCAB)
    low, high = tl.where(total >= wanted, lowest, low), tl.where(total >= wanted, top, low)
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        weight, above, below = _survey(source, pivot, top, sharpness, VOCAB)
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _list_groups(listed, maxima, bound):
    """Lists the groups that reach `bound`, and counts them."""
    reaches = ((maxima >= bound) & (maxima > -INF)).to(tl.int32)
    tl.debug_barrier()  # other threads read the list, before and after
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, maxima.shape[0]), reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _raise(threshold, count, listed, operands, maxima, top, sharpness, wanted, VOCAB: tl.constexpr):
    """The threshold from which up the weight reaches `wanted`, and how many groups are listed afterwards."""
    if count > _SEARCHED:
        threshold = _bisect(maxima, threshold, top, sharpness, wanted, None)
        count = _list_groups(listed, maxima, threshold)
    return _bisect((count, listed, operands), threshold, top, sharpness, wanted, VOCAB), count


@triton.jit
def _find_thresholds(
    logits, seen, counts, repetitions, presences, frequencies, temperatures, top_ks, top_ps, min_ps, all_maxima, lists,
    thresholds, stride, VOCAB: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, groups, threshold = tl.program_id(0), tl.arange(0, BLOCK), -INF
    if _is_filtered(temperatures, top_ks, top_ps, min_ps, row):
        temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
        maxima = tl.load(all_maxima + row * GROUPS + groups, groups < GROUPS, -INF)
        top, listed = tl.max(maxima), lists + row * GROUPS
        operands = logits + row.to(tl.int64) * stride, seen, counts, repetitions, presences, frequencies, row
        if tl.abs(top) < INF:
            threshold = top + temperature * tl.log(tl.load(min_ps + row))
            count = _list_groups(listed, maxima, threshold)
            if top_k > 0:
                wanted = top_k.to(tl.float32)
                threshold, count = _raise(threshold, count, listed, operands, maxima, top, 0.0, wanted, VOCAB)
            if top_p < 1:
                sharpness = 1 / temperature
                mass, _, _ = _survey((count, listed, operands), threshold, top, sharpness, VOCAB)
                threshold, _ = _raise(threshold, count, listed, operands, maxima, top, sharpness, top_p * mass, VOCAB)
    tl.store(thresholds + row, threshold)


def find_thresholds(
    logits: Tensor,
    temperatures: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    penalties: Penalties | None = None,
) -> Tensor:
    (rows, vocab), operands = logits.shape, (logits, *unpacked(penalties), temperatures, top_k, top_p, min_p)
    groups, thresholds = cdiv(vocab, _GROUP.value), torch.empty_like(temperatures)
    maxima, lists = temperatures.new_empty(rows, groups), top_k.new_empty(rows, groups)
    launch(_group_maxima, cdiv(groups, _SCANNED.value), rows)(*operands, maxima, logits.stride(0), vocab, groups)
    launch(_find_thresholds, rows)(
        *operands, maxima, lists, thresholds, logits.stride(0), vocab, groups, next_power_of_2(groups), num_warps=16
    )
    return thresholds
