"""Real processes, killed and frozen."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_engine import SamplingParams, StructuredOutputsParams
from dist_engine.errors import EngineFailure
from tests.support.drafters import always_drafting, save_pair
from tests.support.engines import generate, start, tokens_of
from tests.support.processes import is_running, pids_of, wait_until

PROCESSES = {"distributed_executor_backend": "mp"}


def total(status, field):
    return sum(replica[field] for replica in status["replicas"])


def disturbed(llm, work, rank, number=signal.SIGKILL):
    """The result of some work, during which a rank gets a signal."""
    with ThreadPoolExecutor() as pool:
        before, running = total(llm.status(), "generation_tokens"), pool.submit(work)
        wait_until(lambda: total(llm.status(), "generation_tokens") > before + 40, pause=0.002)
        os.kill(pids_of(llm.status())[rank], number)
        assert not running.done()
        return running.result()


def test_with_no_other_replica_requests_wait_and_keep_their_grammar_and_penalties(tiny):
    shared = {"seed": 1, "max_tokens": 300, "logprobs": 0}
    params = [
        SamplingParams(**shared, presence_penalty=1, min_tokens=300, prompt_logprobs=0),
        SamplingParams(**shared, structured_outputs=StructuredOutputsParams(regex="([a-z]{3}-[0-9]{2} ){40}")),
    ]
    with start(tiny(), tp=2, dcp=2, **PROCESSES) as llm:
        wanted = llm.generate(["abc", "de"], params, use_tqdm=False)
        results = disturbed(llm, lambda: llm.generate(["abc", "de"], params, use_tqdm=False), rank=1)
        assert total(llm.status(), "restarts") == 1
    assert tokens_of(results) == tokens_of(wanted)
    assert [result.outputs[0].text for result in results] == [result.outputs[0].text for result in wanted]
    assert (len(results[0].prompt_logprobs), len(results[0].outputs[0].logprobs)) == (3, 300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "rank"),
    [("qwen3_5", {"dp": 2}, 0), ("qwen3_5", {"pp": 2}, 1), ("deepseek_v4", {"dp": 2}, 0)],
    ids=str,
)
def test_a_hybrid_that_speculates_loses_no_token_with_a_replica_or_a_stage(tmp_path, family, layout, rank):
    pair = save_pair(tmp_path, "mtp", family, "partly right")
    config = pair.speculative_config | always_drafting(3)

    def work(llm):
        return tokens_of(generate(llm, pair.target.prompts(5, 70, 9), max_tokens=150, temperature=0.7, seed=3))

    with start(pair.target) as llm:
        wanted = work(llm)
    with start(pair.target, speculative_config=config, **layout, **PROCESSES) as llm:
        assert disturbed(llm, lambda: work(llm), rank) == wanted
        wait_until(lambda: total(llm.status(), "restarts") == 1)


@pytest.mark.slow
def test_expert_parallel_replicas_restart_together(tiny):
    model = tiny("qwen3_moe")
    with start(model, dp=2, ep=True, **PROCESSES) as llm:
        wanted, before = generate(llm, model.prompts(5, 9), max_tokens=300), pids_of(llm.status())
        assert tokens_of(disturbed(llm, lambda: generate(llm, model.prompts(5, 9), max_tokens=300), 1)) == tokens_of(
            wanted
        )
        assert not set(before) & set(pids_of(llm.status()))


@pytest.mark.slow
def test_a_request_that_kills_its_replicas_fails_alone(tiny):
    backend = "tests.support.backends:DiesOn77Tokens"
    with start(tiny(), dp=2, attention_backend=backend, **PROCESSES) as llm:
        wanted = tokens_of(generate(llm, tiny().prompts(5, 9, 3), max_tokens=20))
        *others, deadly = generate(llm, [*tiny().prompts(5, 9, 3), [7] * 77], max_tokens=20)
        assert tokens_of(others) == wanted
        assert deadly.outputs[0].finish_reason == "error" and "died 3 times" in deadly.outputs[0].stop_reason
        assert tokens_of(generate(llm, tiny().prompts(5, 9, 3), max_tokens=20)) == wanted


@pytest.mark.slow
def test_a_request_waits_for_a_restart_only_until_the_deadline(tiny):
    with start(tiny(), recovery_timeout=0.1, **PROCESSES) as llm:
        (result,) = disturbed(llm, lambda: generate(llm, [[1]], max_tokens=500), rank=0)
    assert "--recovery-timeout 0.1" in result.outputs[0].stop_reason


@pytest.mark.slow
def test_with_restarts_off_a_dead_worker_is_an_error_that_names_it(tiny):
    with start(tiny(), tp=2, max_restarts=0, **PROCESSES) as llm:
        pids = pids_of(llm.status())
        with pytest.raises(EngineFailure, match="Rank 1 .* signal 9"):
            disturbed(llm, lambda: generate(llm, [[1]], max_tokens=500), rank=1)
        wait_until(lambda: not any(map(is_running, pids)), 10)
