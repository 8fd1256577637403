"""Real processes, killed and frozen."""

import itertools
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from dist_engine import SamplingParams, StructuredOutputsParams
from dist_engine.errors import EngineFailure
from tests.support.engines import generate, start, tokens_of
from tests.support.processes import all_ready, is_running, pids_of, wait_until
from tests.support.servers import Server, streamed_tokens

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


def test_random_kills_and_freezes_under_streaming_load_change_no_reply(tiny):
    """The long run is FAULTS=50."""
    faults, rng, prompts = int(os.environ.get("FAULTS", 4)), random.Random(0), tiny().prompts(*range(5, 65, 5))
    with Server(tiny(), "-dp", 3, "--stall-timeout", 3) as server, ThreadPoolExecutor(6) as pool:

        def reply(n):
            return streamed_tokens(server.complete(prompts[n], 150, 1.0, stream=True, seed=n, frequency_penalty=0.2))

        def has_healed(victim):
            status = server.status()
            return all_ready(status) and victim not in pids_of(status) and not is_running(victim)

        def client(first):
            turns = itertools.takewhile(lambda _: not done.is_set(), itertools.count(first))
            return [reply(n % len(prompts)) == wanted[n % len(prompts)] for n in turns]

        wanted, done = list(pool.map(reply, range(len(prompts)))), threading.Event()
        clients = [pool.submit(client, 2 * n) for n in range(6)]
        try:
            for fault in range(faults):
                busy = wait_until(lambda: [each for each in server.status()["replicas"] if each["running"]])
                victim = rng.choice(busy)["workers"][0]["pid"]
                os.kill(victim, signal.SIGSTOP if fault % 2 else signal.SIGKILL)
                wait_until(partial(has_healed, victim), 120, 0.2)
        finally:
            done.set()
        replies = [same for each in clients for same in each.result()]
        print(f"{faults} faults, {len(replies)} replies")
        assert replies and all(replies)
        assert server.log.count("is stopped") == faults // 2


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


def test_replicas_that_share_experts_restart_together(tiny):
    model = tiny("qwen3_moe")
    with start(model, dp=2, ep=True, **PROCESSES) as llm:
        wanted, before = generate(llm, model.prompts(5, 9), max_tokens=300), pids_of(llm.status())
        assert tokens_of(disturbed(llm, lambda: generate(llm, model.prompts(5, 9), max_tokens=300), 1)) == tokens_of(
            wanted
        )
        assert not set(before) & set(pids_of(llm.status()))


def test_a_request_that_kills_its_replicas_fails_alone(tiny):
    backend = "tests.support.backends:DiesOn77Tokens"
    with start(tiny(), dp=2, attention_backend=backend, **PROCESSES) as llm:
        wanted = tokens_of(generate(llm, tiny().prompts(5, 9, 3), max_tokens=20))
        *others, deadly = generate(llm, [*tiny().prompts(5, 9, 3), [7] * 77], max_tokens=20)
        assert tokens_of(others) == wanted
        assert deadly.outputs[0].finish_reason == "error" and "died 3 times" in deadly.outputs[0].stop_reason
        assert tokens_of(generate(llm, tiny().prompts(5, 9, 3), max_tokens=20)) == wanted


def test_a_request_waits_for_a_restart_only_until_the_deadline(tiny):
    with start(tiny(), recovery_timeout=0.1, **PROCESSES) as llm:
        (result,) = disturbed(llm, lambda: generate(llm, [[1]], max_tokens=500), rank=0)
    assert "--recovery-timeout 0.1" in result.outputs[0].stop_reason


def test_with_restarts_off_a_dead_worker_is_an_error_that_names_it(tiny):
    with start(tiny(), tp=2, max_restarts=0, **PROCESSES) as llm:
        pids = pids_of(llm.status())
        with pytest.raises(EngineFailure, match="Rank 1 .* signal 9"):
            disturbed(llm, lambda: generate(llm, [[1]], max_tokens=500), rank=1)
        wait_until(lambda: not any(map(is_running, pids)), 10)
