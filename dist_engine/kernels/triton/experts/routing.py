"""Chooses each token's experts, and sorts the token-expert assignments by expert.

An assignment's number is `token * top_k + choice`. No shape depends on the routing, so all of this replays in a graph.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl

_INF = tl.constexpr(float("inf"))
_LOWEST_KEY = tl.constexpr(-(2**31))
_MOST_TOKENS_FOR_ONE_PROGRAM = 1024
_SUM_BLOCK = 1024


@triton.jit
def _sort_keys(x):
    """Integers in the order of these floats. A warp finds the largest integer in one instruction."""
    bits = (x + 0.0).to(tl.int32, bitcast=True)  # the addition turns -0 into 0
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _keep_best_groups(biased_scores, ACTIVE_GROUPS: tl.constexpr, SIGMOID: tl.constexpr):
    """Set the scores [groups, experts of a group] outside the best groups to -inf. A tie goes to the first group."""
    groups = tl.arange(0, biased_scores.shape[0])
    members = tl.arange(0, biased_scores.shape[1])
    group_scores, best_members = tl.max(biased_scores, 1, return_indices=True)
    if SIGMOID:
        group_scores += tl.max(tl.where(members[None, :] == best_members[:, None], -_INF, biased_scores), 1)
    is_better = group_scores[None, :] > group_scores[:, None]
    wins_tie = (group_scores[None, :] == group_scores[:, None]) & (groups[None, :] < groups[:, None])
    group_ranks = tl.sum((is_better | wins_tie).to(tl.int32), 1)
    return tl.where(group_ranks[:, None] < ACTIVE_GROUPS, biased_scores, -_INF)


@triton.jit
def _load_logits(logits, experts, mask, split_stride, SPLITS: tl.constexpr):
    total = tl.load(logits + experts, mask, -_INF).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(logits + split * split_stride + experts, mask, 0.0)
    return total


@triton.jit
def _sqrt_softplus(x):
    small = tl.exp(-tl.abs(x))
    log_1p = tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))  # the sum would lose its digits
    return tl.sqrt(tl.maximum(x, 0.0) + log_1p)


@triton.jit
def _times_listed(listed, experts, TOP_K: tl.constexpr):
    times = tl.zeros(experts.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        times += (experts == tl.load(listed + choice)).to(tl.float32)
    return times


@triton.jit(do_not_specialize=["split_stride"])
def _select_experts(
    logits, bias, expert_scales, listed, ids, weights, scale, split_stride,
    STRIDE: tl.constexpr, SPLITS: tl.constexpr, GROUPS: tl.constexpr, ACTIVE_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, TOP_K: tl.constexpr, SCORING: tl.constexpr, NORMALIZE: tl.constexpr,
    SHARED: tl.constexpr, SHARED_GATE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program of one warp takes one token. Scores are a tile of [groups, experts of a group]."""
    num_experts: tl.constexpr = GROUPS * GROUP_SIZE
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    experts = groups * GROUP_SIZE + members
    exists = (groups < GROUPS) & (members < GROUP_SIZE)
    biases = 0.0 if bias is None else tl.load(bias + experts, exists, 0.0)
    await_inputs(PDL)
    logits += token * STRIDE
    x = _load_logits(logits, experts, exists, split_stride, SPLITS)
    if listed is not None:  # these scores only choose
        scores = _times_listed(listed + token * TOP_K, experts, TOP_K)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(x)
    elif SCORING == "sqrt_softplus":
        scores = _sqrt_softplus(x)
    else:
        largest = tl.max(x)
        scores = tl.exp(x - largest)
        denominator = tl.sum(scores)
        scores /= denominator
    # A graph's padding rows can hold NaN, and must still choose distinct experts that exist.
    biased_scores = tl.where(scores == scores, scores + biases, 0.0)
    biased_scores = tl.where(exists, biased_scores, -_INF)
    if ACTIVE_GROUPS < GROUPS:
        biased_scores = _keep_best_groups(biased_scores, ACTIVE_GROUPS, SCORING == "sigmoid")

    keys = tl.reshape(tl.where(exists, _sort_keys(biased_scores), _LOWEST_KEY), [experts.numel], can_reorder=False)
    candidates = tl.reshape(tl.where(exists, experts, num_experts), [experts.numel], can_reorder=False)
    choices = tl.arange(0, triton.next_power_of_2(TOP_K + SHARED))
    chosen = tl.full(choices.shape, num_experts, tl.int32)
    for choice in tl.static_range(TOP_K):
        expert = tl.min(tl.where(keys == tl.max(keys, 0), candidates, num_experts), 0)
        chosen = tl.where(choices == choice, expert, chosen)
        keys = tl.where(candidates == expert, _LOWEST_KEY, keys)

    is_routed = choices < TOP_K
    chosen_logits = _load_logits(logits, chosen, choices < TOP_K + SHARED_GATE, split_stride, SPLITS)
    if SCORING == "sigmoid":
        chosen_scores = tl.sigmoid(chosen_logits)
    elif SCORING == "sqrt_softplus":
        chosen_scores = _sqrt_softplus(chosen_logits)
    else:
        chosen_scores = tl.exp(chosen_logits - largest) / denominator
    if listed is not None:
        chosen_scores *= _times_listed(listed + token * TOP_K, chosen, TOP_K)
    if NORMALIZE:
        chosen_scores /= tl.sum(tl.where(is_routed, chosen_scores, 0.0)) + 1e-20
    if expert_scales is not None:
        chosen_scores *= tl.load(expert_scales + chosen, is_routed, 1.0)
    shared_weight = tl.sigmoid(chosen_logits) if SHARED_GATE else 1.0
    offsets = token * (TOP_K + SHARED) + choices
    tl.store(ids + offsets, chosen, choices < TOP_K + SHARED)
    tl.store(weights + offsets, tl.where(is_routed, chosen_scores * scale, shared_weight), choices < TOP_K + SHARED)


