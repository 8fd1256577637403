"""A hyper-connection in two launches. `kernels/streams.py` says what it computes.

The first writes the last block's output, and projects the new streams. Its programs split the hidden columns, and each
leaves its terms of a token's logits and of its sum of squares. The second adds those up, and reads the streams.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.streams import Connected, Connection, StreamUpdate
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_TILE_TOKENS = 16
_TILE_COLUMNS = 64
# Up to so many tokens, a program takes one tile of columns, so that even one token fills much of the GPU.
_MAX_SHORT_STEP = 256
_LONG_STEP_SPLITS = 8
_READ_COLUMNS = 1024


@triton.jit(do_not_specialize=["num_tokens"])
def _write_and_project(
    streams, output, mixing, new_streams, projection, terms, num_tokens,
    HIDDEN: tl.constexpr, COUNT: tl.constexpr, LOGITS: tl.constexpr, TERMS: tl.constexpr, SPLIT_TILES: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With no `output` it only projects, and with no `projection` it only writes."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    is_token = tokens < num_tokens
    logits = tl.arange(0, TERMS)[None, :]
    projected = tl.zeros([TOKENS, TERMS], tl.float32)
    squares = tl.zeros([TOKENS, COLUMNS], tl.float32)
    await_inputs(PDL)
    for tile in range(SPLIT_TILES):
        columns = (tl.program_id(1) * SPLIT_TILES + tile) * COLUMNS + tl.arange(0, COLUMNS)
        mask = is_token & (columns < HIDDEN)[None, :]
        offsets = tokens * (COUNT * HIDDEN) + columns[None, :]
        old = ()  # type: tuple
        for source in tl.static_range(COUNT):
            old += (tl.load(streams + offsets + source * HIDDEN, mask, 0.0),)
        if output is not None:
            added = tl.load(output + tokens * HIDDEN + columns[None, :], mask, 0.0).to(tl.float32)
        for target in tl.static_range(COUNT):
            stream = old[target]
            if output is not None:
                weights = mixing + tokens * (COUNT + COUNT * COUNT) + target
                mixed = tl.load(weights, is_token, 0.0) * added
                for source in tl.static_range(COUNT):
                    mixed += tl.load(weights + (1 + source) * COUNT, is_token, 0.0) * old[source].to(tl.float32)
                stream = mixed.to(stream.dtype)
                tl.store(new_streams + offsets + target * HIDDEN, stream, mask)
            if projection is not None:
                pointers = projection + logits * (COUNT * HIDDEN) + target * HIDDEN + columns[:, None]
                rows = tl.load(pointers, (logits < LOGITS) & (columns < HIDDEN)[:, None], 0.0)
                wide = stream.to(tl.float32)
                projected = tl.dot(wide, rows, projected, input_precision="tf32x3")
                squares += wide * wide
    if projection is not None:
        projected = tl.where(logits == LOGITS, tl.sum(squares, 1)[:, None], projected)
        tl.store(terms + (tokens * tl.num_programs(1) + tl.program_id(1)) * TERMS + logits, projected, is_token)


@triton.jit
def _logits(split_terms, is_split, columns, mask, inverse_rms, bias, scale):
    """Return the logits in `columns` [rows, streams]. `split_terms` points to each split's terms, [splits, 1, 1]."""
    projected = tl.sum(tl.load(split_terms + columns[None], is_split & mask[None], 0.0), 0)
    return projected * inverse_rms * tl.load(scale) + tl.load(bias + columns, mask, 0.0)


