"""The residual streams' low-rank gates. `kernels/gated_streams.py` has the formulas.

| Step | Launches |
| --- | --- |
| One token | `_normalize_and_project`, whose K splits are the streams, and `_gate_and_mix` |
| More | `_add_and_normalize`, a linear layer, and `_gate_and_mix` |
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.gated_streams import StreamGates, StreamsRead
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.gemm.unquantized import linear
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl, prefetch_rows, stages

_DOWN_ROWS = 4


class _MixTiling(NamedTuple):
    max_tokens: float  # of the steps that it serves
    tokens: int
    columns: int  # of each stream
    rank: int


# With few tokens, narrow tiles spread the weights over all multiprocessors.
_MIX_TILINGS = (
    _MixTiling(max_tokens=1, tokens=1, columns=8, rank=512),
    _MixTiling(max_tokens=256, tokens=32, columns=16, rank=64),
    _MixTiling(max_tokens=float("inf"), tokens=64, columns=64, rank=64),
)


@triton.jit
def _normalize_stream(
    operands, row, stores, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, HAS_UPDATE: tl.constexpr
):
    """Return one stream of one token, [1, BLOCK], after the add and the norm. `row` counts all tokens' streams."""
    streams, update, write_weights, norm, new_streams, normalized, eps = operands
    columns = tl.arange(0, BLOCK)[None, :]
    mask = columns < HIDDEN
    x = tl.load(streams + row * HIDDEN + columns, mask, 0.0).to(tl.float32)
    norm_weights = tl.load(norm + row % STREAMS * HIDDEN + columns, mask, 0.0)
    if HAS_UPDATE:
        block_output = tl.load(update + row // STREAMS * HIDDEN + columns, mask, 0.0).to(tl.float32)
        x += block_output * tl.load(write_weights + row)
        tl.store(new_streams + row * HIDDEN + columns, x, mask & stores)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * norm_weights
    tl.store(normalized + row * HIDDEN + columns, x, mask & stores)
    return x


@triton.jit
def _add_and_normalize(
    streams, update, write_weights, norm, new_streams, normalized, eps,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, HAS_UPDATE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one stream of one token."""
    await_inputs(PDL)
    operands = (streams, update, write_weights, norm, new_streams, normalized, eps)
    _normalize_stream(operands, tl.program_id(0).to(tl.int64), True, STREAMS, HIDDEN, BLOCK, HAS_UPDATE)


@triton.jit
def _normalize_and_project(
    down, projected, streams, update, write_weights, norm, new_streams, normalized, eps,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, HAS_UPDATE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS outputs over one stream of the only token, and normalises that stream for itself."""
    stream = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    # Weights depend on no earlier kernel, so they are on their way before the input exists.
    pointers = down + (rows[:, None] * STREAMS + stream) * HIDDEN + columns
    weights = tl.load(pointers, (rows < WIDTH)[:, None] & (columns < HIDDEN), 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    operands = (streams, update, write_weights, norm, new_streams, normalized, eps)
    x = _normalize_stream(operands, stream, tl.program_id(0) == 0, STREAMS, HIDDEN, BLOCK, HAS_UPDATE)
    tl.store(projected + stream * WIDTH + rows, tl.sum(weights.to(tl.float32) * x, 1), rows < WIDTH)


@triton.jit
def _load_projected(projected, tokens, columns, mask, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    """Return the sum of the K splits. Only a step of one token has several."""
    total = tl.load(projected + tokens * WIDTH + columns, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(projected + (split + tokens) * WIDTH + columns, mask, 0.0)
    return total


@triton.jit(do_not_specialize=["num_tokens"])
def _gate_and_mix(
    up, projected, normalized, block_input, write_weights, num_tokens,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    STREAMS_BLOCK: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, TILE_RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of tokens, and the same COLUMNS of every stream. Its tiles are [those rows, tokens]."""
    first_column = tl.program_id(0) * COLUMNS
    token_range = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    tokens = token_range[None, :]
    is_token = tokens < num_tokens
    index = tl.arange(0, STREAMS_BLOCK * COLUMNS)
    is_row = (index // COLUMNS < STREAMS) & (first_column + index % COLUMNS < HIDDEN)
    rows = tl.where(is_row, index // COLUMNS * HIDDEN + first_column + index % COLUMNS, 0)
    if PDL:
        prefetch_rows(up, rows, 0, RANK, RANK_BLOCK)
    await_inputs(PDL)

    logits = tl.zeros([STREAMS_BLOCK * COLUMNS, TOKENS], tl.float32)
    for start in range(0, RANK, TILE_RANK):
        k = start + tl.arange(0, TILE_RANK)
        weights = tl.load(up + rows[:, None] * RANK + k[None, :], (k < RANK)[None, :], 0.0)
        is_input = (token_range < num_tokens)[:, None] & (k < RANK)[None, :]
        low = _load_projected(projected, token_range[:, None], k[None, :], is_input, WIDTH, SPLITS) / STREAMS
        low *= tl.sigmoid(low)
        if TOKENS == 1:
            logits += tl.sum(weights.to(tl.float32) * low, 1)[:, None]
        else:
            logits = tl.dot(weights, tl.trans(low.to(weights.dtype)), logits, input_precision="tf32x3")
    x = tl.load(normalized + tokens * (STREAMS * HIDDEN) + rows[:, None], is_token & is_row[:, None], 0.0)
    gated = tl.reshape(tl.sigmoid(logits) * x.to(tl.float32), [STREAMS_BLOCK, COLUMNS, TOKENS])
    columns = first_column + tl.arange(0, COLUMNS)[:, None]
    tl.store(block_input + tokens * HIDDEN + columns, tl.sum(gated, 0) / STREAMS, is_token & (columns < HIDDEN))

    if tl.program_id(0) == 0:
        streams = tl.arange(0, STREAMS_BLOCK)[:, None]
        mask = is_token & (streams < STREAMS)
        write_logits = _load_projected(projected, tokens, RANK + streams, mask, WIDTH, SPLITS) / STREAMS
        tl.store(write_weights + tokens * STREAMS + streams, 2 * tl.sigmoid(write_logits), mask)


def read_gated_streams(
    streams: Tensor, update: Tensor | None, write_weights: Tensor | None, gates: StreamGates
) -> StreamsRead:
    num_tokens = len(streams)
    num_streams, hidden = gates.norm.shape
    width = len(gates.down)
    has_update = update is not None
    streams = streams.contiguous()
    new_streams = torch.empty_like(streams) if has_update else streams
    normalized = torch.empty_like(streams)
    if update is None:  # the kernels then read neither
        update = streams
        write_weights = gates.norm
    block = next_power_of_2(hidden)
    operands = (streams, update.contiguous(), write_weights, gates.norm, new_streams, normalized, gates.eps)
    sizes = (num_streams, hidden, block, has_update)
    warps = min(max(block // 512, 1), 8)
    if num_tokens == 1:
        projected = streams.new_empty(num_streams, 1, width, dtype=torch.float32)
        launch(_normalize_and_project, cdiv(width, _DOWN_ROWS), num_streams)(
            gates.down, projected, *operands, *sizes, width, _DOWN_ROWS, num_warps=warps, **pdl(streams.device)
        )
    else:
        launch(_add_and_normalize, num_tokens * num_streams)(*operands, *sizes, num_warps=warps, **pdl(streams.device))
        projected = linear(normalized, gates.down).unsqueeze(0)
    return StreamsRead(new_streams, *_mix(normalized, projected, gates))


def _mix(normalized: Tensor, projected: Tensor, gates: StreamGates) -> tuple[Tensor, Tensor]:
    """Return the block's input and its write weights. `projected` is [K splits, tokens, rows of `gates.down`]."""
    splits, num_tokens, width = projected.shape
    num_streams, hidden = gates.norm.shape
    rank = gates.up.shape[1]
    rank_block = max(next_power_of_2(rank), 32)
    tiling = next(tiling for tiling in _MIX_TILINGS if num_tokens <= tiling.max_tokens)
    tile_rank = min(tiling.rank * 2 // normalized.itemsize, rank_block)  # float32 tiles take half as many
    block_input = normalized.new_empty(num_tokens, hidden)
    write_weights = normalized.new_empty(num_tokens, num_streams, dtype=torch.float32)
    launch(_gate_and_mix, cdiv(hidden, tiling.columns), cdiv(num_tokens, tiling.tokens))(
        gates.up, projected, normalized, block_input, write_weights, num_tokens,
        num_streams, hidden, rank, width, splits, next_power_of_2(num_streams), tiling.tokens, tiling.columns,
        tile_rank, rank_block, num_warps=8 if tiling.columns > 16 else 4,
        num_stages=stages(normalized.device, 3), **pdl(normalized.device),
    )  # fmt: skip
    return block_input, write_weights
