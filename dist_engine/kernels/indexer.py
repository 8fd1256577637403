"""The steps of sparse attention before the attention itself: score the keys, keep the top k, and find their slots."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fp8 import as_bytes

# An item's columns: some consecutive tokens of one request, against a range of its keys. With no tokens it is padding.
ITEM = ("request", "first_token", "tokens", "key_start", "key_stop")
# The queries, which are tokens times heads, in one item.
_TILE_QUERIES = 128


class IndexWork(NamedTuple):
    table: Tensor  # int32 [requests, blocks]
    items: Tensor  # int32 [items, len(ITEM)]
    max_tokens: int  # in an item, a power of two


class KeyShard(NamedTuple):
    """Which of a request's keys a cache holds. By default, all.

    The ranks take turns with `interleave` keys each. With a `dcp` of 2 and an `interleave` of 2:

        position      0  1  2  3  4  5  6  7
        rank          0  0  1  1  0  0  1  1
        local index   0  1  0  1  2  3  2  3
    """

    block_size: int
    dcp: int = 1
    interleave: int = 1
    rank: int = 0

    def max_keys(self, length: int) -> int:
        """Return a bound on the keys that any rank holds of a request of this length."""
        turns = -(-length // (self.dcp * self.interleave))
        return min(turns * self.interleave, length)

    def positions(self, local_index: Tensor) -> Tensor:
        turn = local_index // self.interleave
        return (turn * self.dcp + self.rank) * self.interleave + local_index % self.interleave

    def of_pools(self, pool_size: int) -> "KeyShard":
        """Return the same shard, counted in pools of so many keys. No pool spans two ranks or two blocks."""
        return self._replace(block_size=self.block_size // pool_size, interleave=max(self.interleave // pool_size, 1))


def pooled_keys(entries: Tensor, pool_size: int, dim: int) -> Tensor:
    """Return a view [blocks, pools, 1, dim] of a cache of tokens' entries. With pools of 1, the entries are the keys.

    A pool's last token holds the pooled key in place of its own. The others keep theirs, so that the pool can be made
    again after a rejected draft.

        | key 0 | gates 0 | key 1 | gates 1 | key 2 | gates 2 | pooled key | gates 3 |
    """
    if pool_size == 1:
        return entries
    return entries[:, pool_size - 1 :: pool_size, :, :dim]


def tokens_in_tile(heads: int) -> int:
    """Return the most tokens in an item. The kernel pads the heads to a power of two, from 16 up."""
    padded_heads = 1 << (max(heads, 16) - 1).bit_length()
    return max(_TILE_QUERIES // padded_heads, 1)


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, work: IndexWork, scores: Tensor) -> None:
    """Fill what the items cover of `scores` [tokens, width]: over the heads, the sum of weight * ReLU(query . key).

    `q` is [tokens, heads, dim], `weights` [tokens, heads] and `keys` [blocks, block size, 1, dim].
    """
    block_size = keys.shape[1]
    for request, first_token, num_tokens, start, stop in work.items.tolist():
        tokens = slice(first_token, first_token + num_tokens)
        blocks = work.table[request, start // block_size : -(-stop // block_size)]
        keys_of_blocks = as_bytes(keys).index_select(0, blocks).view(keys.dtype).flatten(0, 2)
        k = keys_of_blocks[start % block_size :][: stop - start]
        by_head = (q[tokens].float() @ k.float().T).relu_()
        scores[tokens, start:stop] = (weights[tokens, None].float() @ by_head).squeeze(1)


def keep_top_k(scores: Tensor, ids: Tensor, lengths: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` highest of each row's first `lengths` scores, and their ids, in the order that they had.

    `scores` and `ids` are [rows, width]. Of equal scores the lower id wins. A score of -inf is never kept, and a row
    that has too few others ends with scores of -inf and ids of -1.
    """
    width = scores.shape[1]
    if lengths is not None:
        scores = scores.masked_fill(torch.arange(width, device=scores.device) >= lengths[:, None], -torch.inf)
    by_id = ids.argsort(dim=1)
    by_score = scores.gather(1, by_id).argsort(dim=1, descending=True, stable=True)
    columns = by_id.gather(1, by_score[:, :k])
    # An empty column after the last stands for what is missing.
    columns = columns.masked_fill(scores.gather(1, columns) == -torch.inf, width)
    columns = F.pad(columns, (0, max(k - width, 0)), value=width).sort(dim=1).values
    kept_scores = F.pad(scores, (0, 1), value=-torch.inf).gather(1, columns)
    kept_ids = F.pad(ids, (0, 1), value=-1).gather(1, columns)
    return kept_scores, kept_ids


def find_slots(
    topk_indices: Tensor,
    table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    shard: KeyShard,
    slots: Tensor,
    counts: Tensor,
) -> None:
    """Fill `slots` [tokens, top k] with the slots of a token's top-k keys on this shard, and `counts` with how many.

    The rest of `slots` is 0. `requests` has each token's row of the block table, and `lengths` how many keys it sees on
    the shard. Indices past those are dropped, since a token of padding has stale ones.
    """
    block_size, dcp, interleave, rank = shard
    local_index = topk_indices // (interleave * dcp) * interleave + topk_indices % interleave
    is_local = (topk_indices >= 0) & (topk_indices // interleave % dcp == rank) & (local_index < lengths[:, None])
    is_local &= is_local.cumsum(dim=1) <= lengths[:, None]
    local_index = torch.where(is_local, local_index, 0)
    blocks = table[requests[:, None], local_index // block_size]
    found_slots = torch.where(is_local, blocks * block_size + local_index % block_size, 0)
    local_first = (~is_local).byte().argsort(dim=1, stable=True)
    slots.copy_(found_slots.gather(1, local_first))
    counts.copy_(is_local.sum(dim=1))