@triton.jit
def _sinkhorn(logits, is_row, is_column, eps, ITERATIONS: tl.constexpr):
    matrix = tl.where(is_column, logits, -float("inf"))
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = tl.where(is_row & is_column, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    return matrix


@triton.jit
def _read(
    streams, terms, bias, scales, block_input, mixing, eps, norm_eps,
    HIDDEN: tl.constexpr, COUNT: tl.constexpr, LOGITS: tl.constexpr, TERMS: tl.constexpr, SPLITS: tl.constexpr,
    ITERATIONS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one token. If there is a `mixing`, one more makes that."""
    token = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None, None]
    split_terms = terms + (token * SPLITS + splits) * TERMS
    is_split = splits < SPLITS
    each_stream = tl.arange(0, triton.next_power_of_2(COUNT))
    sources = each_stream[:, None]
    targets = each_stream[None, :]
    await_inputs(PDL)
    inverse_rms = tl.rsqrt(tl.sum(tl.load(split_terms + LOGITS, is_split, 0.0)) / (COUNT * HIDDEN) + norm_eps)
    if tl.program_id(1) * COLUMNS < HIDDEN:
        read_logits = _logits(split_terms, is_split, sources, sources < COUNT, inverse_rms, bias, scales)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        pointers = streams + (token * COUNT + sources) * HIDDEN + columns[None, :]
        x = tl.load(pointers, (sources < COUNT) & (columns < HIDDEN)[None, :], 0.0).to(tl.float32)
        weighted = (tl.sigmoid(read_logits) + eps) * x
        tl.store(block_input + token * HIDDEN + columns, tl.sum(weighted, 0), columns < HIDDEN)
    elif mixing is not None:
        own_mixing = mixing + token * (COUNT + COUNT * COUNT)
        write_logits = _logits(split_terms, is_split, COUNT + targets, targets < COUNT, inverse_rms, bias, scales + 1)
        tl.store(own_mixing + targets, 2 * tl.sigmoid(write_logits), targets < COUNT)
        places = sources * COUNT + targets
        exists = (sources < COUNT) & (targets < COUNT)
        residual_logits = _logits(split_terms, is_split, 2 * COUNT + places, exists, inverse_rms, bias, scales + 2)
        residual = _sinkhorn(residual_logits, sources < COUNT, targets < COUNT, eps, ITERATIONS)
        tl.store(own_mixing + COUNT + places, residual, exists)


def _launch_write(
    streams: Tensor, update: StreamUpdate | None, projection: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    """Return the new streams, and the terms [tokens, splits, logits and then the sum of squares]."""
    tokens, width = streams.shape
    hidden = width // count
    num_tiles = cdiv(hidden, _TILE_COLUMNS)
    split_tiles = 1 if tokens <= _MAX_SHORT_STEP else cdiv(num_tiles, _LONG_STEP_SPLITS)
    splits = cdiv(num_tiles, split_tiles)
    num_logits = 0 if projection is None else len(projection)
    terms = streams.new_empty(tokens, splits, max(next_power_of_2(num_logits + 1), 16), dtype=torch.float32)
    streams = streams.contiguous()
    new_streams = torch.empty_like(streams) if update else streams
    output, mixing = (update.output.contiguous(), update.mixing) if update else (None, None)
    launch(_write_and_project, cdiv(tokens, _TILE_TOKENS), splits)(
        streams, output, mixing, new_streams, projection, terms, tokens,
        hidden, count, num_logits, terms.shape[2], split_tiles, _TILE_TOKENS, _TILE_COLUMNS,
        num_stages=1, **pdl(streams.device),
    )  # fmt: skip
    return new_streams, terms


def write_streams(streams: Tensor, update: StreamUpdate) -> Tensor:
    return _launch_write(streams, update, None, count=streams.shape[1] // update.output.shape[1])[0]


def connect_streams(streams: Tensor, update: StreamUpdate | None, connection: Connection) -> Connected:
    projection, bias, scales, spec, norm_eps = connection
    streams, terms = _launch_write(streams, update, projection, spec.count)
    tokens, splits, num_terms = terms.shape
    hidden = streams.shape[1] // spec.count
    block_input = streams.new_empty(tokens, hidden)
    mixing = terms.new_empty(tokens, len(projection) - spec.count)
    mixes = len(scales) > 1
    launch(_read, tokens, cdiv(hidden, _READ_COLUMNS) + int(mixes))(
        streams, terms, bias, scales, block_input, mixing if mixes else None, spec.eps, norm_eps,
        hidden, spec.count, len(projection), num_terms, splits, spec.sinkhorn_iterations, _READ_COLUMNS,
        **pdl(streams.device),
    )  # fmt: skip
    return Connected(streams, block_input, mixing)
