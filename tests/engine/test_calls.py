"""A command reaches every rank in order with the steps, in a step of its own, and is acknowledged."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_engine.worker.worker import Worker
from tests.support.engines import assert_equal_to_reference, generate, start


@pytest.fixture
def ranks_called(monkeypatch):
    """The ranks that have run a call. The last one is slow to."""
    called, apply = [], Worker.apply

    def note(worker, step):
        context = worker.runner.model.context
        if step.call and context.rank.rank == context.config.settings.ranks - 1:
            time.sleep(0.05)
        apply(worker, step)
        if step.call:
            called.append(context.rank.rank)

    monkeypatch.setattr(Worker, "apply", note)
    return called


@pytest.mark.parametrize(("layout", "ranks"), [({}, 1), ({"tp": 2, "pp": 2}, 4), ({"dp": 2, "ep": True}, 2)], ids=str)
def test_a_reset_returns_as_soon_as_every_rank_has_run_it(tiny, ranks_called, layout, ranks):
    model = tiny("qwen3_moe")
    with start(model, **layout) as llm:
        generate(llm, model.prompts(40))
        started = time.monotonic()
        llm.reset_prefix_cache()
        assert sorted(ranks_called) == list(range(ranks)) and time.monotonic() - started < 4
        assert generate(llm, model.prompts(40))[0].num_cached_tokens == 0


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_5_moe", {"pp": 2, "dp": 2, "ep": True}), ("qwen3_5", {"tp": 2})], ids=str
)
def test_calls_between_the_steps_of_running_requests_change_no_token(tiny, ranks_called, family, layout):
    model, finished = tiny(family), threading.Event()

    def keep_resetting():
        while not finished.is_set():
            llm.reset_prefix_cache()

    with start(model, max_num_batched_tokens=16, **layout) as llm, ThreadPoolExecutor(1) as pool:
        resets = pool.submit(keep_resetting)
        try:
            results = generate(llm, model.prompts(50, 3, 21), max_tokens=40)
        finally:
            finished.set()
        resets.result()
    assert ranks_called.count(0) > 1
    assert_equal_to_reference(model, results)
