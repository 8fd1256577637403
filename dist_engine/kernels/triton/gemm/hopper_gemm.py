"""A 16-bit GEMM for Hopper, which loads its tiles with the tensor memory accelerator (TMA).

Up to a few hundred tokens, cuBLAS's tiles often leave the last wave half empty. Here a program's outputs are a wide
and a narrow tile, whose sum can be nearly an equal share for each multiprocessor. The gated activation is fused in.

Its sums run along K in order, so it has the bits of the batch-invariant GEMM, and serves for that too.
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
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, round_up_to_bucket

_TILE_K = tl.constexpr(64)
_ROUNDER = tl.constexpr(ROUNDER)
# The counts of tokens up to one of these share their tiles. Start-up compiles a step in each range.
_BUCKETS = (64, 128, 256, 1024)
_TILE_WIDTHS = [(wide, narrow) for wide in (32, 64, 128, 256) for narrow in (0, 16, 32, 64) if narrow < wide]
# The sums that a thread has registers for, times the two threads of a token. One in fixed point takes three registers.
_MAX_SUMS = 288
_MAX_FIXED_POINT_SUMS = 128
# So many tiles of tokens run side by side and share their weights, which leaves room in L2 for their inputs.
_NEIGHBOURS = 16


@triton.jit
def _first_token(TILE_M: tl.constexpr):
    """Return this program's first token. The grid is [neighbouring tiles of tokens, tiles of outputs, such groups].

    It can be past the last token, which leaves the program nothing to do.
    """
    return (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILE_M


@triton.jit
def _accumulate(acc, up_acc, inputs, weight, first_output, k, N: tl.constexpr, ACTIVATION: tl.constexpr):
    acc = tl.dot(inputs, weight.load([first_output, k]).T, acc)
    if ACTIVATION is not None:
        up_acc = tl.dot(inputs, weight.load([N + first_output, k]).T, up_acc)
    return acc, up_acc


@triton.jit
def _store(out, acc, up_acc, bias, first_token, first_output, tokens, N: tl.constexpr, ACTIVATION: tl.constexpr):
    token = first_token + tl.arange(0, acc.shape[0])[:, None]
    outputs = first_output + tl.arange(0, acc.shape[1])[None, :]
    y = epilogue(acc, up_acc, bias, tl.minimum(outputs, N - 1), N, ACTIVATION)
    tl.store(out + token.to(tl.int64) * N + outputs, y, (token < tokens) & (outputs < N))


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, wide, narrow, bias, out, tokens, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_M: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`wide` and `narrow` describe the same weight, in tiles of either size."""
    first_token = _first_token(TILE_M)
    first_output = tl.program_id(1) * (WIDE + NARROW)
    await_inputs(PDL)
    if first_token >= tokens:
        return
    acc = tl.zeros([TILE_M, WIDE], tl.float32)
    narrow_acc = tl.zeros([TILE_M, NARROW if NARROW else 16], tl.float32)
    up_acc = acc
    narrow_up_acc = narrow_acc
    for k in range(0, K, _TILE_K):
        inputs = x.load([first_token, k])
        acc, up_acc = _accumulate(acc, up_acc, inputs, wide, first_output, k, N, ACTIVATION)
        if NARROW:
            narrow_acc, narrow_up_acc = _accumulate(
                narrow_acc, narrow_up_acc, inputs, narrow, first_output + WIDE, k, N, ACTIVATION
            )
    _store(out, acc, up_acc, bias, first_token, first_output, tokens, N, ACTIVATION)
    if NARROW:
        _store(out, narrow_acc, narrow_up_acc, bias, first_token, first_output + WIDE, tokens, N, ACTIVATION)


