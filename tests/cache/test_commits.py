"""Which cached blocks outlive a request whose logits are not finite."""

import pytest

from dist_engine.protocol import NOT_FINITE, NewRequest, Prompt, Sampling
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.step import StepResult
from tests.support.stand_in_worker import layout_of

SHARED = list(range(100, 140))
LAYOUTS = {"full": layout_of((None,), (1,)), "with states": layout_of((None,), (1, 8))}
# What a request that begins with `SHARED` finds after one that was only that. A state's snapshot lies before its end.
HIT = {"full": 40, "with states": 32}


def run(scheduler, prompt, *samples):
    """Run one request, which samples these tokens in turn, and return its last output."""
    scheduler.add(NewRequest(0, Prompt.of(prompt), Sampling()))
    samples, outputs = iter(samples), []
    while scheduler.has_requests:
        step = scheduler.schedule()
        outputs += scheduler.finish(StepResult([[next(samples)] for _ in step.sampled]))
    assert next(samples, None) is None
    return outputs[-1]


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def scheduler(layout):
    return Scheduler(LAYOUTS[layout], 200, max_running=4, token_budget=500)


def test_pending_blocks_are_evicted(scheduler):
    assert run(scheduler, [*SHARED, 1], NOT_FINITE).finish_reason == "error"
    assert run(scheduler, [*SHARED, 2], 5).cached_tokens == 0


def test_a_request_that_overflows_by_itself_leaves_the_committed_prefix_that_it_hit(scheduler, layout):
    run(scheduler, SHARED, 5)
    guilty = [*SHARED, 1, 1, 1, 1, 1]
    assert run(scheduler, guilty, NOT_FINITE, NOT_FINITE).finish_reason == "error"
    assert run(scheduler, guilty, 5).cached_tokens == HIT[layout]


def test_a_committed_prefix_is_evicted_if_a_request_overflows_only_with_it(scheduler):
    run(scheduler, SHARED, 5)
    assert run(scheduler, [*SHARED, 1], NOT_FINITE, 5).tokens == [5]
    assert run(scheduler, [*SHARED, 2], 5).cached_tokens == 0
