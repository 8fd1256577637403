"""Samples a token as the argmax of its scaled logit plus Gumbel noise.

The noise is a hash of (seed, position, token id), so neither the batch nor the rank can change a sample.
"""

import numpy as np
import torch
from torch import Tensor

from dist_engine.protocol import NOT_FINITE

# Odd multipliers of a 32-bit integer hash, written as signed numbers to fit int32 arithmetic.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Two int32 keys for each uint64 seed and position, by SplitMix64."""
    keys = seeds
    for step in (np.uint64(1), positions.astype(np.uint64)):
        keys = keys + step * np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
        keys = keys ^ (keys >> 31)
    return keys.view(np.int32).reshape(-1, 2)


def _mix(x: Tensor) -> Tensor:
    # The masks make torch's signed shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MULTIPLIERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MULTIPLIERS[1]
    return x ^ ((x >> 16) & 0xFFFF)


def sample_tokens(logits: Tensor, temperatures: Tensor, keys: Tensor, thresholds: Tensor | None = None) -> Tensor:
    """An int32 token for each row of [rows, vocabulary], among logits no lower than its top-k/top-p threshold.

    A temperature of 0 is greedy. A row that holds NaN or +inf gives `NOT_FINITE`.
    """
    scores = logits.to(torch.float32, copy=True)
    if thresholds is not None:
        scores.masked_fill_(scores < thresholds[:, None], -torch.inf)
    if len(rows := temperatures.nonzero().squeeze(1)):
        ids = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
        bits = _mix(_mix(ids ^ keys[rows, :1]) + keys[rows, 1:])
        # Small numbers give the large noise that lets a rare token win, and float32 is finest there.
        uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
        scores[rows] = scores[rows] / temperatures[rows, None] - (-(-uniform).log1p()).log()
    return torch.where(scores.amax(dim=1) < torch.inf, scores.argmax(dim=1), NOT_FINITE).int()


def find_thresholds(logits: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Each row's lowest logit to keep after min-p, top-k and top-p, in that order. Ties with it are kept too."""
    thresholds = torch.full_like(temperatures, -torch.inf)
    filtered = (temperatures > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    for row in (filtered & logits.amax(dim=1).isfinite()).nonzero().squeeze(1).tolist():
        kept, temperature = logits[row].float(), temperatures[row]
        kept = kept[kept >= kept.max() + temperature * min_p[row].log()]
        if 0 < top_k[row] < len(kept):
            kept = kept[kept >= kept.topk(int(top_k[row])).values[-1]]
        if top_p[row] < 1:
            kept = kept.sort(descending=True).values
            mass = ((kept - kept[0]) / temperature).exp().double().cumsum(0)
            kept = kept[: int((mass < top_p[row] * mass[-1]).sum()) + 1]
        thresholds[row] = kept.min()
    return thresholds
