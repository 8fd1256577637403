"""The norms of queries and keys, RoPE and the cache write, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import LARGEST
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.rotary import HeadNorms, Rotary
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

# A GPU starts about one program in a nanosecond, which would limit smaller programs before memory does.
_VALUES_PER_PROGRAM = 2048
_FP8_MAX = tl.constexpr(LARGEST)
_NO_NORMS = (None, None, 0.0, False)


@triton.jit
def _normalize_and_rotate(
    source, norm_weight, mean_squares, mean_square_index, cos_sin, eps, heads, mask,
    DIM: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
    LATENT: tl.constexpr = False,
):  # fmt: skip
    """Return some heads of one token, [heads, BLOCK]. The 2 * PAIRS columns from START on are rotated.

    Each of those is rotated with its partner. With LATENT the norm covers only the columns before them.
    """
    # All loads get the same shape, and so the same layout, which saves passing them through shared memory.
    columns = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], mask.shape)
    offset = columns - START
    is_rotary = (offset >= 0) & (offset < 2 * PAIRS)
    if INTERLEAVED:
        is_first_of_pair = offset % 2 == 0
        pair = offset // 2
        partners = START + (offset ^ 1)
    else:
        is_first_of_pair = offset < PAIRS
        pair = offset % PAIRS
        partners = START + (offset + PAIRS) % (2 * PAIRS)
    if not INTERLEAVED and START % 8 == 0 and PAIRS % 8 == 0:  # which lets the loads below take 8 columns at a time
        pair = tl.max_contiguous(tl.multiple_of(pair, [1, 8]), [1, 8])
        partners = tl.max_contiguous(tl.multiple_of(partners, [1, 8]), [1, 8])
    x = tl.load(source + heads * DIM + columns, mask, 0.0).to(tl.float32)
    partner = tl.load(source + heads * DIM + partners, mask & is_rotary, 0.0).to(tl.float32)

    if mean_squares is not None:  # a norm across all heads
        inverse_rms = tl.rsqrt(tl.load(mean_squares + mean_square_index) + eps)
        x *= inverse_rms * tl.load(norm_weight + heads * DIM + columns, mask, 0.0).to(tl.float32)
        partner *= inverse_rms * tl.load(norm_weight + heads * DIM + partners, mask & is_rotary, 0.0).to(tl.float32)
    elif LATENT:
        is_latent = columns < START
        inverse_rms = tl.rsqrt(tl.sum(tl.where(is_latent, x * x, 0.0), 1) / START + eps)[:, None]
        x *= tl.where(is_latent, inverse_rms * tl.load(norm_weight + columns, is_latent, 0.0).to(tl.float32), 1.0)
    elif norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= inverse_rms * tl.load(norm_weight + columns, columns < DIM, 0.0).to(tl.float32)
        partner *= inverse_rms * tl.load(norm_weight + partners, is_rotary, 0.0).to(tl.float32)

    cos = tl.load(cos_sin + pair, is_rotary, 1.0)
    sin = tl.load(cos_sin + PAIRS + pair, is_rotary, 0.0)
    return x * cos + partner * tl.where(is_first_of_pair, -sin, sin)


@triton.jit
def _store_in_cache(pointers, x, scale, mask):
    if pointers.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x.to(tl.float32) / scale, -_FP8_MAX, _FP8_MAX, tl.PropagateNan.ALL)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def _rotate_and_cache(
    q, k, v, out, keys, values, positions, slots, table, query_scales, mean_squares, k_scale, v_scale,
    q_norm, k_norm, eps, V_NORM: tl.constexpr,
    Q_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    KV_DIM: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    KV_TILE_HEADS: tl.constexpr, KV_BLOCK: tl.constexpr, Q_DIM: tl.constexpr, Q_TILE_HEADS: tl.constexpr,
    Q_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token's first programs take tiles of its query heads, and the rest tiles of its KV heads."""
    q_tiles: tl.constexpr = (Q_HEADS + Q_TILE_HEADS - 1) // Q_TILE_HEADS
    tiles: tl.constexpr = q_tiles + (KV_HEADS + KV_TILE_HEADS - 1) // KV_TILE_HEADS
    token = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    position = tl.load(positions + token).to(tl.int64)
    cos_sin = table + position * 2 * PAIRS
    q_columns = tl.arange(0, Q_BLOCK)[None, :]
    kv_columns = tl.arange(0, KV_BLOCK)[None, :]
    slot = tl.load(slots + token).to(tl.int64)
    await_inputs(PDL)
    if tile < q_tiles:
        q_heads = (tile * Q_TILE_HEADS + tl.arange(0, Q_TILE_HEADS))[:, None]
        q_mask = (q_heads < Q_HEADS) & (q_columns < Q_DIM)
        query = _normalize_and_rotate(
            q + token * Q_STRIDE, q_norm, mean_squares, 2 * token, cos_sin, eps, q_heads, q_mask,
            Q_DIM, START + Q_DIM - KV_DIM, PAIRS, INTERLEAVED, Q_BLOCK,
        )  # fmt: skip
        if query_scales is not None:
            query *= tl.load(query_scales + position)
        tl.store(out + (token * Q_HEADS + q_heads) * Q_DIM + q_columns, query * k_scale, q_mask)
    else:
        kv_heads = ((tile - q_tiles) * KV_TILE_HEADS + tl.arange(0, KV_TILE_HEADS))[:, None]
        kv_mask = (kv_heads < KV_HEADS) & (kv_columns < KV_DIM)
        key = _normalize_and_rotate(
            k + token * KV_STRIDE, k_norm, mean_squares, 2 * token + 1, cos_sin, eps, kv_heads, kv_mask,
            KV_DIM, START, PAIRS, INTERLEAVED, KV_BLOCK, LATENT=q_norm is None and k_norm is not None,
        )  # fmt: skip
        offsets = (slot * KV_HEADS + kv_heads) * KV_DIM + kv_columns
        _store_in_cache(keys + offsets, key, k_scale, kv_mask & (slot >= 0))
        if v is not None:
            value = tl.load(v + token * KV_STRIDE + kv_heads * KV_DIM + kv_columns, kv_mask)
            if V_NORM:
                value = tl.where(kv_mask, value.to(tl.float32), 0.0)
                value *= tl.rsqrt(tl.sum(value * value, 1) / KV_DIM + eps)[:, None]
            _store_in_cache(values + offsets, value, v_scale, kv_mask & (slot >= 0))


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
    tokens, q_heads, q_dim = q.shape
    _, kv_heads, kv_dim = k.shape
    k_scale, v_scale = scales
    q_norm, k_norm, eps, v_norm = (norms.query, norms.key, norms.eps, norms.values) if norms else _NO_NORMS
    pairs = rotary.table.shape[1] // 2
    q_block = next_power_of_2(q_dim)
    kv_block = next_power_of_2(kv_dim)
    q_tile_heads = cdiv(_VALUES_PER_PROGRAM, q_block)
    kv_tile_heads = cdiv(_VALUES_PER_PROGRAM, kv_block)
    tiles = cdiv(q_heads, q_tile_heads) + cdiv(kv_heads, kv_tile_heads)
    out = q.new_empty(q.shape)
    launch(_rotate_and_cache, tokens * tiles)(
        q, k, v, out, keys, values, positions, slots, rotary.table, rotary.query_scales, mean_squares, k_scale, v_scale,
        q_norm, k_norm, eps, v_norm, q.stride(0), k.stride(0), q_heads, kv_heads, kv_dim, rotary.start, pairs,
        rotary.interleaved, kv_tile_heads, kv_block, q_dim, q_tile_heads, q_block, num_warps=8, **pdl(q.device),
    )  # fmt: skip
    return out
