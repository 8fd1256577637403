"""A pair is one token with one of its experts. No shape depends on the routing, so all of this replays in a graph."""

from typing import NamedTuple, TypeGuard

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dist_engine.config.model import MoESpec
from dist_engine.kernels.ahead import launch
from dist_engine.kernels.experts import NO_BIASES, ExpertBiases
from dist_engine.kernels.fp8 import WEIGHT_ONLY_TOKENS, Fp8Tensor, Matrix, dequantized, unpacked
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.packed import PackedTensor, is_worth_dequantizing
from dist_engine.kernels.triton import fp8, weight_only
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.fp8 import scaled_dot
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl, stages
from dist_engine.kernels.triton.unpack import Quantized, operands
from dist_engine.kernels.triton.weight_only import multiply
from dist_engine.kernels.triton.weight_only_tiles import Tiling, expert_tiling

_INF = tl.constexpr(float("inf"))


@triton.jit
def _select_experts(
    logits, bias, expert_scales, ids, weights, scale,
    GROUPS: tl.constexpr, ACTIVE_GROUPS: tl.constexpr, SIZE: tl.constexpr, ACTIVE: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS2: tl.constexpr, SIZE2: tl.constexpr, ACTIVE2: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token, groups, members = tl.program_id(0), tl.arange(0, GROUPS2), tl.arange(0, SIZE2)[None, :]
    experts, real = groups[:, None] * SIZE + members, (groups[:, None] < GROUPS) & (members < SIZE)
    x = tl.load(logits + token * GROUPS * SIZE + experts, real, -_INF).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = scores if bias is None else scores + tl.load(bias + experts, real, 0.0)
    # A graph's padding rows can hold NaN, and must still choose distinct, real experts.
    merits = tl.where(real, tl.where(merits == merits, merits, 0.0), -_INF)
    if ACTIVE_GROUPS < GROUPS:
        ratings, best = tl.max(merits, 1, return_indices=True)
        if SIGMOID:
            ratings += tl.max(tl.where(members == best[:, None], -_INF, merits), 1)
        tied = (ratings[None, :] == ratings[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((ratings[None, :] > ratings[:, None]) | tied).to(tl.int32), 1)
        merits = tl.where(ahead[:, None] < ACTIVE_GROUPS, merits, -_INF)
    choices = tl.arange(0, ACTIVE2)
    chosen, shares = tl.zeros([ACTIVE2], tl.int32), tl.zeros([ACTIVE2], tl.float32)
    for choice in range(ACTIVE):
        expert = tl.min(tl.where(real & (merits == tl.max(merits)), experts, GROUPS * SIZE))
        taken = real & (experts == expert)
        chosen = tl.where(choices == choice, expert, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(taken, scores, 0.0)), shares)
        merits = tl.where(taken, -_INF, merits)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen)
    tl.store(ids + token * ACTIVE + choices, chosen, choices < ACTIVE)
    tl.store(weights + token * ACTIVE + choices, shares * scale, choices < ACTIVE)


