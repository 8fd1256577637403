import numpy as np

from benchmarks.routing import conversations
from dist_engine.cache.keys import KeyMaker
from dist_engine.coordinator.router import RequestRouter
from dist_engine.protocol import Prompt


def test_conversations_hit_the_cache_as_on_one_replica_and_stay_balanced():
    alone, _ = conversations(1, distributed_executor_backend="inline")
    hits, busiest = conversations(4, distributed_executor_backend="inline")
    assert hits >= 0.9 * alone > 0.5
    assert busiest <= 1.3


def test_one_popular_prefix_spreads_over_all_replicas():
    router = RequestRouter(4, 100_000, KeyMaker(b"", tokens_per_block=16))
    chunks = router.chunks(Prompt.of(range(4000)))
    counts = np.bincount([router.route(chunks, 4010, 200, np.ones(4, dtype=bool))[0] for _ in range(1000)])
    assert len(counts) == 4 and counts.max() <= 1.3 * counts.mean()


def test_a_conversation_that_must_move_stays_on_the_host_whose_store_has_it():
    router = RequestRouter(4, 100_000, KeyMaker(b"", tokens_per_block=16), store_tokens=1_000_000)
    for replica, host in enumerate("abba"):
        router.set_store(replica, host)
    chunks = router.chunks(Prompt.of(range(4000)))
    router.release(*router.route(chunks, 4000, 10, np.array([True, False, False, False])))
    replica, work = router.route(chunks, 4000, 10, np.array([False, True, True, True]))
    assert replica == 3 and work < 1000
