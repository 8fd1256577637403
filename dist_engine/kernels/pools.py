"""An indexer's pools of keys: pooling them by their mean, and turning selected pools into positions.

Under mean pooling a pool rotates as its first token does. That token can be an image's in an earlier step, so each
token keeps its row of the RoPE table. As `pooled_keys` expects, the last one holds the pooled key:

    | key 0 | angles 0 | key 1 | angles 1 | key 2 | angles 2 | pooled key | unused |
"""

import torch
from torch import Tensor

from dist_engine.kernels.norm import rms_norm
from dist_engine.kernels.rotary import HeadNorms, rotate


def cache_mean_pools(
    qk: Tensor, entries: Tensor, positions: Tensor, slots: Tensor, table: Tensor, norms: HeadNorms, pool_size: int
) -> Tensor:
    """Store the step's keys and the pools that they finish. Return the queries. Both are normalised and rotated.

    `qk` is [tokens, query heads and then the key, dim], `entries` the cache, and `table` that of RoPE.
    """
    assert norms.query is not None
    dim = qk.shape[2]
    angles = table.index_select(0, positions)
    q = rotate(rms_norm(qk[:, :-1].float(), norms.query, norms.eps), angles.unsqueeze(1), start=0, interleaved=False)

    by_slot = entries.view(-1, entries.shape[3])
    is_stored = slots >= 0
    stored_slots = slots[is_stored].long()
    by_slot[stored_slots] = torch.cat([qk[:, -1], angles.to(qk.dtype)], dim=1)[is_stored]

    last_slots = stored_slots[stored_slots % pool_size == pool_size - 1]
    pools = by_slot.unflatten(0, (-1, pool_size))[last_slots // pool_size].float()
    means = rms_norm(pools[:, :, :dim].mean(dim=1), norms.key, norms.eps)
    by_slot[last_slots, :dim] = rotate(means, pools[:, 0, dim:], start=0, interleaved=False).to(qk.dtype)
    return q.to(qk.dtype)


def expand_pools(pools: Tensor, places: Tensor, pool_size: int) -> Tensor:
    """Return the positions in each token's selected `pools`, and then those in its own while that is unfinished.

    `places` says how many tokens come before each. In both `pools` and the result, -1 stands for none.
    """
    offsets = torch.arange(pool_size, dtype=torch.int32, device=pools.device)
    selected = (pools.unsqueeze(2) * pool_size + offsets).flatten(1).clamp(min=-1)
    lengths = places.unsqueeze(1) + 1
    unfinished = lengths // pool_size * pool_size + offsets[:-1]
    return torch.cat([selected, unfinished.masked_fill(unfinished >= lengths, -1)], dim=1)
