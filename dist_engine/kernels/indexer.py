"""The steps of sparse attention before the attention itself: score the keys, keep the top k, and find those."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fp8 import as_bytes

# An item's columns: some consecutive tokens of one request, against a range of its keys. With no tokens it is padding.
ITEM = ("request", "first_token", "tokens", "key_start", "key_stop")
# Of tokens times heads, in one item.
_TILE = 128


class IndexWork(NamedTuple):
    table: Tensor  # int32 [requests, blocks]
    items: Tensor  # int32 [items, len(ITEM)]
    tile: int  # the most tokens in an item, a power of two


class KeyShard(NamedTuple):
    """Which of a request's keys a cache holds: `interleave` in a row, of every `dcp` times that. By default, all."""

    block_size: int
    dcp: int = 1
    interleave: int = 1
    rank: int = 0

    def max_keys(self, length: int) -> int:
        return min(-(-length // (self.dcp * self.interleave)) * self.interleave, length)

    def positions(self, index: Tensor) -> Tensor:
        return (index // self.interleave * self.dcp + self.rank) * self.interleave + index % self.interleave


def tokens_in_tile(heads: int) -> int:
    return max(_TILE >> max(heads - 1, 15).bit_length(), 1)


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, work: IndexWork, scores: Tensor) -> None:
    """Fill what the items cover of `scores` [tokens, width]: over the heads, the sum of weight * ReLU(query . key).

    `q` is [tokens, heads, dim], `weights` [tokens, heads] and `keys` [blocks, block size, 1, dim].
    """
    size = keys.shape[1]
    for request, first, count, start, stop in work.items.tolist():
        tokens, blocks = slice(first, first + count), work.table[request, start // size : -(-stop // size)]
        own = as_bytes(keys).index_select(0, blocks).view(keys.dtype).flatten(0, 2)[start % size :][: stop - start]
        by_head = (q[tokens].float() @ own.float().T).relu_()
        scores[tokens, start:stop] = (weights[tokens, None].float() @ by_head).squeeze(1)


def keep_top_k(scores: Tensor, ids: Tensor, lengths: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest of each row's first `lengths` scores, and their ids, in the order that they had.

    `scores` and `ids` are [rows, width]. Of equal scores the lower id wins. A score of -inf is never kept, and a row
    that has too few others ends with scores of -inf and ids of -1.
    """
    width = scores.shape[1]
    if lengths is not None:
        scores = scores.masked_fill(torch.arange(width, device=scores.device) >= lengths[:, None], -torch.inf)
    by_id = ids.argsort(dim=1)
    best = by_id.gather(1, scores.gather(1, by_id).argsort(dim=1, descending=True, stable=True)[:, :k])
    # An empty column after the last stands for what is missing.
    best = F.pad(best.masked_fill(scores.gather(1, best) == -torch.inf, width), (0, max(k - width, 0)), value=width)
    columns = best.sort(dim=1).values
    return F.pad(scores, (0, 1), value=-torch.inf).gather(1, columns), F.pad(ids, (0, 1), value=-1).gather(1, columns)


def find_slots(
    picks: Tensor, table: Tensor, rows: Tensor, lengths: Tensor, shard: KeyShard, slots: Tensor, counts: Tensor
) -> None:
    """Fill `slots` [tokens, top k] with where the shard holds a token's picks, and `counts` with how many it holds.

    `rows` has each token's row of the block table, and `lengths` how many keys it sees on the shard. Its picks are
    held to those, since a row of padding has stale ones. The rest of `slots` is 0.
    """
    size, dcp, interleave, rank = shard
    index = picks // (interleave * dcp) * interleave + picks % interleave
    own = (picks >= 0) & (picks // interleave % dcp == rank) & (index < lengths[:, None])
    own &= own.cumsum(dim=1) <= lengths[:, None]
    found = (table[rows[:, None], index * own // size] * size + index % size) * own
    slots.copy_(found.gather(1, (~own).byte().argsort(dim=1, stable=True)))
    counts.copy_(own.sum(dim=1))