def select_experts(
    logits: Tensor, bias: Tensor | None, spec: MoESpec, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, size = len(logits), spec.count // spec.groups
    ids = torch.empty(tokens, spec.active, dtype=torch.int32, device=logits.device)
    weights = torch.empty_like(ids, dtype=torch.float32)
    launch(_select_experts, tokens)(
        logits, bias, expert_scales, ids, weights, float(spec.scale), spec.groups, spec.active_groups, size,
        spec.active, spec.scoring == "sigmoid", spec.normalize,
        *map(next_power_of_2, (spec.groups, size, spec.active)), num_warps=1, **pdl(logits.device),
    )  # fmt: skip
    return ids, weights


@triton.jit(do_not_specialize=["first", "tokens"])
def _list_pairs(ids, lists, counts, first, tokens, ACTIVE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program lists one expert's pairs. A token chooses an expert once at most, which bounds the list."""
    await_inputs(PDL)
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * ACTIVE, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        own = tl.load(ids + pairs, pairs < tokens * ACTIVE, -1) == first + expert
        tl.store(lists + expert * tokens + count + tl.cumsum(own.to(tl.int32), 0) - 1, pairs, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def find_tile(counts, tile, HELD: tl.constexpr, HELD2: tl.constexpr, PAIRS: tl.constexpr):
    """With each expert's list cut into tiles: a tile's expert, its start in the list, and the list's length."""
    experts = tl.arange(0, HELD2)
    sizes = tl.load(counts + experts, experts < HELD, 0)
    tiles = tl.cdiv(sizes, PAIRS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    return expert, (tile - tl.sum(tl.where(earlier, tiles, 0))) * PAIRS, tl.sum(tl.where(experts == expert, sizes, 0))


@triton.jit
def _weights(pointers, tiles, first_row, start, K: tl.constexpr, DEPTH: tl.constexpr):
    """[depth, outputs]."""
    if tiles is not None:
        tile = tiles.load([first_row, start]).T
    elif K % DEPTH == 0:
        tile = tl.load(pointers + start)
    else:
        tile = tl.load(pointers + start, (start + tl.arange(0, DEPTH) < K)[:, None], 0.0)
    return tile


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, x_scales, matrices, tiles, scales, bias, out, weights, lists, counts, tokens, GROUP: tl.constexpr,
    HELD: tl.constexpr, HELD2: tl.constexpr, ACTIVE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A tile of one expert's pairs: through gate, up and activation, or, without ACTIVATION, down and weighted.

    With `tiles`, a descriptor of the `matrices`, TMA loads the weights.
    """
    await_inputs(PDL)
    column_tiles: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    expert, place, length = find_tile(counts, tl.program_id(0) // column_tiles, HELD, HELD2, ROWS)
    if expert >= HELD:
        return
    rows = place + tl.arange(0, ROWS)
    real = rows < length
    pairs = tl.load(lists + expert * tokens + rows, real, 0).to(tl.int64)
    columns, depth = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    height: tl.constexpr = N if ACTIVATION is None else 2 * N
    sources, own = pairs if ACTIVATION is None else pairs // ACTIVE, expert.to(tl.int64) * height + columns % N
    a, b = x + sources[:, None] * K + depth[None, :], matrices + own[None, :] * K + depth[:, None]
    factors = own if scales is None else scales + own
    total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    first_row = expert * height + tl.program_id(0) % column_tiles * COLUMNS
    for start in range(0, K, DEPTH):
        left = tl.load(a + start) if K % DEPTH == 0 else tl.load(a + start, (start + depth < K)[None, :], 0.0)
        right = _weights(b, tiles, first_row, start, K, DEPTH)
        total = scaled_dot(left, right, total, factors, start, HELD * height, GROUP)
        if ACTIVATION is not None:
            right = _weights(b + N * K, tiles, first_row + N, start, K, DEPTH)
            up = scaled_dot(left, right, up, factors + N, start, HELD * height, GROUP)
    if scales is not None and not GROUP:
        total *= tl.load(factors)[None, :]
        if ACTIVATION is not None:
            up *= tl.load(factors + N)[None, :]
    if x_scales is not None:
        total, up = total * tl.load(x_scales + sources)[:, None], up * tl.load(x_scales + sources)[:, None]
    total = epilogue(total, up, bias, own[None, :], N, ACTIVATION)
    if ACTIVATION is None:
        total *= tl.load(weights + pairs)[:, None]
    tl.store(out + pairs[:, None] * N + columns[None, :], total, real[:, None] & (columns < N)[None, :])


@triton.jit(do_not_specialize=["first", "tokens"])
def _weight_only_gemm(
    values, scales, factors, bias, x, out, ids, weights, lists, counts, first, tokens,
    HELD: tl.constexpr, HELD2: tl.constexpr, ACTIVE: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """As `_gemm`. One token needs no lists, since each of its pairs is a tile."""
    await_inputs(PDL)
    gated: tl.constexpr = ACTIVATION is not None
    height: tl.constexpr = 2 * N if gated else N
    outputs: tl.constexpr = ROWS // SLICES // (2 if gated else 1)
    tile, first_output = tl.program_id(0) // tl.cdiv(N, outputs), tl.program_id(0) % tl.cdiv(N, outputs) * outputs
    if lists is None:
        expert, place, length = tl.load(ids + tile) - first, 0, 1
    else:
        expert, place, length = find_tile(counts, tile, HELD, HELD2, PAIRS)
    if (expert < 0) | (expert >= HELD):
        return
    index, sliced = place + tl.arange(0, PAIRS), place + tl.arange(0, PAIRS * SLICES) // SLICES
    if lists is None:
        pairs, sources = tile + index, tile + sliced
    else:
        pairs = tl.load(lists + expert * tokens + index, index < length, 0)
        sources = tl.load(lists + expert * tokens + sliced, sliced < length, 0)
    y, up = multiply(
        (values, scales, factors), expert * height, first_output, x, sources.to(tl.int64) // PAIRS_PER_INPUT,
        sliced < length, None, 0, K, HELD * height, N, K, WIDTH, KIND, GROUP, gated, ROWS, SLICES, DEPTH, STAGES,
    )  # fmt: skip
    rows = first_output + tl.arange(0, outputs)[:, None]
    y = epilogue(y, up, bias, expert * height + tl.minimum(rows, N - 1), N, ACTIVATION)
    if not gated:
        y *= tl.load(weights + pairs)[None, :]
    tl.store(out + pairs[None, :].to(tl.int64) * N + rows, y, (rows < N) & (index < length)[None, :])


@triton.jit(do_not_specialize=["first"])
def _sum_pairs(
    outputs,
    ids,
    out,
    first,
    HELD: tl.constexpr,
    ACTIVE: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(ACTIVE):
        held = tl.load(ids + token * ACTIVE + choice) - first
        written = (held >= 0) & (held < HELD) & (columns < HIDDEN)
        total += tl.load(outputs + (token * ACTIVE + choice) * HIDDEN + columns, written, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total, columns < HIDDEN)


def _tiling(
    tokens: int, pairs: int, held: int, dtype: torch.dtype, quantized: bool
) -> tuple[int, int, int, int, int, int]:
    """Rows, gate columns, down columns, depth, warps and stages."""
    if dtype == torch.float32:
        return 16, 32, 32, 32, 4, 2
    if pairs <= 16:  # few experts run, so narrow tiles spread them over the GPU
        return 16, 32, 32, 256, 4, 3
    if pairs <= 24 * held or (quantized and tokens <= WEIGHT_ONLY_TOKENS):
        return 16, 64, 128, 128, 4, 3
    return (128, 64, 128, 128, 8, 4) if quantized else (128, 128, 256, 64, 8, 4)


class Routing(NamedTuple):
    ids: Tensor  # [tokens, active]
    weights: Tensor
    first: int  # the first expert that is held here
    lists: Tensor | None  # [held, tokens]: each expert's pairs
    counts: Tensor | None  # [held]


def route(ids: Tensor, weights: Tensor, first: int, held: int) -> Routing:
    (tokens, active), counts = ids.shape, ids.new_empty(held)
    lists = ids.new_empty(held, tokens)
    launch(_list_pairs, held)(ids, lists, counts, first, tokens, active, 2048, num_warps=8, **pdl(ids.device))
    return Routing(ids, weights, first, lists, counts)


def _is_weight_only(matrices: Matrix, x: Tensor) -> TypeGuard[Quantized]:
    if isinstance(matrices, Fp8Tensor):
        return not fp8.is_native(matrices, x.dtype) and weight_only.suits(matrices)
    return isinstance(matrices, PackedTensor) and weight_only.suits(matrices)


def weight_only_gemm(
    x: Tensor,
    matrices: Quantized,
    bias: Tensor | None,
    activation: str | None,
    routing: Routing,
    tiling: Tiling | None = None,
) -> Tensor:
    """[pairs, outputs]. With an `activation`, `x` has a row for each token, and else for each pair."""
    (ids, weights, first, lists, counts), (held, height, _) = routing, matrices.shape
    (tokens, active), pairs = ids.shape, ids.numel()
    pairs_per_input = active if activation else 1
    if isinstance(matrices, PackedTensor) and matrices.order is not None:
        orders = matrices.order[(ids - first).clamp_(0, held - 1)].view(len(x), -1)
        x, pairs_per_input = x.gather(1, orders.long()).view(pairs, -1), 1
    tiling = tiling or expert_tiling(weight_only.problem_of(matrices, activation, x), tokens, active, held)
    *matrix, kind, group, depth = operands(matrices)
    out = x.new_empty(pairs, height // (2 if activation else 1))
    tiles = (
        pairs if lists is None else min(min(held, pairs) + pairs // tiling.tokens, held * cdiv(tokens, tiling.tokens))
    )
    launch(_weight_only_gemm, tiles * cdiv(height * tiling.slices, tiling.rows))(
        *matrix, bias, x.contiguous(), out, ids, weights, lists, counts, first, tokens, held, next_power_of_2(held),
        active, pairs_per_input, out.shape[1], depth, x.shape[1], kind, group, activation, tiling.tokens, tiling.rows,
        tiling.slices, tiling.depth, tiling.stages, num_warps=tiling.warps, **pdl(x.device),
    )  # fmt: skip
    return out


def _tiles(matrices: Tensor, rows: int, depth: int) -> TensorDescriptor | None:
    if gpu_of(matrices.device).has_tma and matrices.itemsize == 2 and matrices.shape[2] % 8 == 0:
        return TensorDescriptor.from_tensor(matrices.flatten(0, 1), [rows, depth])
    return None


def _multiply(x: Tensor, matrices: Matrix, bias: Tensor | None, activation: str | None, routing: Routing) -> Tensor:
    (tokens, active), pairs, (held, height, width) = routing.ids.shape, routing.ids.numel(), matrices.shape
    if _is_weight_only(matrices, x):
        reordered = isinstance(matrices, PackedTensor) and matrices.order is not None
        if reordered or not is_worth_dequantizing(min(pairs / held, tokens), matrices.shape.numel()):
            return weight_only_gemm(x, matrices, bias, activation, routing)
        matrices = weight_only.dequantize(matrices, x)
    elif not (isinstance(matrices, Fp8Tensor) and fp8.is_native(matrices, x.dtype)):
        matrices = dequantized(matrices, x.dtype)
    values, scales, group = unpacked(matrices)
    rows, gate_columns, down_columns, depth, warps, deep = _tiling(tokens, pairs, held, x.dtype, scales is not None)
    # Small tiles only wait for the weights, which they widen. Large ones multiply in FP8.
    inputs, input_scales, _ = unpacked(fp8.quantize(x)[0] if scales is not None and rows >= 64 else x)
    outputs, columns = (height // 2, gate_columns) if activation else (height, down_columns)
    out = x.new_empty(pairs, outputs)
    launch(_gemm, (min(held, pairs) + pairs // rows) * cdiv(outputs, columns))(
        inputs, input_scales, values, _tiles(values, columns, depth) if rows >= 64 else None, scales, bias, out,
        routing.weights, routing.lists, routing.counts, tokens, group, held, next_power_of_2(held), active, outputs,
        width, activation, rows, columns, fp8.depth_within(group, depth), num_warps=warps,
        num_stages=stages(x.device, deep), **pdl(x.device),
    )  # fmt: skip
    return out


def fused_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first: int,
    activation: str,
    biases: ExpertBiases = NO_BIASES,
) -> Tensor:
    (tokens, active), (held, hidden, width) = ids.shape, down.shape
    if not held or not width:
        return torch.zeros_like(x)
    if tokens == 1 and _is_weight_only(gate_up, x) and _is_weight_only(down, x):
        routing = Routing(ids, weights, first, None, None)
    else:
        routing = route(ids, weights, first, held)
    inner = _multiply(x, gate_up, biases[0], activation, routing)
    outputs, out = _multiply(inner, down, biases[1], None, routing), torch.empty_like(x)
    launch(_sum_pairs, tokens, cdiv(hidden, 512))(
        outputs, ids, out, first, held, active, hidden, 512, num_warps=2, **pdl(x.device)
    )
    return out
