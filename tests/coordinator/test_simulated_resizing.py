"""Resizing on a fake clock, with fake ranks. `test_resizing.py` has real ones."""

from functools import partial

import pytest

from dist_engine.errors import EngineFailure, InvalidRequest, ResizeInProgress
from tests.support.fake_cluster import KILLS, START_SECONDS, STEP_SECONDS


@pytest.fixture
def elastic(start):
    return partial(start, enable_elastic_ep=True)


def column(cluster, field):
    return [replica[field] for replica in cluster.status()["replicas"]]


def resized(cluster, size, **options):
    """Returns how long that took."""
    done = cluster.resize(size, **options)
    seconds = cluster.run_until(done.done)
    done.result()
    return seconds


def test_a_death_in_one_expert_group_leaves_the_other_running_and_it_takes_the_requests(start):
    cluster = start(dp=4, ep_size=2)
    replies = [cluster.submit([0, index], max_tokens=10, replica=index) for index in range(4)]
    cluster.run(0.2)
    cluster.ranks[3].exit()
    assert cluster.finish_requests() < START_SECONDS
    cluster.recover()
    assert all(reply.is_complete for reply in replies)
    assert column(cluster, "group") == [0, 0, 1, 1]
    assert column(cluster, "restarts") == column(cluster, "failovers") == [0, 0, 1, 1]


def test_new_replicas_take_the_load_that_the_first_one_has_no_room_for(elastic):
    cluster = elastic()
    for index in range(12):
        cluster.submit([0, index], max_tokens=400)
    resized(cluster, 3)
    assert column(cluster, "state") == ["ready"] * 3
    for index in range(12):
        cluster.submit([1, index], max_tokens=400)
    cluster.run(1)
    assert [len(cluster.ranks[rank].requests) for rank in range(3)] == [12, 6, 6]


def test_a_draining_replica_finishes_its_requests_and_gets_no_new_one(elastic):
    cluster = elastic(dp=2)
    running = cluster.submit([1], max_tokens=100, replica=1)
    cluster.run(0.1)
    done = cluster.resize(1)
    cluster.run(0.1)
    assert column(cluster, "state") == ["ready", "draining"]
    later = cluster.submit([2], max_tokens=1000, replica=1)
    assert cluster.run_until(done.done) == pytest.approx(100 * STEP_SECONDS, abs=0.3)
    assert running.is_complete and cluster.live_ranks == [0]
    assert column(cluster, "generation_tokens") == [len(later.tokens)]


def test_requests_that_outlast_the_drain_continue_elsewhere_and_never_become_suspects(elastic):
    cluster = elastic()
    resized(cluster, 6)
    reply = cluster.submit([1], max_tokens=50, replica=5)
    cluster.run(0.1)
    assert resized(cluster, 5, drain_timeout=1) == pytest.approx(1, abs=0.3)
    cluster.run(0.1)
    assert resized(cluster, 1, drain_timeout=0) < 0.1
    cluster.finish_requests()
    assert reply.is_complete and column(cluster, "failovers") == [0]


@pytest.mark.parametrize("fault", ["cannot start", "is frozen", "cannot step"])
def test_if_one_new_group_fails_all_are_removed_and_the_next_try_can_succeed(elastic, fault):
    cluster = elastic(dp=2, ep_size=2, startup_timeout=5)
    before = cluster.status()
    done = cluster.resize(6)
    cluster.run(0.1)
    if fault == "cannot start":
        cluster.executor.cannot_start.add(5)
    elif fault == "is frozen":
        cluster.ranks[5].freeze()
    cluster.executor.cannot_step = fault == "cannot step"
    cluster.run_until(done.done)
    with pytest.raises(EngineFailure, match="keeps its 2 replicas. The expert group of .* did not start"):
        done.result()
    cluster.run(60)
    assert cluster.status() == before and cluster.live_ranks == [0, 1]

    cluster.executor.cannot_start.clear()
    cluster.executor.cannot_step = False
    resized(cluster, 6)
    assert column(cluster, "state") == ["ready"] * 6 and column(cluster, "last_failure") == [None] * 6


def test_a_drain_is_called_off_if_it_would_leave_no_ready_replica(elastic):
    cluster = elastic(dp=2, recovery_timeout=1)
    cluster.submit([1], max_tokens=100, replica=1)
    cluster.run(0.1)
    done = cluster.resize(1)
    cluster.run(0.1)
    cluster.executor.cannot_start.add(0)
    cluster.ranks[0].exit()
    cluster.submit([2])
    cluster.finish_requests()
    assert "None of the replicas that would stay is ready" in str(done.exception())
    assert all(reply.is_complete for reply in cluster.replies) and cluster.replica(1)["state"] == "ready"


def test_a_replica_that_is_down_can_be_removed_and_is_not_tried_again(elastic):
    cluster = elastic(dp=2, max_restarts=1)
    cluster.executor.cannot_start.add(1)
    cluster.ranks[1].exit()
    cluster.run_until(lambda: cluster.replica(1)["state"] == "down")
    resized(cluster, 1)
    cluster.executor.cannot_start.clear()
    cluster.run(100)
    assert cluster.live_ranks == [0]
    resized(cluster, 2)
    assert column(cluster, "state") == ["ready"] * 2


def test_a_deadly_request_on_a_draining_replica_still_fails_alone(elastic):
    cluster = elastic(dp=3)
    innocent = cluster.submit([1], max_tokens=200, replica=2)
    deadly = cluster.submit([KILLS], replica=2)
    cluster.run(0.01)
    cluster.resize(2)
    cluster.finish_requests()
    assert innocent.is_complete and "died 3 times" in deadly.error


def test_a_second_resize_is_refused_while_one_runs(elastic):
    cluster = elastic()
    first = cluster.resize(2)
    second = cluster.resize(3)
    cluster.run_until(first.done)
    assert isinstance(second.exception(), ResizeInProgress) and cluster.size == 2


@pytest.mark.parametrize(
    ("settings", "size", "cause"),
    [
        ({"enable_elastic_ep": False}, 2, "Start it with --enable-elastic-ep"),
        ({}, 0, "from 1 to 256"),
        ({"elastic_ep_max_dp_size": 3}, 4, "from 1 to 3, which --elastic-ep-max-dp-size"),
        ({"dp": 2, "ep": True}, 3, "a multiple of 2"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused_and_starts_nothing(elastic, settings, size, cause):
    cluster = elastic(**settings)
    before = set(cluster.ranks)
    with pytest.raises(InvalidRequest, match=cause):
        resized(cluster, size)
    assert set(cluster.ranks) == before
