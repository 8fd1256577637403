"""The kernels of n-gram embeddings. `kernels/ngrams.py` says what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.config.quantization import NVFP4
from dist_engine.kernels.ngrams import MIN_AGREEMENT, TOKEN_FIELDS, EmbeddingTable, NgramHash, NgramNorms
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_NVFP4_GROUP = tl.constexpr(NVFP4.group)
_MIN_AGREEMENT = tl.constexpr(MIN_AGREEMENT)
_TOKEN_WIDTH = tl.constexpr(len(TOKEN_FIELDS))
_CONV_CHANNELS = 1024


@triton.jit
def _decode_float(code, BITS: tl.constexpr, MANTISSA: tl.constexpr):
    """Return FP8 or FP4 codes in float32, on any GPU. A code's exponent becomes the low bits of a float16's."""
    code = code.to(tl.int32)
    magnitude = code & ((1 << (BITS - 1)) - 1)
    bits = magnitude << (10 - MANTISSA) | code >> (BITS - 1) << 15
    exponent_bias: tl.constexpr = (1 << (BITS - MANTISSA - 2)) - 1
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << (15 - exponent_bias))


@triton.jit
def _look_up_ngrams(
    token_table, token_index, places, multipliers, head_sizes, head_starts, values, group_scales, out, scale,
    END_OF_TEXT: tl.constexpr, ORDER: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token, and reads its row over the host link."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    await_inputs(PDL)
    own_id = token_table + tl.load(token_index + token)
    place = tl.load(places + token)
    num_earlier = 1 + head // (HEADS // (ORDER - 1))  # in this head's n-gram
    mixed = tl.load(own_id).to(tl.int64) * tl.load(multipliers)
    has_ended = place < 0
    for back in tl.static_range(1, ORDER):
        earlier = tl.load(own_id - back, ~has_ended & (place >= back), END_OF_TEXT)
        has_ended = earlier == END_OF_TEXT
        mixed ^= tl.where(back <= num_earlier, earlier.to(tl.int64) * tl.load(multipliers + back), 0)
    head_size = tl.load(head_sizes + head)
    remainder = mixed % head_size  # which has the sign of `mixed`
    row = tl.load(head_starts + head) + tl.where(remainder < 0, remainder + head_size, remainder)

    columns = tl.arange(0, BLOCK)
    mask = columns < DIM
    if group_scales is not None:
        pairs = tl.load(values + row * (DIM // 2) + columns // 2, mask, 0).to(tl.int32)
        scales = tl.load(group_scales + row * (DIM // _NVFP4_GROUP) + columns // _NVFP4_GROUP, mask, 0)
        x = _decode_float(pairs >> (columns % 2 * 4) & 15, 4, 1) * _decode_float(scales, 8, 3)
    elif values.dtype.element_ty == tl.uint8:
        x = _decode_float(tl.load(values + row * DIM + columns, mask, 0), 8, 3)
    else:
        x = tl.load(values + row * DIM + columns, mask, 0.0).to(tl.float32)
    tl.store(out + (token * HEADS + head) * DIM + columns, x * scale, mask)


def look_up_ngrams(
    token_table: Tensor,
    token_index: Tensor,
    places: Tensor,
    ngrams: NgramHash,
    table: EmbeddingTable,
    dtype: torch.dtype,
) -> Tensor:
    tokens = len(token_index)
    heads = len(ngrams.head_sizes)
    out = torch.empty(tokens, heads * table.dim, dtype=dtype, device=places.device)
    launch(_look_up_ngrams, tokens, heads)(
        token_table, token_index, places, ngrams.multipliers, ngrams.head_sizes, ngrams.head_starts,
        table.values, table.group_scales, out, table.scale,
        ngrams.end_of_text, len(ngrams.multipliers), heads, table.dim, next_power_of_2(table.dim),
        num_warps=1, **pdl(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _normalized(x, weight, columns, eps, HIDDEN: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * tl.load(weight + columns, columns < HIDDEN, 0.0)


@triton.jit
def _gate_ngrams(
    streams, keys, value, key_norm, query_norm, conv_norm, new_streams, normalized, eps,
    KEYS_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, STREAMS: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one stream of one token."""
    token = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * HIDDEN
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    offsets = token * STREAMS * HIDDEN + start + columns
    await_inputs(PDL)
    x = tl.load(streams + offsets, mask, 0.0).to(tl.float32)
    key = tl.load(keys + token * KEYS_STRIDE + start + columns, mask, 0.0).to(tl.float32)
    key = _normalized(key, key_norm + start, columns, eps, HIDDEN)
    agreement = tl.sum(_normalized(x, query_norm + start, columns, eps, HIDDEN) * key) / HIDDEN**0.5
    root = tl.sqrt(tl.maximum(tl.abs(agreement), _MIN_AGREEMENT))
    logit = tl.where(agreement > 0, root, tl.where(agreement < 0, -root, agreement))
    share = tl.sigmoid(logit) * tl.load(value + token * VALUE_STRIDE + columns, mask, 0.0).to(tl.float32)
    tl.store(new_streams + offsets, x + share, mask)
    tl.store(normalized + offsets, _normalized(share, conv_norm + start, columns, eps, HIDDEN), mask)


