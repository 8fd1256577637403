"""The kernels for an indexer's pools of keys. `kernels/pools.py` says what each computes. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.rotary import HeadNorms
from dist_engine.kernels.triton.launch import await_inputs, next_power_of_2, pdl


@triton.jit
def _load_angles(angles, is_there, PAIRS: tl.constexpr, BLOCK: tl.constexpr):
    """Return each column's cosine, and the sine by which its partner counts. Both are 0 where nothing `is_there`."""
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (columns < 2 * PAIRS) & is_there
    cos = tl.load(angles + columns % PAIRS, mask, 0.0).to(tl.float32)
    sin = tl.load(angles + PAIRS + columns % PAIRS, mask, 0.0).to(tl.float32)
    return cos, tl.where(columns < PAIRS, -sin, sin)


@triton.jit
def _normalize_and_rotate(x, norm_weight, eps, cos, sin, DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr):
    """`x` is float32 [rows, BLOCK]."""
    columns = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(norm_weight + columns, columns < DIM, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * weight
    partners = tl.gather(x, tl.broadcast_to((columns + PAIRS) % (2 * PAIRS), x.shape), 1)
    return tl.where(columns < 2 * PAIRS, x * cos + partners * sin, x)


@triton.jit
def _cache_mean_pools(
    qk, out, entries, positions, slots, table, q_norm, k_norm, eps,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, POOL: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, BLOCK: tl.constexpr, POOL_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A pool's last token reads the others from the step's inputs, or else from the cache, so no program waits."""
    entry_dim: tl.constexpr = DIM + 2 * PAIRS
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    is_column = columns < DIM
    await_inputs(PDL)
    slot = tl.load(slots + token).to(tl.int64)
    angles = table + tl.load(positions + token).to(tl.int64) * 2 * PAIRS

    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    is_query = (heads < HEADS) & is_column
    q = tl.load(qk + token * STRIDE + heads * DIM + columns, is_query, 0.0).to(tl.float32)
    cos, sin = _load_angles(angles, True, PAIRS, BLOCK)
    q = _normalize_and_rotate(q, q_norm, eps, cos, sin, DIM, PAIRS, BLOCK)
    tl.store(out + (token * HEADS + heads) * DIM + columns, q, is_query)
    if slot < 0:
        return

    key = qk + token * STRIDE + HEADS * DIM
    entry = entries + slot * entry_dim
    if slot % POOL < POOL - 1:
        is_angle = columns < 2 * PAIRS
        tl.store(entry + columns, tl.load(key + columns, is_column), is_column)
        tl.store(entry + DIM + columns, tl.load(angles + columns, is_angle), is_angle)
    else:
        back = tl.arange(0, POOL_BLOCK)[:, None]  # how far before this token
        is_in_step = tl.load(slots + token - back, (back < POOL) & (back <= token), -1) == slot - back
        is_key = (back < POOL) & is_column
        new_keys = tl.load(key - back * STRIDE + columns, is_key & is_in_step, 0.0).to(tl.float32)
        old_keys = tl.load(entry - back * entry_dim + columns, is_key & ~is_in_step, 0.0).to(tl.float32)
        mean = tl.sum(new_keys + old_keys, 0)[None, :] / POOL

        first = token - (POOL - 1)
        is_first_in_step = tl.load(slots + first, first >= 0, -1) == slot - (POOL - 1)
        first_position = tl.load(positions + first, is_first_in_step, 0).to(tl.int64)
        new_cos, new_sin = _load_angles(table + first_position * 2 * PAIRS, is_first_in_step, PAIRS, BLOCK)
        old_cos, old_sin = _load_angles(entry - (POOL - 1) * entry_dim + DIM, ~is_first_in_step, PAIRS, BLOCK)
        pooled = _normalize_and_rotate(mean, k_norm, eps, new_cos + old_cos, new_sin + old_sin, DIM, PAIRS, BLOCK)
        tl.store(entry + columns, pooled, is_column)


def cache_mean_pools(
    qk: Tensor, entries: Tensor, positions: Tensor, slots: Tensor, table: Tensor, norms: HeadNorms, pool_size: int
) -> Tensor:
    tokens, heads_and_key, dim = qk.shape
    heads = heads_and_key - 1
    out = qk.new_empty(tokens, heads, dim)
    launch(_cache_mean_pools, tokens)(
        qk, out, entries, positions, slots, table, norms.query, norms.key, norms.eps,
        qk.stride(0), heads, dim, table.shape[1] // 2, pool_size,
        next_power_of_2(heads), next_power_of_2(dim), next_power_of_2(pool_size), **pdl(qk.device),
    )  # fmt: skip
    return out


@triton.jit
def _expand_pools(pools, places, out, K: tl.constexpr, POOL: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    width: tl.constexpr = K * POOL + POOL - 1
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    await_inputs(PDL)
    length = tl.load(places + token) + 1
    is_selected = columns < K * POOL
    pool = tl.where(is_selected, tl.load(pools + token * K + columns // POOL, is_selected, 0), length // POOL)
    positions = pool * POOL + columns % POOL
    exists = tl.where(is_selected, pool >= 0, positions < length)
    tl.store(out + token * width + columns, tl.where(exists, positions, -1), columns < width)


def expand_pools(pools: Tensor, places: Tensor, pool_size: int) -> Tensor:
    tokens, k = pools.shape
    width = k * pool_size + pool_size - 1
    out = pools.new_empty(tokens, width)
    launch(_expand_pools, tokens)(
        pools.contiguous(), places, out, k, pool_size, next_power_of_2(width), num_warps=8, **pdl(pools.device)
    )
    return out
