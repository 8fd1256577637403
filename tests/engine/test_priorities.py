"""Priorities and the prefill threshold, from Python and from the command line."""

import json

import pytest

from dist_engine import SamplingParams
from dist_engine.cli.main import run
from dist_engine.errors import InvalidRequest
from dist_engine.scheduler.scheduler import Scheduler
from tests.support.engines import assert_equal_to_reference, generate, start

PARAMS = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=2)


@pytest.fixture
def steps(monkeypatch):
    """Every step that is scheduled."""
    seen = []
    schedule = Scheduler.schedule

    def note_step(scheduler):
        seen.append(schedule(scheduler))
        return seen[-1]

    monkeypatch.setattr(Scheduler, "schedule", note_step)
    return seen


def admitted_lengths(steps):
    return [admission.prompt_len for step in steps for admission in step.admitted]


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny(), scheduling_policy="priority", max_num_seqs=1, long_prefill_token_threshold=5) as running:
        yield running


def test_prompts_run_by_priority_and_their_results_keep_their_order(tiny, llm, steps):
    prompts = tiny().prompts(1, 2, 3, 4)
    results = llm.generate(prompts, PARAMS, priority=[2, -(2**63), 2, 0], use_tqdm=False)
    assert admitted_lengths(steps) == [2, 4, 1, 3]
    assert [result.prompt_token_ids for result in results] == prompts
    assert_equal_to_reference(tiny(), results)


def test_no_step_computes_more_of_a_prompt_than_the_threshold(tiny, llm, steps):
    assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(23, seed=1), max_tokens=1))
    assert [count for step in steps for count in step.counts] == [5, 5, 5, 5, 3]


@pytest.mark.parametrize("priority", [1, [1], [1, 2, 3], [1, 0.5], [1, "2"], [1, None], [1, 2**63]], ids=str)
def test_priorities_that_are_not_an_integer_for_each_prompt_are_refused(llm, priority):
    with pytest.raises(InvalidRequest, match="priority must be"):
        llm.generate([[1], [2]], PARAMS, priority=priority)


def test_without_the_policy_only_priority_0_is_accepted(tiny):
    with start(tiny()) as llm:
        assert llm.generate([[1]], PARAMS, priority=[0], use_tqdm=False)
        with pytest.raises(InvalidRequest, match="--scheduling-policy priority"):
            llm.generate([[1]], PARAMS, priority=[1])


def test_an_urgent_line_of_a_file_does_not_wait_for_the_one_above_it(tiny, tmp_path, steps):
    long = {"prompt": [1], "max_tokens": 400, "ignore_eos": True}
    urgent = {"prompt": [2, 3], "max_tokens": 1, "priority": -1}
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(map(json.dumps, [long, urgent])))
    flags = "--device cpu --distributed-executor-backend inline --max-num-seqs 1 --scheduling-policy priority"
    assert run(["generate", str(tiny().path), "-i", str(source), "-o", str(tmp_path / "out"), *flags.split()]) == 0
    assert admitted_lengths(steps)[-2:] == [2, 1]  # whether or not the long one had begun