def gate_ngrams(streams: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms) -> tuple[Tensor, Tensor]:
    num_streams, hidden = norms.key.shape
    streams = streams.contiguous()
    new_streams = torch.empty_like(streams)
    normalized = torch.empty_like(streams)
    launch(_gate_ngrams, len(streams), num_streams)(
        streams, keys, value, norms.key, norms.query, norms.conv, new_streams, normalized, norms.eps,
        keys.stride(0), value.stride(0), num_streams, hidden, next_power_of_2(hidden),
        num_warps=8, **pdl(streams.device),
    )  # fmt: skip
    return new_streams, normalized


@triton.jit
def _add_dilated_conv(
    streams, x, filters, histories, tokens, out,
    CHANNELS: tl.constexpr, ENTRY_STRIDE: tl.constexpr, RING: tl.constexpr, BLOCK: tl.constexpr,
    TAPS: tl.constexpr, DILATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes some channels of one token."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < CHANNELS
    await_inputs(PDL)
    fields = tokens + token * _TOKEN_WIDTH
    place = tl.load(fields)
    num_earlier = tl.load(fields + 1)
    ring = histories + tl.load(fields + 3).to(tl.int64) * ENTRY_STRIDE
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        new = tl.load(x + (token - back) * CHANNELS + channels, mask & (back <= num_earlier), 0.0)
        old = tl.load(ring + (place - back + RING) % RING * CHANNELS + channels, mask & (back > num_earlier), 0.0)
        weights = tl.load(filters + channels * TAPS + tap, mask, 0.0)
        total += (new.to(tl.float32) + old.to(tl.float32)) * weights.to(tl.float32)
    offsets = token * CHANNELS + channels
    tl.store(out + offsets, tl.load(streams + offsets, mask, 0.0).to(tl.float32) + total * tl.sigmoid(total), mask)


@triton.jit
def _store_histories(
    x, histories, tokens,
    CHANNELS: tl.constexpr, ENTRY_STRIDE: tl.constexpr, RING: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The programs of each request's last token write its ring, once the convolution has read the old one."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    fields = tokens + token * _TOKEN_WIDTH
    place = tl.load(fields)
    num_earlier = tl.load(fields + 1)
    source = tl.load(fields + 3).to(tl.int64)
    target = tl.load(fields + 4).to(tl.int64)
    if (tl.load(fields + 2) > 0) | (target == 0):
        return
    for back in range(tl.where(source == target, tl.minimum(num_earlier + 1, RING), RING)):
        offsets = (place - back + RING) % RING * CHANNELS + channels
        is_new = back <= num_earlier
        new = tl.load(x + (token - back) * CHANNELS + channels, (channels < CHANNELS) & is_new)
        old = tl.load(histories + source * ENTRY_STRIDE + offsets, (channels < CHANNELS) & ~is_new)
        tl.store(histories + target * ENTRY_STRIDE + offsets, tl.where(is_new, new, old), channels < CHANNELS)


def add_dilated_conv(
    streams: Tensor, x: Tensor, filters: Tensor, dilation: int, histories: Tensor, tokens: Tensor
) -> Tensor:
    _, ring_rows, channels = histories.shape
    x = x.contiguous()
    out = torch.empty_like(x)
    block = min(next_power_of_2(channels), _CONV_CHANNELS)
    grid = (len(x), cdiv(channels, block))
    sizes = (channels, histories.stride(0), ring_rows, block)
    launch(_add_dilated_conv, *grid)(
        streams.contiguous(), x, filters, histories, tokens, out, *sizes, filters.shape[2], dilation, **pdl(x.device)
    )
    launch(_store_histories, *grid)(x, histories, tokens, *sizes, **pdl(x.device))
    return out
