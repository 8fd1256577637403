"""Drafts and pipeline stages in the scheduler, and the choice of a draft length."""

from collections import deque
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine.cache.layout import CacheLayout
from dist_engine.config.speculative import Speculation
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import NOT_FINITE, NewRequest, Prompt, Sampling
from dist_engine.scheduler import ngram, speculation
from dist_engine.scheduler.request import Request
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.scheduler.speculation import Speculator, StepTimes
from dist_engine.step import ScheduledRequest, SchedulerOutput, StepResult
from tests.support.stand_in_worker import BUDGET, LONGEST, REQUESTS, SIZE, STOP, Worker, alone, layout_of

# An 8B model on an H100, and a draft head that costs a tenth of it.
TARGET = StepTimes([(1, 0.005), (64, 0.006), (512, 0.02)])
DRAFTER = StepTimes([(1, 0.0005), (64, 0.0006), (512, 0.002)])
PLAIN = CacheLayout(TokenLayout(SIZE))


def speculator(method="mtp", stages=1, max_len=LONGEST, length=3, fixed=(), shares_keys=False):
    drafter = None if method == "ngram" else "any"
    keys = Speculation(method=method, num_tokens=length, fixed_lengths=fixed, lookup_min=1, lookup_max=2, model=drafter)
    config = SimpleNamespace(speculation=keys, pp=stages, most_draft_tokens=384, max_model_len=max_len)
    return Speculator(config, TARGET, drafter and DRAFTER, drafts_share_keys=shares_keys)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(
    ("windows", "pages"), [((None,), (1,)), ((None, 5), (1, 5)), ((None,), (1, 1)), ((None, 6), (2, 1, 5))], ids=str
)
@settings(max_examples=200)
@given(
    st.lists(st.tuples(REQUESTS, st.booleans()), min_size=1, max_size=10),
    st.sampled_from(["mtp", "ngram"]),
    st.integers(0, 12),
    st.dictionaries(st.integers(0, 30), st.integers(0, 9)),
    st.sets(st.integers(0, 60)),
)
def test_drafts_stages_preemption_late_masks_and_aborts_change_no_output(
    stages, windows, pages, requests, method, spare, aborts, late
):
    layout = layout_of(windows, pages)
    slabs, adviser = (
        layout.slabs_for(LONGEST, BUDGET) + spare,
        speculator(method, stages, fixed=((1, 2, 3), (3, 3, 0), (4, 5, 2))),
    )
    scheduler, worker = Scheduler(layout, slabs, 5, BUDGET, stages=stages, speculator=adviser), Worker(layout, slabs)
    prompts = [[1] * shared + tail for (shared, tail, _), _ in requests]
    outputs, upstream, in_flight, paused = [[] for _ in requests], deque(), [], []

    def finish():
        for output in scheduler.finish(in_flight.pop()) if in_flight else ():
            outputs[output.request_id] += output.tokens
        scheduler.resume(paused)

    for turn in range(3000):  # as the step loop does
        if turn < len(requests):
            (_, _, most), masked = requests[turn]
            sampling = Sampling(max_tokens=most, stop_ids=frozenset([STOP]), grammar="any" if masked else None)
            scheduler.add(NewRequest(turn, Prompt.of(prompts[turn]), sampling))
        scheduler.abort([aborts[turn]] if turn in aborts else [])
        step = scheduler.schedule()
        assert sum(step.counts) <= BUDGET and all(step.counts)
        upstream.extend([step] * bool(step.rows))
        if len(upstream) >= (stages if step.rows else 1):
            launched = worker.run(step := upstream.popleft())
            finish()
            paused = [each.id for each in scheduler.masked_requests()[:2]] if turn in late else []
            scheduler.pause(paused)
            in_flight.append(launched)
            if step.verifying or step.drafting or stages > 1:
                finish()
        elif not step.rows:
            finish()
        if turn >= len(requests) and not (scheduler.has_requests or upstream or in_flight or paused):
            break
        paused = paused if in_flight else []
    scheduler.schedule()
    for index, (output, ((_, _, most), _)) in enumerate(zip(outputs, requests, strict=True)):
        wanted = alone(prompts[index], most)
        assert output == (wanted[: len(output)] if index in aborts.values() else wanted)
    assert not scheduler.has_requests and scheduler.load.kv_cache_usage == 0


def test_decodes_are_spread_over_the_stages_and_a_prompt_over_several_steps():
    scheduler = Scheduler(PLAIN, 9000, max_running=9, token_budget=16384, stages=4)
    for request_id in range(8):
        scheduler.add(NewRequest(request_id, Prompt.of([request_id]), Sampling(max_tokens=9)))
    scheduler.finish(StepResult([[1]] * len(scheduler.schedule().rows)))
    assert [scheduler.schedule().counts for _ in range(5)] == [[1, 1]] * 4 + [[]]
    scheduler.add(NewRequest(8, Prompt.of([9] * 9000), Sampling()))
    assert [sum(scheduler.schedule().counts) for _ in range(5)] == [2252, 2048, 2048, 2048, 604]


