from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_engine.attention.shapes import RankShapes
from dist_engine.config.model import AttentionSpec
from dist_engine.errors import Refusal
from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import ParallelRank, TokenLayout, split_padded, split_width
from dist_engine.parallel.selftest import prove_collectives


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (9, 3), (28, 4), (40, 10), (32, 32), (64, 8), (128, 1)])
def test_every_query_head_has_one_owner_that_caches_its_kv_head(heads, kv_heads):
    spec = AttentionSpec(num_heads=heads, num_kv_heads=kv_heads, head_dim=8, scale=1.0)
    settings = SimpleNamespace(block_size=16)
    config = SimpleNamespace(settings=settings, dtype="float32", fp8_cache=False, deterministic=False)
    for tp in range(1, heads + 1):
        for dcp in (size for size in range(1, tp + 1) if tp % size == 0):
            owned = []
            for shapes in (RankShapes.of(config, ParallelRank(rank, tp, dcp), spec) for rank in range(tp)):
                own, group = shapes.own, shapes.group
                owned += own.query
                assert set(own.kv) <= set(group.kv)
                for nth, head in enumerate(own.query):
                    assert own.kv[nth * len(own.kv) // len(own.query)] == head * kv_heads // heads
            assert owned == list(range(heads))


@given(st.integers(1, 5000), st.integers(1, 20))
def test_widths_and_vocabularies_are_covered_once(total, parts):
    for shares in (split_width(total, parts), split_width(total, parts, 128), split_padded(total, parts)[0]):
        assert len(shares) == parts and [n for share in shares for n in share] == list(range(total))


@given(st.integers(1, 6), st.sampled_from([1, 2, 4]), st.integers(0, 200))
def test_each_rank_packs_its_positions_with_no_gaps(dcp, interleave, length):
    layout = TokenLayout(4, dcp, interleave)
    for rank in range(dcp):
        own = [position for position in range(length) if position // interleave % dcp == rank]
        assert [(layout.owner(x), layout.local_index(x)) for x in own] == [(rank, n) for n in range(len(own))]
        assert layout.local_count(np.array(length), rank) == len(own) <= 4 * layout.blocks_for(length)


def test_collectives_that_give_wrong_results_are_refused():
    class Silent:
        def __getattr__(self, name):
            return lambda *_: None

    with pytest.raises(Refusal, match="TP group of ranks 0 and 1, rank 0 got wrong results from all-reduce"):
        prove_collectives("TP", Group(0, range(2), Silent()), torch.device("cpu"))
