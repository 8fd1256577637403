"""Models with recurrent states: snapshots, preemption and failover change no result."""

import asyncio
import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.sampling_params import StructuredOutputsParams
from tests.support.checkpoints import overflowing
from tests.support.engines import (
    LONG_NAMES,
    assert_equal_to_reference,
    assert_overflow_harms_no_other,
    generate,
    start,
    tokens_of,
)
from tests.support.processes import pids_of, run_command, wait_until


async def converse(engine, model, rng, name, system):
    """Three turns. Some rewrite the end of what came before, and some are hung up on."""
    history, results = system[: rng.choice([0, 21, 40])], []
    for turn in range(3):
        history = (
            history[: len(history) - rng.choice([0, 0, 3])] + model.prompts(rng.randint(1, 25), seed=rng.random())[0]
        )
        params = SamplingParams(temperature=0, max_tokens=rng.randint(1, 30), ignore_eos=True, logprobs=3)
        hangs_up = rng.random() < 0.2
        async for result in engine.generate({"prompt_token_ids": history}, params, f"{name}-{turn}"):
            if hangs_up and result.outputs[0].token_ids:
                await engine.abort(f"{name}-{turn}")
                break
        results.append(result)
        history = history + result.outputs[0].token_ids
    return results


@pytest.mark.parametrize(
    ("seed", "family", "layout"),
    [
        (0, "qwen3_5", {"max_num_batched_tokens": 11}),
        (1, "qwen3_5", {"max_num_batched_tokens": 90, "tp": 2, "dcp": 2}),
        (2, "qwen3_next", {"max_num_batched_tokens": 24, "tp": 4}),
        (3, "nemotron_h", {"max_num_batched_tokens": 24}),
        (4, "glm5_next", {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 200}),  # its states are larger
        (5, "qwen4_exp", {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 100}),  # it has two kinds
    ],
    ids=str,
)
def test_shared_prefixes_chunks_preemption_and_aborts_equal_transformers(tiny, seed, family, layout):
    model, (system,) = tiny(family), tiny(family).prompts(40)
    settings = {"device": "cpu", "dtype": "float32", "distributed_executor_backend": "inline", "block_size": 4}
    settings["num_gpu_blocks_override"] = 52 // layout.get("dcp", 1)
    settings |= {LONG_NAMES.get(name, name): value for name, value in layout.items()}

    async def run():
        with AsyncLLM(model.path, max_model_len=208, **settings) as engine:
            results = []
            for first in range(0, 48, 8):  # whether a round preempts depends on when its requests arrive
                talks = [converse(engine, model, random.Random(10 * seed + first + n), n, system) for n in range(8)]
                results += [result for talk in await asyncio.gather(*talks) for result in talk]
                if engine.status()["replicas"][0]["preemptions"]:
                    break
            return results, engine.status()

    results, status = asyncio.run(run())
    assert_equal_to_reference(model, results)
    assert status["replicas"][0]["preemptions"] > 0 and any(result.num_cached_tokens for result in results)


def test_the_next_turn_starts_from_the_end_of_the_reply(tiny, caplog):
    model = tiny("qwen3_5")
    with caplog.at_level("INFO"), start(model) as llm:
        (first,) = generate(llm, model.prompts(50), max_tokens=40)
        second = generate(llm, [first.prompt_token_ids + first.outputs[0].token_ids + [5, 6]])
        structured = StructuredOutputsParams(regex="[a-f]{20}")
        constrained = generate(llm, [first.prompt_token_ids], structured_outputs=structured, max_tokens=20)
    assert_equal_to_reference(model, second + constrained)
    assert (second[0].num_cached_tokens, constrained[0].num_cached_tokens) == (80, 32)
    assert "recurrent states in 2 layers" in caplog.text


def test_an_overflow_reaches_no_other_request_through_a_state(tiny, tmp_path):
    with start(overflowing(tiny("qwen3_next"), tmp_path), dtype="float16") as llm:
        assert_overflow_harms_no_other(llm)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_a_killed_replicas_streams_continue_unchanged(tiny, family):
    model, params = tiny(family), {"temperature": 0.8, "seed": 3, "max_tokens": 150, "logprobs": None}
    prompts = model.prompts(9, 40, 70, 3)
    with start(model, dp=2, distributed_executor_backend="mp") as llm, ThreadPoolExecutor() as pool:
        wanted, before = tokens_of(generate(llm, prompts, **params)), llm.status()["replicas"][0]["generation_tokens"]
        running = pool.submit(generate, llm, prompts, **params)
        wait_until(lambda: llm.status()["replicas"][0]["generation_tokens"] > before + 20, pause=0.001)
        os.kill(pids_of(llm.status())[0], signal.SIGKILL)
        assert not running.done() and tokens_of(running.result()) == wanted


def test_plan_counts_a_state_for_each_request(tmp_path):
    """Qwen3.5-9B has 32 KiB of keys and values for a token, and 48 MiB of state with 4 more of recent inputs."""
    config = {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 32, "num_attention_heads": 16}))
    done = run_command("plan", tmp_path, "--gpus", 1, "--gpu-memory", 80, "--max-model-len", 2048, "--json")
    plan = json.loads(done.stdout)["recommended"]
    requests = plan["kv_cache_bytes"] / (2048 * 32 * 2**10 + 52 * 2**20)
    assert plan["weight_bytes"] == pytest.approx(2 * 8.95e9, rel=0.01)
    assert plan["kv_cache_tokens"] == pytest.approx(2048 * requests, rel=0.02)
    assert plan["kv_cache_groups"][1]["states"] == pytest.approx(requests, rel=0.02)
