import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import LARGEST
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.rotary import HeadNorms, Rotary
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

# In a program. A GPU starts about one program in a nanosecond, which limits smaller ones before memory does.
_VALUES = 2048
_LARGEST = tl.constexpr(LARGEST)


@triton.jit
def _rotated(
    source, norm_weight, mean_squares, nth, angles, eps, heads, inside,
    DIM: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
    LATENT: tl.constexpr = False,
):  # fmt: skip
    # All loads get the same shape, and so the same layout, which saves passing them through shared memory.
    columns = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], inside.shape)
    offset = columns - START
    turns = (offset >= 0) & (offset < 2 * HALF)
    if INTERLEAVED:
        leads, pair, partners = offset % 2 == 0, offset // 2, START + (offset ^ 1)
    else:
        leads, pair, partners = offset < HALF, offset % HALF, START + (offset + HALF) % (2 * HALF)
    if not INTERLEAVED and START % 8 == 0 and HALF % 8 == 0:  # which lets the loads below take 8 columns at a time
        pair = tl.max_contiguous(tl.multiple_of(pair, [1, 8]), [1, 8])
        partners = tl.max_contiguous(tl.multiple_of(partners, [1, 8]), [1, 8])
    x = tl.load(source + heads * DIM + columns, inside, 0.0).to(tl.float32)
    partner = tl.load(source + heads * DIM + partners, inside & turns, 0.0).to(tl.float32)
    if mean_squares is not None:
        inverse = tl.rsqrt(tl.load(mean_squares + nth) + eps)
        x *= inverse * tl.load(norm_weight + heads * DIM + columns, inside, 0.0).to(tl.float32)
        partner *= inverse * tl.load(norm_weight + heads * DIM + partners, inside & turns, 0.0).to(tl.float32)
    elif LATENT:  # the columns before the rotary ones
        is_latent = columns < START
        inverse = tl.rsqrt(tl.sum(tl.where(is_latent, x * x, 0.0), 1) / START + eps)[:, None]
        x *= tl.where(is_latent, inverse * tl.load(norm_weight + columns, is_latent, 0.0).to(tl.float32), 1.0)
    elif norm_weight is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= inverse * tl.load(norm_weight + columns, columns < DIM, 0.0).to(tl.float32)
        partner *= inverse * tl.load(norm_weight + partners, turns, 0.0).to(tl.float32)
    cos = tl.load(angles + pair, turns, 1.0)
    sin = tl.load(angles + HALF + pair, turns, 0.0)
    return x * cos + partner * tl.where(leads, -sin, sin)


@triton.jit
def _store(places, x, scale, inside):
    if places.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x.to(tl.float32) / scale, -_LARGEST, _LARGEST, tl.PropagateNan.ALL)
    tl.store(places, x.to(places.dtype.element_ty), inside)


@triton.jit
def _rotate_and_cache(
    q, k, v, out, keys, values, positions, slots, table, query_scales, mean_squares, k_scale, v_scale,
    q_norm, k_norm, eps, V_NORM: tl.constexpr,
    Q_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, Q_DIM: tl.constexpr, Q_ROWS: tl.constexpr, Q_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A token's first programs take its query heads, and the rest its KV heads."""
    q_parts: tl.constexpr = (Q_HEADS + Q_ROWS - 1) // Q_ROWS
    parts: tl.constexpr = q_parts + (KV_HEADS + ROWS - 1) // ROWS
    token, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    position = tl.load(positions + token).to(tl.int64)
    angles = table + position * 2 * HALF
    q_columns, columns = tl.arange(0, Q_BLOCK)[None, :], tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + token).to(tl.int64)
    await_inputs(PDL)
    if part < q_parts:
        q_heads = (part * Q_ROWS + tl.arange(0, Q_ROWS))[:, None]
        q_inside = (q_heads < Q_HEADS) & (q_columns < Q_DIM)
        query = _rotated(
            q + token * Q_STRIDE, q_norm, mean_squares, 2 * token, angles, eps, q_heads, q_inside,
            Q_DIM, START + Q_DIM - DIM, HALF, INTERLEAVED, Q_BLOCK,
        )  # fmt: skip
        if query_scales is not None:
            query *= tl.load(query_scales + position)
        tl.store(out + (token * Q_HEADS + q_heads) * Q_DIM + q_columns, query * k_scale, q_inside)
    else:
        heads = ((part - q_parts) * ROWS + tl.arange(0, ROWS))[:, None]
        inside = (heads < KV_HEADS) & (columns < DIM)
        x = _rotated(
            k + token * KV_STRIDE, k_norm, mean_squares, 2 * token + 1, angles, eps, heads, inside,
            DIM, START, HALF, INTERLEAVED, BLOCK, q_norm is None and k_norm is not None,
        )  # fmt: skip
        places = (slot * KV_HEADS + heads) * DIM + columns
        _store(keys + places, x, k_scale, inside & (slot >= 0))
        if v is not None:
            value = tl.load(v + token * KV_STRIDE + heads * DIM + columns, inside)
            if V_NORM:
                value = tl.where(inside, value.to(tl.float32), 0.0)
                value *= tl.rsqrt(tl.sum(value * value, 1) / DIM + eps)[:, None]
            _store(values + places, value, v_scale, inside & (slot >= 0))


def rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotary: Rotary,
    norms: HeadNorms | None = None,
    scales: tuple[float, float] = (1.0, 1.0),
    mean_squares: Tensor | None = None,
) -> Tensor:
    (tokens, q_heads, q_dim), (_, kv_heads, dim) = q.shape, k.shape
    out = q.new_empty(q.shape)
    weights = (norms.query, norms.key, norms.eps, norms.values) if norms else (None, None, 0.0, False)
    block, q_block = next_power_of_2(dim), next_power_of_2(q_dim)
    rows, q_rows = cdiv(_VALUES, block), cdiv(_VALUES, q_block)
    launch(_rotate_and_cache, tokens * (cdiv(q_heads, q_rows) + cdiv(kv_heads, rows)))(
        q, k, v, out, keys, values, positions, slots, rotary.table, rotary.query_scales, mean_squares, *scales,
        *weights, q.stride(0), k.stride(0), q_heads, kv_heads, dim, rotary.start, rotary.table.shape[1] // 2,
        rotary.interleaved, rows, block, q_dim, q_rows, q_block, num_warps=8, **pdl(q.device),
    )  # fmt: skip
    return out
