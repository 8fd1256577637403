"""Top-k, top-p and min-p thresholds, without a sort and with about one pass over the logits.

That pass finds the maximum of each group of neighbouring logits. The k highest maxima are k logits, so the threshold
is no lower than the last of them, and the same holds for a probability mass. Only the groups that reach such a bound
are listed and read again: about k for top-k, and all of them only for top-p on a flat distribution.

One search serves top-k and top-p. It looks for the threshold from which up the logits have a wanted total *weight*,
where a logit weighs exp((logit - max logit) * sharpness). A sharpness of 0 counts the logits, and a sharpness of
1 / temperature sums their unnormalised probabilities.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.sampling import Penalties
from dist_engine.kernels.triton.launch import cdiv, next_power_of_2
from dist_engine.kernels.triton.sampling.penalties import INF, load_logits, penalty_operands

_GROUP = tl.constexpr(128)
# The groups that a program takes at a time, in the first pass and in the search.
_SCAN_GROUPS = tl.constexpr(32)
_SEARCH_GROUPS = tl.constexpr(64)


@triton.jit
def _is_filtered(temperatures, top_ks, top_ps, min_ps, row):
    has_filter = (tl.load(top_ks + row) > 0) | (tl.load(top_ps + row) < 1) | (tl.load(min_ps + row) > 0)
    return (tl.load(temperatures + row) > 0) & has_filter


@triton.jit
def _group_maxima(
    logits, seen, counts, repetitions, presences, frequencies, temperatures, top_ks, top_ps, min_ps, maxima, stride,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Fill `maxima` [rows, groups], for the rows that have a filter."""
    row = tl.program_id(1)
    groups = tl.program_id(0) * _SCAN_GROUPS + tl.arange(0, _SCAN_GROUPS)
    if _is_filtered(temperatures, top_ks, top_ps, min_ps, row):
        # In one dimension, the penalties' loads take the layout of the logits', and nothing goes through shared memory.
        ids = tl.program_id(0) * _SCAN_GROUPS * _GROUP + tl.arange(0, _SCAN_GROUPS * _GROUP)
        row_logits = logits + row.to(tl.int64) * stride
        x = load_logits(row_logits, seen, counts, repetitions, presences, frequencies, row, ids, VOCAB)
        tl.store(maxima + row * GROUPS + groups, tl.max(tl.reshape(x, [_SCAN_GROUPS, _GROUP]), 1), groups < GROUPS)


@triton.jit
def _partition(x, pivot, max_logit, sharpness):
    """Return the weights of the logits from `pivot` up, those logits, and the others.

    Elsewhere the three hold 0, +inf and -inf, which a sum, a minimum and a maximum ignore.
    """
    is_kept = (x >= pivot) & (x > -INF)
    weights = tl.where(is_kept, tl.exp(tl.where(is_kept, x - max_logit, 0.0) * sharpness), 0.0)
    return weights, tl.where(is_kept, x, INF), tl.where(is_kept, -INF, x)


@triton.jit
def _weigh(source, pivot, max_logit, sharpness, VOCAB: tl.constexpr):
    """Return the weight of the logits from `pivot` up, the lowest of those, and the highest of the others.

    `source` is how many groups are listed, their list, and the row's arguments for `load_logits`. If VOCAB is None,
    it is the groups' maxima, and only those are weighed.
    """
    if VOCAB is None:
        weights, kept, dropped = _partition(source, pivot, max_logit, sharpness)
    else:
        num_listed = source[0]
        listed = source[1]
        index = tl.arange(0, _SEARCH_GROUPS * _GROUP)
        weights = tl.zeros([_SEARCH_GROUPS * _GROUP], tl.float32)
        kept = weights + INF
        dropped = weights - INF
        for first_entry in range(0, num_listed, _SEARCH_GROUPS):
            entries = first_entry + index // _GROUP
            # Past the list's end stands a group that is past the vocabulary.
            groups = tl.load(listed + entries, entries < num_listed, tl.cdiv(VOCAB, _GROUP))
            x = load_logits(*source[2], groups * _GROUP + index % _GROUP, VOCAB)
            tile_weights, tile_kept, tile_dropped = _partition(x, pivot, max_logit, sharpness)
            weights += tile_weights
            kept = tl.minimum(kept, tile_kept)
            dropped = tl.maximum(dropped, tile_dropped)
    return tl.sum(weights), tl.min(kept), tl.max(dropped)