def test_a_late_mask_from_before_a_preemption_does_not_pause_the_readmitted_request():
    scheduler = Scheduler(PLAIN, 99, 5, BUDGET, stages=3)
    scheduler.add(NewRequest(0, Prompt.of([1, 2, 3]), Sampling(max_tokens=5, grammar="any")))
    scheduler.schedule()
    scheduler._queues.preempt(scheduler._queues.running.first)
    scheduler.schedule()
    scheduler.pause([request.id for request in scheduler.masked_requests()])
    assert scheduler.finish(StepResult([[7]])) == []
    scheduler.resume([0])
    assert [output.tokens for output in scheduler.finish(StepResult([[8]]))] == [[8]]
    (decode,) = scheduler.schedule().requests
    assert (decode.start, decode.last_token) == (3, 8)


def test_a_request_whose_draft_overflows_is_computed_again_without_drafts():
    scheduler = Scheduler(PLAIN, 99, 1, BUDGET, speculator=speculator(fixed=((1, 1, 2),)))
    scheduler.add(NewRequest(0, Prompt.of([1, 2]), Sampling(max_tokens=9)))
    assert scheduler.schedule().drafting and scheduler.finish(StepResult([[3]], drafts=[[4, 5]]))
    assert scheduler.schedule().verifying and scheduler.finish(StepResult([[NOT_FINITE]], drafts=[[4, 5]])) == []
    again = scheduler.schedule()
    assert (again.starts, again.counts, again.drafting) == ([0], [3], [])
    assert [output.finish_reason for output in scheduler.finish(StepResult([[NOT_FINITE]]))] == ["error"]


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 6, 1, 2], [3, 4, 5]),  # the longer match, though the shorter is later
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6]),  # of equal ones, the later
        ([5, 7, 8, 7, 8], [7, 8, 7]),
        ([0xD800, 2_000_000, 1, 0xD800], [2_000_000, 1, 0xD800]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_prompt_lookup(tokens, wanted):
    prompt = Prompt.of(tokens)
    request = Request(0, prompt, Sampling(), prompt.token_ids(), keys=None, page_keys=None)
    assert ngram.lookup(request, 1, 3, count=3, reach=99) == wanted


def simulate(monkeypatch, adviser, requests, right, steps=1000, key_seconds=0.0, shares_keys=False):
    """Tokens a second with the chosen lengths, over those with none. Each draft is right for `right` places."""
    clock, tokens = SimpleNamespace(now=0.0), 0
    monkeypatch.setattr(speculation, "time", SimpleNamespace(monotonic=lambda: clock.now))
    attention, rows = key_seconds * 1000 * requests, list(range(requests))
    for _ in range(steps):
        length = adviser.draft_length(requests)
        drafts = {"drafts": [0] * length, "wants_drafts": True} if length else {}
        step = SchedulerOutput([ScheduledRequest(row, 1000, 1 + length, **drafts) for row in rows], draft_length=length)
        if length:
            for _ in rows:
                adviser.acceptance.record(length, min(right, length))
        reads = 1 if shares_keys else 1 + length
        clock.now += TARGET(requests * (1 + length)) + length * DRAFTER(requests) + attention * reads
        tokens += 1 + min(right, length)
        adviser.finish(step, requests)
    return tokens / clock.now * (TARGET(requests) + attention)


@pytest.mark.parametrize("requests", [1, 2, 8, 32, 128, 400])
def test_a_useless_drafter_costs_under_two_percent(monkeypatch, requests):
    assert simulate(monkeypatch, speculator(), requests, right=0) > 0.98


def test_the_draft_length_follows_acceptance_and_load(monkeypatch):
    adviser = speculator(length=5)
    assert simulate(monkeypatch, adviser, 1, right=9) > 3.9 and adviser.draft_length(1) == 5
    assert simulate(monkeypatch, adviser, 1, right=2) > 2.3 and adviser.draft_length(1) in (2, 3)
    assert simulate(monkeypatch, adviser, 1, right=0) > 0.95
    assert simulate(monkeypatch, adviser, 1, right=9) > 2.5
    assert [adviser.draft_length(requests) for requests in (8, 150, 400)] == [5, 2, 0]


def test_no_drafts_are_verified_where_attention_takes_most_of_a_step(monkeypatch):
    assert simulate(monkeypatch, speculator(), 16, right=1, key_seconds=2e-5) > 0.98


def test_drafts_are_verified_after_a_long_context_if_they_read_it_once(monkeypatch):
    adviser = speculator(shares_keys=True)
    assert simulate(monkeypatch, adviser, 16, right=1, key_seconds=2e-5, shares_keys=True) > 1.9
