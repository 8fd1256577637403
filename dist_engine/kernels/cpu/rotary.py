import torch
from torch import Tensor

from dist_engine.kernels import rotary as references
from dist_engine.kernels.cpu.library import addresses, library
from dist_engine.kernels.rotary import HeadNorms, Rotary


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
    plain = v is not None and rotary.table.shape[1] == dim and not rotary.interleaved
    plain = plain and rotary.query_scales is None and mean_squares is None and not (norms and norms.values)
    if not (plain and keys.dtype == torch.bfloat16 and (kernels := library())):
        return references.rotate_and_cache(q, k, v, keys, values, positions, slots, rotary, norms, scales, mean_squares)
    out, (q_norm, k_norm, eps) = q.new_empty(q.shape), (norms.query, norms.key, norms.eps) if norms else (None, None, 0)
    tensors = addresses(q, k, v, out, keys, values, positions, slots, rotary.table, q_norm, k_norm)
    kernels.rotate_and_cache(
        *tensors, tokens, k.stride(0), heads, k.shape[1], dim, norms.key.itemsize if norms else 0, eps
    )
    return out