@triton.jit
def _bisect(source, floor, max_logit, sharpness, wanted, VOCAB: tl.constexpr):
    """Return the highest logit from which up the weight reaches `wanted`, or `floor` if none from there up does.

    The bounds snap to logits, so the search ends exactly.
    """
    total_weight, lowest, _ = _weigh(source, floor, max_logit, sharpness, VOCAB)
    low = tl.where(total_weight >= wanted, lowest, floor)
    high = tl.where(total_weight >= wanted, max_logit, floor)
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        weight, lowest_kept, highest_dropped = _weigh(source, pivot, max_logit, sharpness, VOCAB)
        low = tl.where(weight >= wanted, lowest_kept, low)
        high = tl.where(weight >= wanted, high, highest_dropped)
    return low


@triton.jit
def _list_groups(listed, maxima, threshold):
    """Fill `listed` with the groups that reach `threshold`, and return how many they are."""
    reaches = ((maxima >= threshold) & (maxima > -INF)).to(tl.int32)
    tl.debug_barrier()  # other threads read the list, before and after
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, maxima.shape[0]), reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _raise_threshold(
    threshold, num_listed, listed, row_operands, maxima, max_logit, sharpness, wanted, VOCAB: tl.constexpr
):
    """Return the threshold from which up the weight reaches `wanted`, and how many groups are listed afterwards."""
    if num_listed > _SEARCH_GROUPS:  # first shorten the list, by the maxima alone
        threshold = _bisect(maxima, threshold, max_logit, sharpness, wanted, None)
        num_listed = _list_groups(listed, maxima, threshold)
    return _bisect((num_listed, listed, row_operands), threshold, max_logit, sharpness, wanted, VOCAB), num_listed


@triton.jit
def _find_thresholds(
    logits, seen, counts, repetitions, presences, frequencies, temperatures, top_ks, top_ps, min_ps, all_maxima, lists,
    thresholds, stride, VOCAB: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one row. It raises the threshold for min-p, then for top-k, and then for top-p."""
    row = tl.program_id(0)
    groups = tl.arange(0, BLOCK)
    threshold = -INF
    if _is_filtered(temperatures, top_ks, top_ps, min_ps, row):
        temperature = tl.load(temperatures + row)
        top_k = tl.load(top_ks + row)
        top_p = tl.load(top_ps + row)
        maxima = tl.load(all_maxima + row * GROUPS + groups, groups < GROUPS, -INF)
        max_logit = tl.max(maxima)
        listed = lists + row * GROUPS
        row_operands = (logits + row.to(tl.int64) * stride, seen, counts, repetitions, presences, frequencies, row)
        if tl.abs(max_logit) < INF:
            threshold = max_logit + temperature * tl.log(tl.load(min_ps + row))
            num_listed = _list_groups(listed, maxima, threshold)
            if top_k > 0:
                threshold, num_listed = _raise_threshold(
                    threshold, num_listed, listed, row_operands, maxima, max_logit, 0.0, top_k.to(tl.float32), VOCAB
                )
            if top_p < 1:
                sharpness = 1 / temperature
                weight, _, _ = _weigh((num_listed, listed, row_operands), threshold, max_logit, sharpness, VOCAB)
                threshold, _ = _raise_threshold(
                    threshold, num_listed, listed, row_operands, maxima, max_logit, sharpness, top_p * weight, VOCAB
                )
    tl.store(thresholds + row, threshold)


def find_thresholds(
    logits: Tensor,
    temperatures: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    penalties: Penalties | None = None,
) -> Tensor:
    rows, vocab = logits.shape
    groups = cdiv(vocab, _GROUP.value)
    maxima = temperatures.new_empty(rows, groups)
    lists = top_k.new_empty(rows, groups)
    thresholds = torch.empty_like(temperatures)
    operands = (logits, *penalty_operands(penalties), temperatures, top_k, top_p, min_p)
    launch(_group_maxima, cdiv(groups, _SCAN_GROUPS.value), rows)(*operands, maxima, logits.stride(0), vocab, groups)
    launch(_find_thresholds, rows)(
        *operands, maxima, lists, thresholds, logits.stride(0), vocab, groups, next_power_of_2(groups), num_warps=16
    )
    return thresholds