def select_experts(
    logits: Tensor,
    bias: Tensor | None,
    spec: MoESpec,
    expert_scales: Tensor | None = None,
    shared: bool = False,
    listed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    splits = logits if logits.ndim == 3 else logits.unsqueeze(0)
    tokens = splits.shape[1]
    ids = torch.empty(tokens, spec.active + shared, dtype=torch.int32, device=logits.device)
    weights = torch.empty_like(ids, dtype=torch.float32)
    launch(_select_experts, tokens)(
        splits, bias, expert_scales, listed, ids, weights, float(spec.scale), splits.stride(0),
        STRIDE=splits.stride(1), SPLITS=len(splits), GROUPS=spec.groups, ACTIVE_GROUPS=spec.active_groups,
        GROUP_SIZE=spec.count // spec.groups, TOP_K=spec.active, SCORING=spec.scoring,
        NORMALIZE=spec.normalize, SHARED=int(shared), SHARED_GATE=int(shared and splits.shape[2] > spec.count),
        num_warps=1, **pdl(logits.device),
    )  # fmt: skip
    return ids, weights


class Routing(NamedTuple):
    """A step's assignments, as the rank that holds the experts from `first` on sees them."""

    ids: Tensor  # int32 [tokens, top k]
    weights: Tensor  # float32 [tokens, top k]
    first: int
    lists: Tensor | None  # int32 [local experts, tokens]: each expert's assignments
    counts: Tensor | None  # int32 [local experts]: the lengths of those lists

    def most_tiles(self, local_experts: int, tile_size: int) -> int:
        """Return the most tiles that the lists can make, whatever the tokens have chosen."""
        assignments = self.ids.numel()
        by_assignments = min(local_experts, assignments) + assignments // tile_size
        return min(by_assignments, local_experts * cdiv(len(self.ids), tile_size), assignments)


@triton.jit(do_not_specialize=["first", "tokens"])
def _list_assignments(
    ids, lists, counts, first, tokens, TOP_K: tl.constexpr, BLOCK: tl.constexpr, ATOMIC: tl.constexpr, PDL: tl.constexpr
):
    """A program lists one expert's assignments among BLOCK tokens. A token chooses an expert once at most.

    With ATOMIC, several programs share a list, whose count starts at 0. No result depends on a list's order.
    """
    await_inputs(PDL)
    expert = tl.program_id(0)
    block_tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    assignments = tl.full([BLOCK], -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        chosen = tl.load(ids + block_tokens * TOP_K + choice, block_tokens < tokens, -1)
        assignments = tl.where(chosen == first + expert, block_tokens * TOP_K + choice, assignments)
    matches = assignments >= 0
    count = tl.sum(matches.to(tl.int32))
    if ATOMIC:
        start = tl.atomic_add(counts + expert, count, sem="relaxed")
    else:
        start = 0
        tl.store(counts + expert, count)
    positions = start + tl.cumsum(matches.to(tl.int32), 0) - 1
    tl.store(lists + expert * tokens + positions, assignments, matches)


def route(ids: Tensor, weights: Tensor, first: int, local_experts: int) -> Routing:
    tokens, top_k = ids.shape
    is_long = tokens > _MOST_TOKENS_FOR_ONE_PROGRAM
    lists = ids.new_empty(local_experts, tokens)
    counts = ids.new_zeros(local_experts) if is_long else ids.new_empty(local_experts)
    block = next((most for most in (32, 256) if tokens <= most), _MOST_TOKENS_FOR_ONE_PROGRAM)
    launch(_list_assignments, local_experts, cdiv(tokens, block))(
        ids, lists, counts, first, tokens, TOP_K=top_k, BLOCK=block, ATOMIC=is_long,
        num_warps=1 if block == 32 else 8, **pdl(ids.device),
    )  # fmt: skip
    return Routing(ids, weights, first, lists, counts)


@triton.jit
def find_tile(counts, tile, EXPERTS: tl.constexpr, TILE_SIZE: tl.constexpr):
    """With each expert's list cut into tiles, return a tile's expert, its start in the list, and the list's length.

    Past the last tile the length is 0.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    lengths = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(lengths, TILE_SIZE)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    earlier_tiles = tl.sum(tl.where(is_earlier, tiles, 0))
    return expert, (tile - earlier_tiles) * TILE_SIZE, tl.load(counts + expert, expert < EXPERTS, 0)


@triton.jit
def find_tile_if_routed(counts, tile, tokens, EXPERTS: tl.constexpr, TILE_SIZE: tl.constexpr):
    """As `find_tile`, but `counts` can be None. That is a dense layer: one expert, whose list is all tokens."""
    if counts is None:
        expert = 0
        start = tile * TILE_SIZE
        length = tokens
    else:
        expert, start, length = find_tile(counts, tile, EXPERTS, TILE_SIZE)
    return expert, start, length


@triton.jit
def has_local_expert(ids, token, first, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Whether a token has chosen any of the EXPERTS experts from `first` on."""
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))
    experts = tl.load(ids + token * TOP_K + choices, choices < TOP_K, -1) - first
    is_local = (experts >= 0) & (experts < EXPERTS)
    return tl.max(is_local.to(tl.int32), 0) > 0


