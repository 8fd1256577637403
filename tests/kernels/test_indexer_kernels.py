import numpy as np
import pytest
import torch

from dist_engine.kernels import registry
from dist_engine.kernels.fp8 import FP8
from dist_engine.kernels.indexer import IndexWork, KeyShard, tokens_in_tile
from dist_engine.kernels.rotary import Rotary
from dist_engine.parallel.layout import TokenLayout
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

BOTH = pytest.mark.parametrize("kind", ["reference", "on_gpu"])


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@BOTH
@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "fp8"),
    [(64, 128, DTYPES[-1], False), (32, 128, DTYPES[-1], True), (5, 24, torch.float32, False)],
    ids=str,
)
def test_scores_are_the_weighted_relu_of_each_heads_product(kind, heads, dim, dtype, fp8):
    tile, table = tokens_in_tile(heads), torch.randperm(40, device=DEVICE).int().view(2, 20)
    q, weights = randn(tile + 1, heads, dim, dtype=dtype), randn(tile + 1, heads, dtype=dtype)
    keys, scores = randn(40, 8, 1, dim).to(FP8 if fp8 else dtype), torch.zeros(tile + 1, 160, device=DEVICE)
    items = ints([[1, 0, tile, 0, 64], [1, 0, tile, 64, 150], [0, 0, 0, 0, 0], [0, tile, 1, 0, 3]])
    getattr(registry.index_scores, kind)(q, weights, keys, IndexWork(table, items, tile), scores)
    wanted = torch.zeros_like(scores)
    for token, (request, length) in enumerate([(1, 150)] * tile + [(0, 3)]):
        own = keys.double()[table[request]].view(-1, dim)[:length]
        wanted[token, :length] = weights[token].double() @ (q[token].double() @ own.T).relu()
    torch.testing.assert_close(scores, wanted, rtol=1e-4, atol=1e-3)


@BOTH
@pytest.mark.parametrize("distinct", [3, 10**6], ids=["ties", "no ties"])
@pytest.mark.parametrize("k", [1, 12, 2048] if DEVICE.type == "cuda" else [12])
def test_the_top_k_is_exact_and_the_lower_id_wins_a_tie(kind, k, distinct):
    width = 96 * k if k > 1 else 128
    lengths = [0, k - 1, k, k + 1, width - 3]
    scores = torch.randint(-distinct, distinct, (len(lengths), width), device=DEVICE) / 7
    scores[:, 1::5], scores[:, 3::11] = scores[:, 1::5] * -0.0, -torch.inf
    ids = torch.stack([torch.randperm(width, device=DEVICE).int() for _ in lengths])
    kept_scores, kept_ids = getattr(registry.keep_top_k, kind)(scores, ids, ints(lengths), k)
    for row, length in enumerate(lengths):
        pairs = [
            pair for pair in zip(scores[row, :length].tolist(), ids[row].tolist(), strict=False) if pair[0] > -np.inf
        ]
        best = set(sorted(pairs, key=lambda pair: (-pair[0], pair[1]))[:k])
        wanted = [pair for pair in pairs if pair in best] + [(-np.inf, -1)] * (k - len(best))
        assert list(zip(kept_scores[row].tolist(), kept_ids[row].tolist(), strict=True)) == wanted


@BOTH
def test_scores_that_overflowed_still_give_k_picks_inside_the_row(kind):
    scores = randn(1, 64)
    scores[0, ::2], scores[0, 5] = torch.nan, torch.inf
    ids = torch.arange(64, device=DEVICE).int()[None]
    picks = getattr(registry.keep_top_k, kind)(scores, ids, ints([40]), 8)[1][0].tolist()
    assert len(set(picks)) == 8 and set(picks) <= set(range(40))


@BOTH
@pytest.mark.parametrize(("dcp", "interleave"), [(1, 1), (3, 1), (2, 4)])
def test_each_pick_has_a_slot_on_the_one_rank_that_caches_it(kind, dcp, interleave):
    layout, table = TokenLayout(8, dcp, interleave), torch.randperm(30, device=DEVICE).int().view(2, 15)
    picks, rows = [[0, 3, 4, 17, 64, 99], [-1] * 6, [5, 7, -1, -1, -1, -1]], [1, 0, 0]
    for rank in range(dcp):
        slots, counts = ints([[7] * 6] * 3), ints([7] * 3)
        shard = KeyShard(8, dcp, interleave, rank)
        getattr(registry.find_slots, kind)(ints(picks), table, ints(rows), ints([120] * 3), shard, slots, counts)
        for token, row in enumerate(rows):
            own = [layout.local_index(each) for each in picks[token] if each >= 0 and layout.owner(each) == rank]
            wanted = [int(table[row, index // 8]) * 8 + index % 8 for index in own]
            assert (slots[token].tolist(), int(counts[token])) == (wanted + [0] * (6 - len(own)), len(own))


@BOTH
def test_stale_picks_in_padding_reach_no_further_than_the_rows_keys(kind):
    picks, slots, counts = ints([[900, 1, 5000, 2], [0, 0, 0, 0], [0, 1, 2, 3]]), ints([[7] * 4] * 3), ints([7] * 3)
    getattr(registry.find_slots, kind)(picks, ints([[3]]), ints([0] * 3), ints([2, 1, 0]), KeyShard(8), slots, counts)
    assert (slots.tolist(), counts.tolist()) == ([[25, 0, 0, 0], [24, 0, 0, 0], [0] * 4], [1, 1, 0])


def test_mlas_narrow_queries_rotate_as_the_end_of_its_wide_keys():
    q, k = randn(5, 6, 192, dtype=DTYPES[-1]), randn(5, 1, 576, dtype=DTYPES[-1])
    k[..., 512:] = q[:, :1, 128:]
    rotary, positions = Rotary(randn(9, 64), 512, interleaved=True), ints([0, 3, 8, 2, 5])
    results = []
    for kernel in (registry.rotate_and_cache.on_gpu, registry.rotate_and_cache.reference):
        cache = k.new_zeros(1, 16, 1, 576)
        results.append(kernel(q, k, None, cache, cache, positions, ints(range(5)), rotary))
        assert results[-1][..., :128].equal(q[..., :128])
        assert_close(results[-1][:, 0, 128:], cache[0, :5, 0, 512:])
    assert_close(*results)
