"""Recurrent states and their snapshots, against the stand-in worker."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine.cache.layout import CacheLayout
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import NewRequest, Prompt, Sampling
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.step import StepResult
from tests.support.stand_in_worker import (
    BUDGET,
    LONGEST,
    REQUESTS,
    SIZE,
    STOP,
    Worker,
    alone,
    layout_of,
    run_to_the_end,
)


def hybrid(*pages, windows=(None,), size=SIZE):
    """The last page size is the state's."""
    return layout_of(windows, pages, size)


@pytest.mark.parametrize("layout", [hybrid(1, 1), hybrid(3, 1), hybrid(1, 12), hybrid(2, 1, 5, windows=(None, 6))])
@settings(max_examples=300)
@given(
    st.lists(st.tuples(REQUESTS, st.booleans()), min_size=1, max_size=12),
    st.integers(0, 12),
    st.dictionaries(st.integers(0, 30), st.integers(0, 11)),
    st.sets(st.integers(0, 60)),
)
def test_snapshots_preemption_late_masks_and_aborts_change_no_other_output(layout, requests, spare, aborts, late):
    slabs = layout.slabs_for(LONGEST, BUDGET) + spare
    scheduler, worker = Scheduler(layout, slabs, max_running=5, token_budget=BUDGET), Worker(layout, slabs)
    prompts = [[1] * shared + tail for (shared, tail, _), _ in requests]
    outputs, in_flight, paused = [[] for _ in requests], None, []
    for turn in range(2000):
        if turn < len(requests):
            (_, _, most), masked = requests[turn]
            sampling = Sampling(max_tokens=most, stop_ids=frozenset([STOP]), grammar="any" if masked else None)
            scheduler.add(NewRequest(turn, Prompt.of(prompts[turn]), sampling))
        scheduler.abort([aborts[turn]] if turn in aborts else [])
        step = scheduler.schedule()
        launched = worker.run(step) if step.rows else None
        for output in scheduler.finish(in_flight) if in_flight else ():
            outputs[output.request_id] += output.tokens
        scheduler.resume(paused)
        paused = [each.id for each in scheduler.masked_requests()[:2]] if step.masked and turn in late else []
        scheduler.pause(paused)
        in_flight = launched
        if turn >= len(requests) and not (scheduler.has_requests or in_flight):
            break
    for index, (output, ((_, _, most), _)) in enumerate(zip(outputs, requests, strict=True)):
        wanted = alone(prompts[index], most)
        assert output == (wanted[: len(output)] if index in aborts.values() else wanted)
    assert not scheduler.has_requests and scheduler.load.kv_cache_usage == 0


def cached_tokens(scheduler, worker, *prompts, most=1):
    for request_id, prompt in enumerate(prompts):
        scheduler.add(NewRequest(request_id, Prompt.of(prompt), Sampling(max_tokens=most)))
    outputs = run_to_the_end(scheduler, worker)[0]
    firsts = {output.request_id: output.cached_tokens for output in reversed(outputs)}
    return [firsts[n] for n in range(len(prompts))]


@pytest.fixture
def roomy():
    return Scheduler(hybrid(1, 8), 200, max_running=8, token_budget=500), Worker(hybrid(1, 8), 200)


def test_the_next_turn_hits_at_the_end_of_the_reply_or_before_a_rewritten_prompt_end(roomy):
    prompt = list(range(100, 150))
    cached_tokens(*roomy, prompt, most=30)
    reply = alone(prompt, 30, stop=None)
    assert cached_tokens(*roomy, [*prompt, *reply, 7, 7], [*prompt[:-4], 8, *reply]) == [76, 40]


def test_a_shared_system_prompt_is_computed_twice_and_equal_prompts_once(roomy):
    system = list(range(100, 142))
    assert cached_tokens(*roomy, *([*system, *[n] * 20] for n in range(4))) == [0, 0, 40, 40]
    assert cached_tokens(*roomy, *[list(range(200, 250))] * 3) == [0, 40, 48]


def hit_rate(layout, slabs, conversations, keeps_replies):
    """Turns of random conversations, eight at a time. Each starts with 8k tokens, and its template rewrites four."""
    scheduler, rng = Scheduler(layout, slabs, max_running=8, token_budget=8192), random.Random(0)
    histories = [rng.choices(range(50_000), k=8192) for _ in range(conversations)]
    hit = total = 0
    for _ in range(conversations):
        chosen = rng.sample(range(conversations), 8)
        for n in chosen:
            histories[n] += rng.choices(range(50_000), k=rng.randint(50, 500))
            scheduler.add(NewRequest(n, Prompt.of(histories[n] + [1] * 4), Sampling(max_tokens=rng.randint(50, 400))))
            total += len(histories[n]) + 4
            histories[n] += [1] * 4 if keeps_replies else [2]
        while scheduler.has_requests:
            step = scheduler.schedule()
            for output in scheduler.finish(StepResult([[3]] * len(step.sampled))) if step.rows else ():
                histories[output.request_id] += output.tokens
                hit += output.cached_tokens
    return hit / total


@pytest.mark.parametrize("keeps_replies", [True, False])
@pytest.mark.parametrize("gib", [8, 16, 64])
def test_conversations_hit_as_with_attention_in_every_layer(gib, keeps_replies):
    """With Qwen3.5-9B's sizes in KiB: a block of 8 layers' keys and values, and 24 layers' state."""
    block, state = 512, 50_880
    layout, attention = hybrid(block, state, size=16), CacheLayout(TokenLayout(16))
    ours = hit_rate(layout, (gib << 20) // state, 16, keeps_replies)
    theirs = hit_rate(attention, (gib << 20) // (4 * block), 16, keeps_replies)
    assert ours >= 0.9 * theirs > 0


def test_a_long_reply_amid_many_prompts_leaves_slabs_for_their_states():
    """Each of its blocks could land in a slab of its own, and keep that from ever holding a state."""
    scheduler = Scheduler(hybrid(1, 32), 40, max_running=3, token_budget=500)
    scheduler.add(NewRequest(0, Prompt.of([0]), Sampling(max_tokens=400)))
    for turn in range(1, 400):
        scheduler.add(NewRequest(turn, Prompt.of([turn] * 100), Sampling()))
        for _ in range(2):
            scheduler.finish(StepResult([[1]] * len(scheduler.schedule().sampled))) if scheduler.has_requests else None
        assert scheduler.load.waiting == 0