@triton.jit(do_not_specialize=["tokens"])
def _sum_leaves(
    x, weight, bias, out, leaf_bounds, tokens, N: tl.constexpr, LEAVES: tl.constexpr, K_SPLITS: tl.constexpr,
    TILE_M: tl.constexpr, WIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sum leaves in fixed point. K_SPLITS programs share them, and add to a zeroed `out`.

    One loop goes through all of a program's leaves, so that none waits for its first loads.
    """
    first_token = _first_token(TILE_M)
    grid_column = tl.program_id(1) * WIDE
    split = grid_column // WIDE % K_SPLITS
    first_output = grid_column // WIDE // K_SPLITS * WIDE
    token = first_token + tl.arange(0, TILE_M)[:, None]
    outputs = first_output + tl.arange(0, WIDE)[None, :]
    await_inputs(PDL)
    if first_token >= tokens:
        return
    leaf = split * LEAVES // K_SPLITS
    k_start = tl.load(leaf_bounds + leaf)
    k_stop = tl.load(leaf_bounds + (split + 1) * LEAVES // K_SPLITS)
    leaf_stop = tl.load(leaf_bounds + leaf + 1)
    y = tl.zeros([TILE_M, WIDE], tl.float32)
    total = tl.zeros([TILE_M, WIDE], tl.float64)
    for k in range(k_start, k_stop, _TILE_K):
        y = tl.dot(x.load([first_token, k]), weight.load([first_output, k]).T, y)
        if k + _TILE_K == leaf_stop:
            if bias is not None:
                y += tl.load(bias + outputs, (outputs < N) & (leaf == 0), 0.0).to(tl.float32)
            total += (y.to(tl.float64) + _ROUNDER) - _ROUNDER
            leaf += 1
            leaf_stop = tl.load(leaf_bounds + tl.minimum(leaf + 1, LEAVES))
            y = tl.zeros([TILE_M, WIDE], tl.float32)
    pointers = out + token.to(tl.int64) * N + outputs
    mask = (token < tokens) & (outputs < N)
    if K_SPLITS > 1:
        tl.atomic_add(pointers, total, mask, sem="relaxed")
    else:
        tl.store(pointers, total, mask)


class HopperTiling(NamedTuple):
    tokens: int
    wide: int
    narrow: int
    k_splits: int  # the programs that share a tile's leaves

    @property
    def outputs(self) -> int:
        return self.wide + self.narrow

    def programs(self, tokens: int, n: int) -> int:
        return cdiv(tokens, self.tokens) * cdiv(n, self.outputs) * self.k_splits


@cache
def _fastest_tiling(tokens: int, n: int, k: int, halves: int, num_leaves: int, device: torch.device) -> HopperTiling:
    """Return the tiling that an H100 should take the least time for. A gate-up matrix has two `halves`."""

    def microseconds(tiling: HopperTiling) -> float:
        waves = cdiv(tiling.programs(tokens, n), gpu_of(device).multiprocessors)
        # For one byte of every row: a multiprocessor reads 64 bytes in a nanosecond, and the whole GPU 2,600.
        multiprocessor_ns = waves * (tiling.tokens + tiling.outputs * halves) / tiling.k_splits / 64
        gpu_ns = n * halves / 2600
        loads = max(multiprocessor_ns, gpu_ns) * k * 2e-3
        atomic_adds = 1.5 + tiling.k_splits * tokens * n / 250_000 if tiling.k_splits > 1 else 0
        tie_break = multiprocessor_ns * 1e-3
        return loads + atomic_adds + tie_break

    # A narrow tile costs the tensor cores more than its share, which shows once they are the limit.
    allows_narrow = not num_leaves and tokens <= 256
    max_sums = _MAX_FIXED_POINT_SUMS if num_leaves else _MAX_SUMS
    split_counts = [splits for splits in (1, 2, 4, 8) if splits <= max(num_leaves, 1)]
    candidates = []
    for wide, narrow in _TILE_WIDTHS:
        if (allows_narrow or not narrow) and (wide + narrow) * halves <= max_sums:
            candidates += [HopperTiling(min(tokens, 128), wide, narrow, splits) for splits in split_counts]
    return min(candidates, key=microseconds)


def _tiling_for(x: Tensor, n: int, halves: int, num_leaves: int = 0) -> HopperTiling:
    tokens, k = x.shape
    return _fastest_tiling(round_up_to_bucket(tokens, _BUCKETS), n, k, halves, num_leaves, x.device)


def suits(x: Tensor, weight: Tensor, leaves: Leaves | None = None) -> bool:
    """Whether these kernels serve. TMA needs rows that are aligned to 16 bytes, and cannot end a tile within a row."""
    if not gpu_of(x.device).has_tma or x.itemsize != 2 or weight.numel() == 0 or len(x) <= 32:
        return False
    rows_are_aligned = x.shape[1] % 8 == 0 and weight.is_contiguous() and weight.data_ptr() % 16 == 0
    leaves_are_whole_tiles = leaves is None or all(bound % _TILE_K.value == 0 for bound in leaves.bounds)
    return rows_are_aligned and leaves_are_whole_tiles


def takes_one_wave(x: Tensor, gate_up: Tensor) -> bool:
    """Whether all programs of a gated layer run at once."""
    n = len(gate_up) // 2
    return _tiling_for(x, n, halves=2).programs(len(x), n) <= gpu_of(x.device).multiprocessors


def _descriptor(matrix: Tensor, tile_rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [tile_rows, _TILE_K.value])


def _input_descriptor(x: Tensor, tiling: HopperTiling) -> TensorDescriptor:
    x = x.contiguous()
    if x.data_ptr() % 16:
        x = x.clone()
    return _descriptor(x, tiling.tokens)


def _launcher(kernel: triton.JITFunction, x: Tensor, n: int, halves: int, tiling: HopperTiling) -> partial[None]:
    token_tiles = cdiv(len(x), tiling.tokens)
    groups = cdiv(token_tiles, _NEIGHBOURS)
    stage_bytes = (tiling.tokens + tiling.outputs * halves) * _TILE_K.value * x.itemsize
    return partial(
        launch(kernel, cdiv(token_tiles, groups), cdiv(n, tiling.outputs) * tiling.k_splits, groups),
        num_warps=tiling.tokens // 16,
        num_stages=min((gpu_of(x.device).shared_memory - 4096) // stage_bytes, 8),
        enable_fp_fusion=False,
        **pdl(x.device),
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    tokens, k = x.shape
    halves = 2 if activation else 1
    n = len(weight) // halves
    tiling = _tiling_for(x, n, halves)
    out = x.new_empty(tokens, n)
    wide = _descriptor(weight, tiling.wide)
    narrow = _descriptor(weight, tiling.narrow) if tiling.narrow else None
    _launcher(_gemm, x, n, halves, tiling)(
        _input_descriptor(x, tiling), wide, narrow, bias, out, tokens, n, k, activation,
        tiling.tokens, tiling.wide, tiling.narrow,
    )  # fmt: skip
    return out


def row_parallel_linear(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: Leaves) -> Tensor:
    tokens = len(x)
    n = len(weight)
    num_leaves = len(leaves.bounds) - 1
    tiling = _tiling_for(x, n, halves=1, num_leaves=num_leaves)
    allocate = x.new_zeros if tiling.k_splits > 1 else x.new_empty
    out = allocate(tokens, n, dtype=FIXED_POINT)
    _launcher(_sum_leaves, x, n, 1, tiling)(
        _input_descriptor(x, tiling), _descriptor(weight, tiling.wide), bias, out, leaves.on_device, tokens, n,
        num_leaves, tiling.k_splits, tiling.tokens, tiling.wide,
    )  # fmt: skip
    return out
