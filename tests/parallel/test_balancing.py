"""Choosing a placement of experts, and moving their weights to it."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from dist_engine.parallel import expert_moves
from dist_engine.parallel.balancing import first_placement, imbalance, rebalance
from dist_engine.parallel.expert_moves import ExpertMoves
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.in_memory import InMemoryCommunicator


def busiest_over_mean(placement, load, ranks):
    shares = [load[expert] / list(placement).count(expert) for expert in placement]
    rank_loads = [part.sum() for part in np.array_split(np.array(shares), ranks)]
    return max(rank_loads) / np.mean(rank_loads)


def twice_the_mean(placement, ranks, spread):
    """Return a lognormal load of 256 experts, whose busiest rank has about twice the mean."""
    loads = (np.random.default_rng(seed).lognormal(8, spread, 256).astype(np.int64) for seed in range(1000))
    return next(load for load in loads if 2 <= busiest_over_mean(placement, load, ranks) < 2.2)


@pytest.mark.parametrize(("ranks", "spread"), [(8, 1.6), (32, 1.0), (64, 1.0)])
def test_with_a_redundant_slot_on_each_rank_twice_the_mean_comes_within_15_percent(ranks, spread):
    placement = first_placement(256, 256 + ranks)
    load = twice_the_mean(placement, ranks, spread)
    balanced = rebalance(placement, load, ranks)
    print(f"{busiest_over_mean(placement, load, ranks):.2f} to {busiest_over_mean(balanced, load, ranks):.2f}")
    assert busiest_over_mean(balanced, load, ranks) <= 1.15
    assert imbalance(balanced, load, ranks) == pytest.approx(busiest_over_mean(balanced, load, ranks), rel=1e-4)
    assert rebalance(balanced, load, ranks) is balanced


@pytest.mark.parametrize(("ranks", "spread"), [(8, 1.6), (32, 1.0)])
def test_with_no_copies_the_busiest_expert_ends_beside_the_idlest_ones(ranks, spread):
    """No placement can do better than that."""
    placement = first_placement(256, 256)
    load = twice_the_mean(placement, ranks, spread)
    best = (load.max() + np.sort(load)[: 256 // ranks - 1].sum()) / (load.sum() / ranks)
    assert busiest_over_mean(rebalance(placement, load, ranks), load, ranks) == pytest.approx(best)


@given(st.lists(st.integers(0, 1000), min_size=4, max_size=12), st.integers(2, 4), st.integers(0, 4))
def test_every_expert_keeps_a_slot_and_no_placement_is_worse_than_the_one_before(load, ranks, redundant):
    placement = first_placement(len(load), len(load) + redundant)
    for counts in (np.array(load), np.array(load[::-1])):
        balanced = rebalance(placement, counts, ranks)
        assert len(balanced) == len(placement) and set(balanced) == set(range(len(load)))
        assert not counts.any() or busiest_over_mean(balanced, counts, ranks) <= busiest_over_mean(
            placement, counts, ranks
        )
        placement = balanced


@pytest.mark.parametrize(("dp", "tp"), [(3, 1), (1, 3), (2, 3)])
def test_weights_arrive_in_their_new_slots_although_they_move_in_pieces(monkeypatch, dp, tp):
    monkeypatch.setattr(expert_moves, "_PIECE_BYTES", 100)
    rng = np.random.default_rng(0)
    placements = [rng.permutation(first_placement(10, 14)) for _ in range(4)]
    weights = torch.randn(10, 7, 3)
    store = dist.HashStore()

    def join(name, rank, size):
        if size == 1:
            return Group()
        communicator = InMemoryCommunicator(dist.PrefixStore(name, store), rank, size, timedelta(seconds=60))
        return Group(rank, range(size), communicator)

    def connect(rank):
        replica, tp_rank = divmod(rank, tp)
        return Groups(tp=join(f"tp{replica}", tp_rank, tp), dp=join(f"dp{tp_rank}", replica, dp))

    def work(rank, groups):
        local = weights[np.array_split(placements[0], dp * tp)[rank]]
        history = [local.clone()]
        for old, new in pairwise(placements):
            ExpertMoves(old, new, groups, torch.device("cpu")).apply([local])
            history.append(local.clone())
        return torch.stack(history)

    with ThreadPoolExecutor(dp * tp) as threads:
        all_groups = list(threads.map(connect, range(dp * tp)))
        seen = torch.cat(list(threads.map(work, range(dp * tp), all_groups)), dim=1)
    assert seen.equal(weights[np.stack(placements)])
