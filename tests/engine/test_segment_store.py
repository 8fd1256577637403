"""The store of tokenized segments: bounded, and never wrong whatever its writers do to each other."""

import hashlib
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_engine.engine.segment_store import SegmentStore

RING_BYTES = 1 << 20


def key_of(number):
    return hashlib.sha256(str(number).encode()).digest()


def value_of(number):
    return random.Random(number).randbytes(3000 + number % 2000)


@pytest.fixture
def shared():
    """A store, and the descriptor of its memory."""
    store = SegmentStore(RING_BYTES)
    descriptor = store.share()
    yield store, descriptor
    os.close(descriptor)


def test_old_values_make_room_and_one_that_is_in_use_stays(shared):
    store, descriptor = shared
    for number in range(2000):
        store.put(key_of(number), value_of(number))
        assert store.get(key_of(0)) == value_of(0)
    assert os.fstat(descriptor).st_size < 1.05 * RING_BYTES
    assert [store.get(key_of(number)) for number in range(1, 1700)] == [None] * 1699
    assert all(store.get(key_of(number)) == value_of(number) for number in range(1900, 2000))


def test_a_huge_value_does_not_push_out_all_others(shared):
    store, _ = shared
    store.put(key_of(0), b"")
    store.put(key_of(1), bytes(RING_BYTES - 64))
    assert store.get(key_of(0)) == b""
    assert store.get(key_of(1)) is None


def test_a_key_does_not_find_another_that_has_its_place_in_the_index(shared):
    store, _ = shared
    store.put(bytes(31) + b"a", b"secret")
    assert store.get(bytes(31) + b"b") is None


def test_racing_writers_and_torn_memory_cause_only_misses(shared):
    _, descriptor = shared

    def use(seed):
        rng = random.Random(seed)
        store = SegmentStore(RING_BYTES)
        store.attach(descriptor)
        num_hits = 0
        with mmap.mmap(descriptor, 0) as memory:
            for _ in range(2000):
                number = rng.randrange(300)
                found = store.get(key_of(number))
                assert found in (None, value_of(number))
                num_hits += found is not None
                store.put(key_of(number), value_of(number))
                memory[rng.randrange(8, rng.choice([1 << 14, len(memory)]))] ^= 1
        return num_hits

    with ThreadPoolExecutor(4) as threads:
        assert min(threads.map(use, range(4))) > 200
