"""What the coordinator does for a step or a request must not grow with the number of replicas."""

import cProfile
import pstats

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coordinator import STEP_SECONDS, simulate
from dist_engine.coordinator.cache_estimate import CacheEstimate
from dist_engine.coordinator.fleet import Fleet
from dist_engine.protocol import Ping


def calls_for_a_request(cluster):
    """The calls of the coordinator's functions, apart from those of the ticks."""
    cluster.submit([0], max_tokens=2)
    cluster.finish_requests()
    cluster._coordinator.fleet._next_tick = cluster.clock.now + 60
    cluster.run(1)  # for the last tick's pings to be answered
    with cProfile.Profile() as profile:
        cluster.submit([1] * 200, max_tokens=20)
        cluster.finish_requests()
    stats = pstats.Stats(profile).stats
    return sum(calls for (path, _, _), (calls, *_) in stats.items() if "dist_engine/coordinator" in path)


def test_a_request_takes_no_more_calls_among_256_replicas_than_among_4(start):
    assert 0 < calls_for_a_request(start(dp=256)) <= 1.1 * calls_for_a_request(start(dp=4))


def test_a_replica_is_pinged_only_while_it_finishes_no_steps(start, monkeypatch):
    cluster = start(dp=2, tp=2)
    cluster.submit([0], max_tokens=1000, replica=1)
    cluster.run(1)
    pinged = []
    send = Fleet.send

    def note_ping(fleet, rank, message):
        pinged.extend([rank] if isinstance(message, Ping) else [])
        send(fleet, rank, message)

    monkeypatch.setattr(Fleet, "send", note_ping)
    cluster.run(1)
    assert set(pinged) == {0, 1}
    cluster.ranks[3].freeze()
    cluster.run_until(lambda: cluster.replica(1)["last_failure"], seconds=5)
    assert "Rank 3 is stopped" in cluster.replica(1)["last_failure"]


PROMPTS = st.lists(st.integers(0, 1), max_size=9)


@given(history=st.lists(st.tuples(PROMPTS, st.integers(0, 3)), max_size=12), prompt=PROMPTS)
def test_the_cache_estimate_finds_the_longest_prefix_that_each_cache_has_not_evicted(history, prompt):
    def chunks_of(tokens):
        return [bytes(tokens[:end]) for end in range(1, len(tokens) + 1)]

    capacity = 30
    estimate = CacheEstimate(4, capacity, chunk_tokens=1)
    for tokens, cache in history:
        estimate.remember(chunks_of(tokens), cache, new_tokens=capacity // 2)  # so each keeps its last two prompts
    wanted = []
    for cache in range(4):
        kept = [tokens for tokens, sent_to in history if sent_to == cache][-2:]
        wanted.append(max((len(set(chunks_of(tokens)) & set(chunks_of(prompt))) for tokens in kept), default=0))
    assert estimate.cached_tokens(chunks_of(prompt)).tolist() == wanted


def test_the_simulation_delivers_a_token_for_each_request_in_each_step():
    result = simulate(replicas=4, requests_per_replica=4, seconds=1)
    assert result.tokens_per_second == pytest.approx(16 / STEP_SECONDS, rel=0.1)
    assert 0 < result.busy < 1
