import numpy as np

from benchmarks.routing import conversations
from dist_engine.coordinator.router import RequestRouter


def test_conversations_hit_the_cache_as_on_one_replica_and_stay_balanced():
    (alone, _), (hits, busiest) = conversations(1), conversations(4)
    assert hits >= 0.9 * alone > 0.5
    assert busiest <= 1.3


def test_one_popular_prefix_spreads_over_all_replicas():
    router, chunks = RequestRouter(4, 100_000), RequestRouter.chunks(range(4000), b"")
    counts = np.bincount([router.route(chunks, 4010, 200, np.ones(4, dtype=bool))[0] for _ in range(1000)])
    assert len(counts) == 4 and counts.max() <= 1.3 * counts.mean()
