import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine.protocol import NewRequest, Prompt, Sampling
from dist_engine.scheduler.scheduler import Scheduler
from tests.support.stand_in_worker import (
    BUDGET,
    LONGEST,
    REQUESTS,
    STOP,
    Worker,
    alone,
    following,
    layout_of,
    run_to_the_end,
)

# Each cache group's window and page size. Qwen3.5's recurrent state is 96 times a block of its KV.
GROUPS = [
    [(None, 1)],
    [(6, 1)],
    [(None, 1), (5, 5)],
    [(3, 2), (None, 3), (10, 7)],
    [(None, 2), (7, 1), (1, 96)],
]


def layout_for(groups):
    windows, pages = zip(*groups, strict=True)
    return layout_of(windows, pages)


# Right drafts, and then wrong ones.
DRAFTS = st.tuples(st.integers(0, 3), st.integers(0, 2))


@pytest.mark.parametrize("groups", GROUPS, ids=str)
@settings(max_examples=300)
@given(
    st.lists(REQUESTS, min_size=1, max_size=12),
    st.integers(0, 6),
    st.dictionaries(st.integers(0, 30), st.integers(0, 11)),
    st.dictionaries(st.integers(0, 30), DRAFTS),
)
def test_overlap_sharing_preemption_drafts_and_aborts_change_no_other_output(groups, requests, spare, aborts, drafts):
    layout = layout_for(groups)
    slabs = layout.slabs_for(LONGEST, BUDGET) + spare
    scheduler, worker = Scheduler(layout, slabs, max_running=5, token_budget=BUDGET), Worker(layout, slabs)
    prompts = [[1] * shared + tail for shared, tail, _ in requests]
    wanted = [alone(prompt, most) for prompt, (_, _, most) in zip(prompts, requests, strict=True)]
    outputs, in_flight = [[] for _ in requests], None
    for turn in range(1000):
        if turn < len(requests):
            sampling = Sampling(max_tokens=requests[turn][2], stop_ids=frozenset([STOP]))
            scheduler.add(NewRequest(turn, Prompt.of(prompts[turn]), sampling))
        scheduler.abort([aborts[turn]] if turn in aborts else [])
        for index, output in enumerate(outputs) if turn in drafts else ():
            right, wrong = drafts[turn]
            scheduler.propose(index, wanted[index][len(output) + 1 :][:right] + [9] * wrong)
        step = scheduler.schedule()
        assert sum(step.counts) <= BUDGET and all(step.counts)
        launched = worker.run(step) if step.rows else None
        for output in scheduler.finish(in_flight) if in_flight else ():
            outputs[output.request_id] += output.tokens
        in_flight = launched
        if turn >= len(requests) and not (scheduler.has_requests or in_flight):
            break
    for index, output in enumerate(outputs):
        assert output == (wanted[index][: len(output)] if index in aborts.values() else wanted[index])
    assert not scheduler.has_requests and scheduler.load.kv_cache_usage == 0


def test_a_request_takes_away_its_right_drafts_and_one_more_token():
    layout, prompt = layout_for(GROUPS[0]), [1, 2, 3]
    scheduler, worker, tokens = Scheduler(layout, 9, 1, BUDGET), Worker(layout, 9), list(prompt)
    for _ in range(6):
        tokens.append(following(tokens))
    scheduler.add(NewRequest(0, Prompt.of(prompt), Sampling(max_tokens=6)))
    scheduler.finish(worker.run(scheduler.schedule()))
    scheduler.propose(0, [*tokens[4:6], 9, tokens[7]])
    assert [output.tokens for output in run_to_the_end(scheduler, worker)[0]] == [tokens[4:7], [tokens[7]], [tokens[8]]]


def test_a_window_releases_its_old_blocks_and_a_prefix_still_hits():
    layout = layout_for(GROUPS[1])
    scheduler, worker = Scheduler(layout, 100, 1, BUDGET), Worker(layout, 100)
    for request_id in range(2):
        scheduler.add(NewRequest(request_id, Prompt.of(list(range(200))), Sampling()))
    outputs, usage = run_to_the_end(scheduler, worker)
    assert usage <= 0.05 and [output.cached_tokens for output in outputs] == [0, 196]


def test_a_step_with_enough_tokens_admits_no_more_but_a_long_prompt_gets_the_whole_budget():
    scheduler = Scheduler(layout_for(GROUPS[0]), 100, max_running=9, token_budget=50, enough_tokens=20)
    for request_id, length in enumerate([8, 8, 8, 60, 30]):
        scheduler.add(NewRequest(request_id, Prompt.of([request_id] * length), Sampling(max_tokens=9)))
    assert [scheduler.schedule().counts for _ in range(3)] == [[8, 8, 8], [1, 1, 1, 47], [1, 1, 1, 13, 30]]


def test_a_step_admits_only_a_few_requests_with_huge_settings():
    scheduler = Scheduler(layout_for(GROUPS[0]), 100, max_running=9, token_budget=50)
    for request_id in range(9):
        scheduler.add(NewRequest(request_id, Prompt.of([1]), Sampling(allowed_ids=list(range(150_000)))))
    assert len(scheduler.schedule().admitted) == 2
