"""Failover on a fake clock, with fake ranks. `test_failover.py` and `test_recovery.py` kill and freeze real ones."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine.errors import EngineFailure
from tests.support.fake_cluster import HANGS, KILLS, MAX_RUNNING, RAISES, STALL_SECONDS, START_SECONDS

DEADLY = (KILLS, RAISES, HANGS)


EXPERT_LAYOUTS = [{"dp": 2, "ep": True}, {"dp": 4, "ep_size": 2}]
LAYOUTS = st.sampled_from([{}, {"tp": 2}, {"dp": 2}, {"dp": 3}, {"dp": 2, "tp": 2}, *EXPERT_LAYOUTS])
# Pauses within a message's latency, a step, a back-off, each phase of a restart, and a stall.
PAUSES = st.sampled_from([0, 0.01, 0.06, 0.3, 1.1, 2.3, STALL_SECONDS + 0.3])
ACTIONS = st.sampled_from(
    ["requests", "requests", "pinned request", "deadly request", "abort", "exit", "freeze", "fail", "resize"]
)
EVENTS = st.lists(st.tuples(PAUSES, ACTIONS, st.integers(0, 11)), min_size=4, max_size=16)


def act(cluster, action, choice):
    """Every prompt is different, by its second token."""
    match action:
        case "requests":
            for count in range(1 + choice // 2):
                cluster.submit([0, len(cluster.replies)], max_tokens=1 + 7 * count + choice)
        case "pinned request":
            cluster.submit([0, len(cluster.replies)], replica=choice % len(cluster.ranks))
        case "deadly request":
            cluster.submit([DEADLY[choice % len(DEADLY)], len(cluster.replies)])
        case "abort" if cluster.replies:
            cluster.abort(cluster.replies[-1 - choice % len(cluster.replies)])
        case "exit" | "freeze" | "fail":
            getattr(cluster.ranks[choice % len(cluster.ranks)], action)()
        case "resize":
            num_groups = 1 + choice % 4
            cluster.resize(num_groups * cluster.executor.config.ep_replicas, drain_timeout=[0, 0.5, 60][choice % 3])


@settings(max_examples=5000 if os.environ.get("FULL_SWEEP") else 250)
@given(layout=LAYOUTS, events=EVENTS, seed=st.integers(0, 1000))
def test_in_any_order_of_faults_no_token_is_lost_or_repeated_and_only_a_lone_request_is_blamed(
    start, layout, events, seed
):
    cluster = start(seed, max_restarts=100, startup_timeout=5, enable_elastic_ep=True, **layout)
    for pause, action, choice in events:
        if pause:
            cluster.run(pause)
        act(cluster, action, choice)
    cluster.finish_requests()
    cluster.run_until(lambda: all(done.done() for _, done in cluster.resizes))
    cluster.run(STALL_SECONDS + 1)  # for an aborted deadly request to do its harm, and for any stray output to come
    cluster.recover()

    for reply in cluster.replies:
        assert reply.tokens == reply.wanted[: len(reply.tokens)]
        if reply.finish_reason == "error":
            deaths = [prompts for prompts in cluster.executor.deaths if reply.prompt in prompts]
            assert "died 3 times" in reply.error
            assert len(deaths) >= 3 and deaths[-1] == [reply.prompt]
        elif reply.finish_reason != "abort":
            assert reply.is_complete
    cluster.run(1)
    config = cluster.executor.config
    sizes = [config.dp] + [size for size, done in cluster.resizes if not done.exception()]
    assert len(cluster.status()["replicas"]) == sizes[-1]
    assert cluster.live_ranks == list(range(sizes[-1] * config.settings.replica_size))
    assert not any(cluster.ranks[rank].requests for rank in cluster.live_ranks)
    assert all(replica["running"] == replica["waiting"] == 0 for replica in cluster.status()["replicas"])

    # No quarantine is left over: every replica takes the requests that name it.
    for index in range(sizes[-1]):
        before = cluster.replica(index)["generation_tokens"]
        reply = cluster.submit([0], max_tokens=2, replica=index)
        cluster.finish_requests()
        assert reply.is_complete and cluster.replica(index)["generation_tokens"] == before + 2


@settings(max_examples=40)
@given(layout=LAYOUTS, arrivals=st.lists(st.tuples(PAUSES, st.sampled_from([0, 0, *DEADLY])), min_size=2, max_size=10))
def test_with_no_other_fault_exactly_the_deadly_requests_fail(start, layout, arrivals):
    cluster = start(**layout)
    for index, (pause, first_token) in enumerate(arrivals):
        cluster.run(pause)
        cluster.submit([first_token, index])
    cluster.finish_requests()
    assert [reply.is_complete for reply in cluster.replies] == [token not in DEADLY for _, token in arrivals]


def test_requests_that_were_only_queued_when_their_replica_died_are_no_suspects(start):
    cluster = start()
    cluster.submit([KILLS])
    replies = [cluster.submit([0, index]) for index in range(3 * MAX_RUNNING)]
    cluster.run_until(lambda: len(cluster.executor.deaths) == 3)
    cluster.run_until(lambda: cluster.replica(0)["running"] == MAX_RUNNING)
    cluster.finish_requests()
    assert all(reply.is_complete for reply in replies) and cluster.replica(0)["restarts"] == 3


def test_each_request_waits_for_a_restart_until_a_deadline_of_its_own(start):
    cluster = start(recovery_timeout=2)
    running = cluster.submit([1], max_tokens=500)
    cluster.run(1)
    cluster.ranks[0].exit()
    cluster.run(1.5)
    cluster.ranks[0].freeze()  # its successor never becomes ready
    later = cluster.submit([2])
    assert cluster.run_until(lambda: running.finish_reason) == pytest.approx(0.5, abs=0.05)
    assert cluster.run_until(lambda: later.finish_reason) == pytest.approx(1.5, abs=0.05)
    assert "--recovery-timeout 2" in running.error and "--recovery-timeout 2" in later.error


def test_a_frozen_replica_is_avoided_at_first_and_restarted_at_the_stall_timeout(start):
    cluster = start(dp=2, tp=2)
    cluster.ranks[1].freeze()
    cluster.run(2.25)
    replies = [cluster.submit([0, index], max_tokens=2) for index in range(8)]
    cluster.run(1)
    assert all(reply.is_complete for reply in replies) and cluster.replica(0)["state"] == "ready"
    cluster.run(STALL_SECONDS - 2.25)
    assert "Rank 1 is stopped" in cluster.replica(0)["last_failure"]
    assert cluster.replica(0)["failovers"] == 0


def test_the_exit_of_a_rank_is_the_cause_even_if_its_peers_error_comes_first(start):
    cluster = start(tp=2)
    cluster.ranks[0].fail("a peer has closed its connection")
    cluster.run(0.1)
    cluster.ranks[1].exit()
    cluster.recover()
    assert cluster.replica(0)["last_failure"] == "Rank 1 was killed while serving."


def test_restarts_back_off_and_a_replica_that_is_down_is_taken_back_later(start):
    cluster = start(dp=2, max_restarts=3)
    cluster.executor.cannot_start.add(1)
    cluster.ranks[1].exit()
    pauses = []
    for attempt in range(1, 6):
        cluster.run_until(lambda: cluster.ranks[1].state == "ended" and len(cluster.executor.deaths) == attempt)  # noqa: B023
        pauses.append(cluster.run_until(lambda: cluster.ranks[1].state == "starting"))
    assert pauses == pytest.approx([0.25, 0.5, 1, 30, 30], abs=0.01)
    assert cluster.replica(1)["state"] == "down" and "the library has gone" in cluster.replica(1)["last_failure"]
    reply = cluster.submit([1], replica=1)
    cluster.finish_requests()
    assert reply.is_complete

    cluster.executor.cannot_start.clear()
    cluster.recover()


@pytest.mark.parametrize(("crashed", "seconds_up"), [(False, 1), (True, 31)], ids=["kills", "rare crashes"])
def test_good_restarts_are_not_counted(start, crashed, seconds_up):
    cluster = start(max_restarts=1)
    for _ in range(4):
        cluster.run(seconds_up)
        cluster.ranks[0].exit(crashed=crashed)
        cluster.recover()
    assert cluster.replica(0)["restarts"] == 4


def test_a_crash_loop_and_a_restart_that_cannot_step_both_count(start):
    cluster = start(max_restarts=2)
    cluster.ranks[0].exit(crashed=True)
    cluster.recover()
    cluster.executor.cannot_step = True
    cluster.ranks[0].exit(crashed=True)
    with pytest.raises(EngineFailure, match="(?s)--max-restarts 2 tries.*running a first step.*illegal memory"):
        cluster.recover()
    assert cluster.replica(0)["restarts"] == 2


def test_a_restart_that_makes_no_progress_is_given_up_and_names_its_rank(start):
    cluster = start(tp=2, startup_timeout=10)
    cluster.ranks[0].exit()
    cluster.run(0.5)
    cluster.ranks[1].freeze()
    cluster.run(START_SECONDS + 10)
    assert "--startup-timeout 10 seconds, waiting for rank 1 (starting)" in cluster.replica(0)["last_failure"]
    cluster.recover()


def test_a_call_waits_for_a_frozen_replica_only_until_that_is_given_up(start):
    cluster = start(dp=2)
    assert cluster.run_until(cluster.reset_prefix_cache().is_set) < 0.1
    cluster.ranks[1].freeze()
    assert 1 < cluster.run_until(cluster.reset_prefix_cache().is_set) < 3 * STALL_SECONDS


@pytest.mark.parametrize("dp", [1, 2])
def test_requests_keep_their_priorities_when_their_replica_dies_and_the_urgent_are_sent_first(start, dp):
    cluster = start(dp=dp)
    priorities = [3, -1, 3, 0, -1, 7]
    for number, priority in enumerate(priorities):
        cluster.submit([0, number], max_tokens=500, replica=0, priority=priority)
    cluster.run(0.5)
    cluster.ranks[0].exit()
    cluster.run(0.1)
    cluster.run_until(lambda: len(cluster.ranks[dp - 1].requests) == len(priorities))
    prompts = [request.prompt for request in cluster.ranks[dp - 1].requests.values()]
    assert [prompt.token_ids()[1] for prompt in prompts] == [1, 4, 3, 0, 2, 5]
    assert [prompt.priority for prompt in prompts] == sorted(priorities)
