"""Everything between a layer's projections and its attention: per-head norms, RoPE and the cache write."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_engine.kernels.fp8 import as_bytes, saturated
from dist_engine.kernels.norm import rms_norm


@dataclass(frozen=True)
class Rotary:
    table: Tensor  # float32 [positions, rotary columns]: the cosines, then the sines
    start: int = 0  # a key's first rotary column. A query of another width has them equally far from its end.
    interleaved: bool = False
    query_scales: Tensor | None = None  # float32 [positions]


@dataclass(frozen=True)
class HeadNorms:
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
    the norms span all heads, of which these can be some.
    """
    dtype = q.dtype
    if norms is None:
        pass
    elif norms.query is None:
        latent, k_rope = k.float().tensor_split([rotary.start], dim=2)
        k = torch.cat([rms_norm(latent, norms.key, norms.eps), k_rope], dim=2)
    elif mean_squares is not None:
        factors = torch.rsqrt(mean_squares + norms.eps)[..., None, None]
        q, k = q * factors[:, 0] * norms.query.view(q.shape[1:]), k * factors[:, 1] * norms.key.view(k.shape[1:])
    else:
        q, k = rms_norm(q.float(), norms.query, norms.eps), rms_norm(k.float(), norms.key, norms.eps)
        if norms.values and v is not None:
            v = rms_norm(v.float(), v.new_ones(()), norms.eps)
    angles = rotary.table.index_select(0, positions).unsqueeze(1)
    q_start = rotary.start + q.shape[2] - k.shape[2]
    q, k = _rotate(q, angles, q_start, rotary.interleaved), _rotate(k, angles, rotary.start, rotary.interleaved)
    if rotary.query_scales is not None:
        q *= rotary.query_scales.index_select(0, positions)[:, None, None]
    if scales != (1.0, 1.0):
        q, k, v = q * scales[0], k / scales[0], None if v is None else v.float() / scales[1]
    stored = (slots >= 0).nonzero().squeeze(1)
    places = slots[stored].long()
    for cache, new in ((keys, k), (values, v)):
        if new is not None and new.shape[1]:
            as_bytes(cache).flatten(0, 1).index_copy_(0, places, as_bytes(saturated(new[stored], cache.dtype)))
    return q.to(dtype)


def _rotate(x: Tensor, angles: Tensor, start: int, interleaved: bool) -> Tensor:
    half = angles.shape[-1] // 2
    stop = start + 2 * half
    first, second = slice(start, start + half), slice(start + half, stop)
    if interleaved:
        first, second = slice(start, stop, 2), slice(start + 1, stop, 2)
    cos, sin = angles[..., :half], angles[..., half:]
    out = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    a, b = out[..., first], out[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
    return out
