"""What the pool does for thousands of blocks at once, against doing it for each, and against plain containers."""

import math
import random
from itertools import takewhile

import numpy as np
import pytest

from dist_engine.cache import block_pool, slab_queue
from dist_engine.cache.block_pool import BlockPool
from dist_engine.cache.slab_queue import SlabQueue


@pytest.mark.parametrize("seed", range(5))
def test_the_slab_queue_keeps_the_order_of_a_list(seed, monkeypatch):
    monkeypatch.setattr(slab_queue, "_SCAN_LENGTH", 3)
    rng = random.Random(seed)
    slabs = range(1, 21)
    queue = SlabQueue(len(slabs))
    wanted = []
    for _ in range(300):
        absent = [slab for slab in slabs if slab not in wanted]
        joining = rng.sample(absent, rng.randint(0, len(absent)))
        queue.extend(np.array(joining[:-1], dtype=int))
        for slab in joining[-1:]:
            queue.append(slab)
        wanted += joining

        leaving = rng.sample(wanted, rng.randint(0, len(wanted)))
        queue.remove_many(np.array(leaving[1:], dtype=int))
        for slab in leaving[:1]:
            queue.remove(slab)
        wanted = [slab for slab in wanted if slab not in leaving]

        if wanted and rng.random() < 0.5:
            assert queue.pop_oldest() == wanted.pop(0)
        assert [slab for slab in slabs if slab in queue] == sorted(wanted)
        assert len(queue) == len(wanted)
    assert queue.pop_all().tolist() == wanted
    assert not any(slab in queue for slab in slabs)


def serve_branching_prompts(blocks_per_slab, seed):
    """Share, allocate, evict and release at random in a small pool. Returns all that the pool has answered."""
    rng = random.Random(seed)
    pool = BlockPool(60, blocks_per_slab)
    prompts = [[]]  # each is its blocks' keys
    running = []
    answers = []
    for _ in range(400):
        index = rng.randrange(len(pool.groups))
        group = pool.groups[index]
        keys = rng.choice(prompts[-4:])[: rng.randrange(50)] + [rng.randbytes(8) for _ in range(rng.randrange(12))]
        prompts.append(keys)

        first = min(rng.choice([0, 0, 3]), len(keys))
        hit = group.cached_blocks(keys, first, len(keys)).tolist()
        assert hit == list(takewhile(bool, map(group.block_of.get, keys[first:])))
        pool.share(group, hit)
        missing = keys[first + len(hit) :]
        counts = [len(missing) if other is group else 0 for other in pool.groups]
        operations = []
        new_blocks = pool.allocate(counts, operations)[index] if pool.has_room(counts) else []
        num_published = rng.choice([0, len(new_blocks), len(new_blocks)])
        for block, key in zip(new_blocks[:num_published], missing, strict=False):
            group.publish(block, key)
        group.commit(hit)
        running.append((group, hit + new_blocks))

        if group.key_of and rng.random() < 0.2:
            pool.evict(group, rng.choice(list(group.key_of)))
        while len(running) > rng.randrange(4):
            owner, blocks = running.pop(rng.randrange(len(running)))
            pool.release(owner, blocks[::-1])
        answers.append((hit, new_blocks, operations, pool.usage, group.is_pending.tolist()))
    for owner, blocks in running:
        pool.release(owner, blocks)
    assert pool.usage == 0
    return answers


@pytest.mark.parametrize("blocks_per_slab", [(1,), (1, 3), (4, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_that_move_in_bulk_are_found_and_evicted_as_they_are_one_by_one(blocks_per_slab, seed, monkeypatch):
    monkeypatch.setattr(block_pool, "_BLOCKS_PER_RUN", 4)
    monkeypatch.setattr(block_pool, "_MIN_BULK_BLOCKS", math.inf)
    wanted = serve_branching_prompts(blocks_per_slab, seed)
    monkeypatch.setattr(block_pool, "_MIN_BULK_BLOCKS", 1)
    assert serve_branching_prompts(blocks_per_slab, seed) == wanted
