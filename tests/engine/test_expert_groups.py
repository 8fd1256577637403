"""--expert-parallel-size: several independent groups of replicas, each with one set of experts."""

import pytest

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.models.loader import weight_bytes
from dist_engine.parallel.layout import ParallelRank
from tests.support.engines import assert_equal_to_reference, generate, start


def config_of(model, **settings):
    return resolve(Settings(model=str(model.path), **settings), "cpu")


@pytest.mark.parametrize(
    "layout",
    [{"dp": 4, "ep_size": 2}, {"dp": 2, "tp": 2, "ep_size": 2}, {"dp": 4, "pp": 2, "ep_size": 2}],
    ids=str,
)
def test_every_replica_of_every_group_equals_transformers(tiny, layout):
    model = tiny("qwen3_moe")
    with start(model, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(*range(10, 26, 2)), max_tokens=4))
        assert all(replica["generation_tokens"] for replica in llm.status()["replicas"])


def test_a_rank_holds_what_it_would_in_an_engine_of_one_group(tiny):
    two_groups = config_of(tiny("qwen3_moe"), data_parallel_size=6, expert_parallel_size=3)
    one_group = config_of(tiny("qwen3_moe"), data_parallel_size=3, enable_expert_parallel=True)
    wanted = [weight_bytes(one_group, ParallelRank.of(one_group, rank)) for rank in range(3)]
    assert [weight_bytes(two_groups, ParallelRank.of(two_groups, rank)) for rank in range(6)] == wanted * 2


def test_a_ranks_peers_are_all_in_its_own_group():
    rank = ParallelRank(11, tp=2, pp=2, ep_replicas=2)
    assert list(rank.expert_group_ranks) == [8, 9, 10, 11, 12, 13, 14, 15]
    assert list(rank.dp_ranks) == [11, 15]
    assert (rank.ep_rank, rank.ep_size) == (1, 4)


@pytest.mark.parametrize("size", [1, 3, 6, 16])
def test_a_size_that_makes_no_equal_groups_of_whole_replicas_is_refused(tiny, size):
    with pytest.raises(Refusal, match=f"--expert-parallel-size {size} does not cut .* Use one of: 2, 4, 8"):
        config_of(tiny("qwen3_moe"), tensor_parallel_size=2, data_parallel_size=4, expert_parallel_size=size)


def test_a_model_without_experts_is_refused_by_the_flag_that_was_given(tiny):
    with pytest.raises(Refusal, match="--expert-parallel-size needs a mixture of experts"):
        config_of(tiny(), data_parallel_size=2, expert_parallel_size=2)
