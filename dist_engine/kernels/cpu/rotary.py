"""RoPE and the cache write through kernels.c, for whole bfloat16 heads that rotate by halves."""

import torch
from torch import Tensor

from dist_engine.kernels import rotary as references
from dist_engine.kernels.cpu.library import addresses, library
from dist_engine.kernels.rotary import HeadNorms, Rotary

_NO_NORMS = (None, None, 0.0)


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
    tokens, heads, dim = q.shape
    rotates_whole_heads = rotary.table.shape[1] == dim and not rotary.interleaved and rotary.query_scales is None
    has_plain_norms = mean_squares is None and (norms is None or not norms.values)
    suits_kernel = v is not None and rotates_whole_heads and has_plain_norms and keys.dtype == torch.bfloat16
    kernels = library() if suits_kernel else None
    if kernels is None:
        return references.rotate_and_cache(q, k, v, keys, values, positions, slots, rotary, norms, scales, mean_squares)
    q_norm, k_norm, eps = (norms.query, norms.key, norms.eps) if norms else _NO_NORMS
    norm_itemsize = norms.key.itemsize if norms else 0
    out = q.new_empty(q.shape)
    pointers = addresses(q, k, v, out, keys, values, positions, slots, rotary.table, q_norm, k_norm)
    kernels.rotate_and_cache(*pointers, tokens, k.stride(0), heads, k.shape[1], dim, norm_itemsize, eps)
    return out
