"""A 16-bit GEMM for Hopper, which loads its tiles with the tensor memory accelerator (TMA).

Up to a few hundred tokens, cuBLAS's tiles often leave the last wave half empty. Here a program's outputs are a wide
and a narrow tile, whose sum can be nearly an equal share for each multiprocessor. The gated activation is fused in.

Its sums run along the depth in order, so it has the bits of the batch-invariant GEMM, and serves for that too.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.invariant import FIXED_POINT, ROUNDER, Leaves
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl

_DEPTH, _ROUNDER = tl.constexpr(64), tl.constexpr(ROUNDER)
# The counts of tokens up to one of these share their tiles. Start-up compiles a step in each range.
_BUCKETS = (64, 128, 256, 1024)
_COLUMNS = [(wide, narrow) for wide in (32, 64, 128, 256) for narrow in (0, 16, 32, 64) if narrow < wide]
# The sums that a thread has registers for, times the two threads of a token. One in fixed point takes three.
_MOST_SUMS, _MOST_IN_FIXED_POINT = 288, 128
# So many tiles of tokens run side by side and share their weights, which leaves room in L2 for their inputs.
_NEIGHBOURS = 16


@triton.jit
def _place(COLUMNS: tl.constexpr, TOKENS: tl.constexpr):
    """A program's first token and first output. Programs past the last token have nothing to do."""
    return (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TOKENS, tl.program_id(1) * COLUMNS


@triton.jit
def _add_products(sums, up_sums, inputs, weight, first, at, N: tl.constexpr, ACTIVATION: tl.constexpr):
    sums = tl.dot(inputs, weight.load([first, at]).T, sums)
    if ACTIVATION is not None:
        up_sums = tl.dot(inputs, weight.load([N + first, at]).T, up_sums)
    return sums, up_sums


@triton.jit
def _store(out, y, up, bias, first_token, first, tokens, N: tl.constexpr, ACTIVATION: tl.constexpr):
    index, columns = first_token + tl.arange(0, y.shape[0])[:, None], first + tl.arange(0, y.shape[1])[None, :]
    y = epilogue(y, up, bias, tl.minimum(columns, N - 1), N, ACTIVATION)
    tl.store(out + index.to(tl.int64) * N + columns, y, (index < tokens) & (columns < N))


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, wide, narrow, bias, out, tokens, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`wide` and `narrow` describe the same weight, in tiles of either size."""
    first_token, first = _place(WIDE + NARROW, TOKENS)
    await_inputs(PDL)
    if first_token >= tokens:
        return
    y, more = tl.zeros([TOKENS, WIDE], tl.float32), tl.zeros([TOKENS, NARROW if NARROW else 16], tl.float32)
    up, more_up = y, more
    for at in range(0, K, _DEPTH):
        inputs = x.load([first_token, at])
        y, up = _add_products(y, up, inputs, wide, first, at, N, ACTIVATION)
        if NARROW:
            more, more_up = _add_products(more, more_up, inputs, narrow, first + WIDE, at, N, ACTIVATION)
    _store(out, y, up, bias, first_token, first, tokens, N, ACTIVATION)
    if NARROW:
        _store(out, more, more_up, bias, first_token, first + WIDE, tokens, N, ACTIVATION)


@triton.jit(do_not_specialize=["tokens"])
def _sum_leaves(
    x, weight, bias, out, bounds, tokens, N: tl.constexpr, LEAVES: tl.constexpr, SPLITS: tl.constexpr,
    TOKENS: tl.constexpr, WIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """In fixed point. SPLITS programs share the leaves and add to zeros. With one loop, no leaf waits for loads."""
    first_token, first = _place(WIDE, TOKENS)
    split, first = first // WIDE % SPLITS, first // WIDE // SPLITS * WIDE
    index, columns = first_token + tl.arange(0, TOKENS)[:, None], first + tl.arange(0, WIDE)[None, :]
    await_inputs(PDL)
    if first_token >= tokens:
        return
    leaf = split * LEAVES // SPLITS
    start, stop = tl.load(bounds + leaf), tl.load(bounds + (split + 1) * LEAVES // SPLITS)
    end = tl.load(bounds + leaf + 1)
    y, total = tl.zeros([TOKENS, WIDE], tl.float32), tl.zeros([TOKENS, WIDE], tl.float64)
    for at in range(start, stop, _DEPTH):
        y = tl.dot(x.load([first_token, at]), weight.load([first, at]).T, y)
        if at + _DEPTH == end:
            if bias is not None:
                y += tl.load(bias + columns, (columns < N) & (leaf == 0), 0.0).to(tl.float32)
            total += (y.to(tl.float64) + _ROUNDER) - _ROUNDER
            leaf += 1
            end, y = tl.load(bounds + tl.minimum(leaf + 1, LEAVES)), tl.zeros([TOKENS, WIDE], tl.float32)
    places, inside = out + index.to(tl.int64) * N + columns, (index < tokens) & (columns < N)
    if SPLITS > 1:
        tl.atomic_add(places, total, inside, sem="relaxed")
    else:
        tl.store(places, total, inside)


class Tiling(NamedTuple):
    tokens: int
    wide: int
    narrow: int
    splits: int  # of the leaves, over programs

    def programs(self, tokens: int, outputs: int) -> int:
        return cdiv(tokens, self.tokens) * cdiv(outputs, self.wide + self.narrow) * self.splits


@cache
def _tiling(tokens: int, outputs: int, depth: int, matrices: int, leaves: int, device: torch.device) -> Tiling:
    """The one that an H100 should take the least time for. With an activation there are two `matrices`."""

    def microseconds(tiling: Tiling) -> float:
        waves = cdiv(tiling.programs(tokens, outputs), gpu_of(device).multiprocessors)
        # A multiprocessor reads 64 bytes in a nanosecond, and the GPU 2,600. Atomic adds take longer than either.
        loaded = waves * (tiling.tokens + (tiling.wide + tiling.narrow) * matrices) / tiling.splits / 64
        added = 1.5 + tiling.splits * tokens * outputs / 250_000 if tiling.splits > 1 else 0
        return max(loaded, outputs * matrices / 2600) * depth * 2e-3 + added + loaded * 1e-3  # the last breaks ties

    # A narrow tile costs the tensor cores more than its share, which shows once they are the limit.
    columns = [each for each in _COLUMNS if not (each[1] and (leaves or tokens > 256))]
    columns = [each for each in columns if sum(each) * matrices <= (_MOST_IN_FIXED_POINT if leaves else _MOST_SUMS)]
    splits = [n for n in (1, 2, 4, 8) if n <= max(leaves, 1)]
    return min((Tiling(min(tokens, 128), *each, n) for each in columns for n in splits), key=microseconds)


def _tiling_for(x: Tensor, weight: Tensor, matrices: int, leaves: int = 0) -> Tiling:
    tokens = next((most for most in _BUCKETS if len(x) <= most), 8192)
    return _tiling(tokens, len(weight) // matrices, x.shape[1], matrices, leaves, x.device)


def suits(x: Tensor, weight: Tensor, leaves: Leaves | None = None) -> bool:
    """TMA needs rows that start at multiples of 16 bytes, and cannot end a tile within a row."""
    aligned = x.shape[1] % 8 == 0 and weight.is_contiguous() and weight.data_ptr() % 16 == 0
    whole = leaves is None or all(bound % _DEPTH.value == 0 for bound in leaves.bounds)
    return gpu_of(x.device).has_tma and x.itemsize == 2 and weight.numel() > 0 and len(x) > 32 and aligned and whole


def takes_one_wave(x: Tensor, weight: Tensor) -> bool:
    """For a gated layer."""
    programs = _tiling_for(x, weight, 2).programs(len(x), len(weight) // 2)
    return programs <= gpu_of(x.device).multiprocessors


def _inputs(x: Tensor, tiling: Tiling) -> TensorDescriptor:
    x = x.contiguous()
    return _tiles(x if x.data_ptr() % 16 == 0 else x.clone(), tiling.tokens)


def _tiles(matrix: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, _DEPTH.value])


def _launcher(kernel: triton.JITFunction, x: Tensor, outputs: int, matrices: int, tiling: Tiling) -> partial[None]:
    tiles, columns = cdiv(len(x), tiling.tokens), tiling.wide + tiling.narrow
    bands, stage = cdiv(tiles, _NEIGHBOURS), (tiling.tokens + columns * matrices) * _DEPTH.value * x.itemsize
    return partial(
        launch(kernel, cdiv(tiles, bands), cdiv(outputs, columns) * tiling.splits, bands),
        num_warps=tiling.tokens // 16,
        num_stages=min((gpu_of(x.device).shared_memory - 4096) // stage, 8),
        enable_fp_fusion=False,
        **pdl(x.device),
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    matrices = 2 if activation else 1
    tiling, out = _tiling_for(x, weight, matrices), x.new_empty(len(x), len(weight) // matrices)
    narrow = _tiles(weight, tiling.narrow) if tiling.narrow else None
    _launcher(_gemm, x, out.shape[1], matrices, tiling)(
        _inputs(x, tiling), _tiles(weight, tiling.wide), narrow, bias, out, *out.shape, x.shape[1], activation,
        tiling.tokens, tiling.wide, tiling.narrow,
    )  # fmt: skip
    return out


def row_parallel_linear(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: Leaves) -> Tensor:
    count = len(leaves.bounds) - 1
    tiling = _tiling_for(x, weight, 1, count)
    out = (x.new_zeros if tiling.splits > 1 else x.new_empty)(len(x), len(weight), dtype=FIXED_POINT)
    _launcher(_sum_leaves, x, len(weight), 1, tiling)(
        _inputs(x, tiling), _tiles(weight, tiling.wide), bias, out, leaves.on_device, *out.shape, count, tiling.splits,
        tiling.tokens, tiling.wide,
    )  # fmt: skip
    return out