@triton.jit(do_not_specialize=["first"])
def _sum_assignments(
    outputs, ids, out, first,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The grid is [tokens, programs that share a token's blocks of columns]."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    for start in range(tl.program_id(1) * BLOCK, HIDDEN, tl.num_programs(1) * BLOCK):
        columns = start + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for choice in tl.static_range(TOP_K):
            assignment = token * TOP_K + choice
            expert = tl.load(ids + assignment) - first
            is_written = (expert >= 0) & (expert < EXPERTS) & (columns < HIDDEN)
            term = tl.load(outputs + assignment * HIDDEN + columns, is_written, 0.0, eviction_policy="evict_first")
            total += term.to(tl.float32)
        tl.store(out + token * HIDDEN + columns, total, columns < HIDDEN)


def sum_assignments(outputs: Tensor, routing: Routing, local_experts: int) -> Tensor:
    """Add up `outputs` [assignments, hidden] for each token. The rows of other ranks' experts are not read.

    This is a kernel of its own because that is faster. With the last tile of each token adding up inside the GEMM,
    which then waits for its stores and for a counter, a layer takes 2 to 12 microseconds longer on an H100.
    """
    tokens, top_k = routing.ids.shape
    hidden = outputs.shape[1]
    out = outputs.new_empty(tokens, hidden)
    # An H100 starts under a million programs in a millisecond, so a long step gives each a whole token.
    programs_per_token = 1 if tokens > _MOST_TOKENS_FOR_ONE_PROGRAM else cdiv(hidden, _SUM_BLOCK)
    launch(_sum_assignments, tokens, programs_per_token)(
        outputs, routing.ids, out, routing.first,
        EXPERTS=local_experts, TOP_K=top_k, HIDDEN=hidden, BLOCK=_SUM_BLOCK, **pdl(out.device),
    )  # fmt: skip
    return out
