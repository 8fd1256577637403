"""Everything between a layer's projections and its attention: per-head norms, RoPE and the cache write."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_engine.kernels.fp8 import as_bytes, saturated
from dist_engine.kernels.norm import rms_norm


@dataclass(frozen=True)
class Rotary:
    """What RoPE needs. Columns are paired with their neighbours if `interleaved`, and else across two halves."""

    table: Tensor  # float32 [positions, rotary columns]: the cosines, then the sines
    start: int = 0  # a key's first rotary column. A query of another width has them equally far from its end.
    interleaved: bool = False
    query_scales: Tensor | None = None  # float32 [positions]


@dataclass(frozen=True)
class HeadNorms:
    """The weights of the RMSNorms that come before RoPE."""

    query: Tensor | None  # [dim], or [heads * dim] for a norm across the heads. None under MLA.
    key: Tensor  # the same. Under MLA it is only as wide as the latent, which is all that it normalises.
    eps: float
    values: bool = False  # whether they are normalised too, with no weight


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
    """Return the rotated queries, and store the rotated keys and the values at `slots`, except where that is -1.

    `q`, `k` and `v` are [tokens, heads, dim]. `keys` and `values` are [blocks, block size, heads, dim].
    `v` is None where the values are part of the keys. Keys and values are stored divided by their `scales`,
    and the queries are multiplied by the keys'. With `mean_squares` [tokens, 2] of the queries and the keys,
    the norms cover all heads, of which this rank can have only some.
    """
    dtype = q.dtype
    if norms is not None:
        q, k = _normalize(q, k, norms, rotary.start, mean_squares)
        if norms.values and v is not None:
            v = rms_norm(v.float(), v.new_ones(()), norms.eps)
    cos_sin = rotary.table.index_select(0, positions).unsqueeze(1)
    q_start = rotary.start + q.shape[2] - k.shape[2]
    q = rotate(q, cos_sin, q_start, rotary.interleaved)
    k = rotate(k, cos_sin, rotary.start, rotary.interleaved)
    if rotary.query_scales is not None:
        q *= rotary.query_scales.index_select(0, positions)[:, None, None]
    if scales != (1.0, 1.0):
        k_scale, v_scale = scales
        q = q * k_scale
        k = k / k_scale
        v = None if v is None else v.float() / v_scale
    stored_tokens = (slots >= 0).nonzero().squeeze(1)
    stored_slots = slots[stored_tokens].long()
    for cache, entries in ((keys, k), (values, v)):
        if entries is not None and entries.shape[1]:
            converted = saturated(entries[stored_tokens], cache.dtype)
            as_bytes(cache).flatten(0, 1).index_copy_(0, stored_slots, as_bytes(converted))
    return q.to(dtype)


def _normalize(
    q: Tensor, k: Tensor, norms: HeadNorms, rotary_start: int, mean_squares: Tensor | None
) -> tuple[Tensor, Tensor]:
    if norms.query is None:
        latent, k_rope = k.float().tensor_split([rotary_start], dim=2)
        return q, torch.cat([rms_norm(latent, norms.key, norms.eps), k_rope], dim=2)
    if mean_squares is None:
        return rms_norm(q.float(), norms.query, norms.eps), rms_norm(k.float(), norms.key, norms.eps)
    inverse_rms = torch.rsqrt(mean_squares + norms.eps)[..., None, None]
    q = q * inverse_rms[:, 0] * norms.query.view(q.shape[1:])
    k = k * inverse_rms[:, 1] * norms.key.view(k.shape[1:])
    return q, k


def rotate(x: Tensor, cos_sin: Tensor, start: int, interleaved: bool) -> Tensor:
    """Return a float32 copy with the rotary columns, from `start` on, rotated."""
    pairs = cos_sin.shape[-1] // 2
    stop = start + 2 * pairs
    if interleaved:
        first = slice(start, stop, 2)
        second = slice(start + 1, stop, 2)
    else:
        first = slice(start, start + pairs)
        second = slice(start + pairs, stop)
    cos = cos_sin[..., :pairs]
    sin = cos_sin[..., pairs:]
    out = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    x1 = out[..., first]
    x2 = out[..., second]
    rotated_first = x1 * cos - x2 * sin
    rotated_second = x2 * cos + x1 * sin
    out[..., first] = rotated_first
    out[..., second] = rotated_second
    return out
