import asyncio
import json
import re
import shutil
import subprocess
import sys
import textwrap
from contextlib import aclosing

import pytest
import torch

from dist_engine import LLM, AsyncLLM, SamplingParams, __version__
from dist_engine.errors import EngineFailure, InvalidRequest, Refusal
from dist_engine.inputs import TokensPrompt
from dist_engine.sampling_params import RepetitionDetectionParams, RequestOutputKind, StructuredOutputsParams
from tests.support.checkpoints import reference_logprobs
from tests.support.engines import generate, logprob_gaps, start, tokens_of
from tests.support.processes import environment, wait_until


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny(), tp=2, swap_space=0, disable_log_stats=True) as running:
        yield running


@pytest.fixture(scope="module")
def async_llm(tiny):
    with AsyncLLM(tiny().path, device="cpu", distributed_executor_backend="inline") as running:
        yield running


def collect(engine, prompt, params):
    async def use():
        return [result async for result in engine.generate(prompt, params, lora_request=None)]

    return asyncio.run(use())


def run_script(folder, text):
    (folder / "script.py").write_text(textwrap.dedent(text))
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=300)


def test_penalties_act_as_defined_and_leave_logprobs_alone(llm, tiny):
    from transformers import RepetitionPenaltyLogitsProcessor

    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.7}
    (result,) = generate(llm, tiny().prompts(30), max_tokens=40, **penalties)
    tokens = list(result.prompt_token_ids)
    for sampled in result.outputs[0].token_ids:
        with torch.inference_mode():
            logits = tiny().model(torch.tensor([tokens])).logits[:, -1]
            counts = torch.tensor(tokens[30:], dtype=torch.long).bincount(minlength=301)
            logits = (
                RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens]), logits)
                + 0.7 * counts
                - 0.4 * (counts > 0)
            )
        assert sampled == logits.argmax()
        tokens.append(sampled)
    assert max(logprob_gaps(tiny().model, result)) < 1e-3
    assert tokens_of([result]) != tokens_of(generate(llm, tiny().prompts(30), max_tokens=40))


def test_top_k_samples_only_and_all_of_the_likeliest(llm, tiny):
    sampled = tokens_of(generate(llm, [[5, 6]], n=128, max_tokens=1, temperature=3, top_k=4, seed=0))
    assert {token for (token,) in sampled} == set(reference_logprobs(tiny().model, [5, 6])[-1].topk(4).indices.tolist())


def test_chat_and_structured_output(llm):
    params = SamplingParams(max_tokens=30, structured_outputs=StructuredOutputsParams(choice=["left", "right"]))
    results = llm.chat([[{"role": "user", "content": word}] for word in ("a", "b")], params, use_tqdm=False)
    assert [result.prompt for result in results] == ["<|user|>a\n<|assistant|>", "<|user|>b\n<|assistant|>"]
    assert {result.outputs[0].text for result in results} <= {"left", "right"}


def test_one_requests_failure_spares_the_others(llm):
    impossible = SamplingParams(allowed_token_ids=[70], structured_outputs=StructuredOutputsParams(choice=["no"]))
    failed, fine = llm.generate(["a", "b"], [impossible, SamplingParams(max_tokens=3, ignore_eos=True)], use_tqdm=False)
    assert (failed.outputs[0].finish_reason, fine.outputs[0].finish_reason) == ("error", "length")
    with pytest.raises(InvalidRequest, match="top_p"):
        llm.generate("a", SamplingParams(top_p=float("nan")))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_16_bit_types_stay_close_to_transformers(tiny, family, dtype):
    model = tiny(family, hidden_size=96, intermediate_size=128, initializer_range=0.05)
    with start(model, dtype=dtype, tp=2) as engine:
        gaps = [gap for result in generate(engine, model.prompts(1, 40)) for gap in logprob_gaps(model.model, result)]
    assert 0 < sum(gaps) / len(gaps) < 0.02


def test_async_streaming_grows_to_the_plain_result_and_can_be_aborted(llm, async_llm):
    params = SamplingParams(temperature=0, max_tokens=20, n=2, logprobs=1, ignore_eos=True)
    endless = SamplingParams(max_tokens=500, ignore_eos=True)

    async def use(engine):
        seen = [result async for result in engine.generate("abc", params, "one")]
        async for result in engine.generate("abc", endless, "two"):
            await engine.abort("two")
            assert not result.finished
        async with aclosing(engine.generate("abc", endless)) as results:
            await anext(results)
        return seen

    before = async_llm.status()["replicas"][0]["generation_tokens"]
    seen = asyncio.run(use(async_llm))
    wait_until(lambda: async_llm.status()["replicas"][0]["running"] == 0)
    assert async_llm.status()["replicas"][0]["generation_tokens"] - before < 500
    (whole,) = llm.generate("abc", params, use_tqdm=False)
    assert [result.finished for result in seen] == [False] * (len(seen) - 1) + [True]
    assert (tokens_of(seen[-1:]), seen[-1].outputs[1].text) == (tokens_of([whole]), whole.outputs[1].text)
    assert all(whole.outputs[0].text.startswith(result.outputs[0].text) for result in seen)


@pytest.mark.parametrize("turns", [0, 1])
def test_an_abort_just_after_generate_ends_the_request(async_llm, turns):
    async def read():
        return [result async for result in async_llm.generate("abc", SamplingParams(ignore_eos=True), "early")]

    async def use():
        task = asyncio.create_task(read())
        for _ in range(turns):
            await asyncio.sleep(0)
        await async_llm.abort("early")
        return await task, await read()

    aborted, again = asyncio.run(use())
    assert aborted == [] and again[-1].finished


def test_output_kind_gives_the_same_result_in_parts_or_at_once(async_llm):
    params = SamplingParams(n=2, seed=3, max_tokens=40, ignore_eos=True, logprobs=1, prompt_logprobs=0)
    kinds = {kind: params.clone() for kind in RequestOutputKind}
    for kind, each in kinds.items():
        each.output_kind = kind
    (*_, whole), parts, (final,) = (collect(async_llm, "abc", each) for each in kinds.values())
    assert tokens_of([final]) == tokens_of([whole]) and final.finished
    assert [part.finished for part in parts] == [False] * (len(parts) - 1) + [True]
    assert [len(part.prompt_logprobs) for part in parts if part.prompt_logprobs] == [3]
    for choice in whole.outputs:
        own = [output for part in parts for output in part.outputs if output.index == choice.index]
        assert "".join(output.text for output in own) == choice.text
        assert [token for output in own for token in output.token_ids] == choice.token_ids
        assert all(len(output.logprobs) == len(output.token_ids) for output in own)
        assert own[-1].cumulative_logprob == pytest.approx(choice.cumulative_logprob, abs=1e-2)


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], structured_outputs=StructuredOutputsParams(choice=["b"]))
    clone = params.clone()
    assert clone == params
    clone.stop.clear()
    clone.structured_outputs.choice.clear()
    assert (params.stop, params.structured_outputs.choice) == (["a"], ["b"])


def test_the_prefix_cache_can_be_reset_or_skipped(llm, tiny):
    def cached(**params):
        prompt = TokensPrompt(prompt_token_ids=tiny().prompts(40, seed=8)[0])
        return llm.generate(prompt, SamplingParams(max_tokens=1, **params), lora_request=None)[0].num_cached_tokens

    assert [cached(), cached(), cached(skip_reading_prefix_cache=True), cached()] == [0, 32, 0, 32]
    assert llm.reset_prefix_cache() is True
    assert [cached(), cached()] == [0, 32]


def test_an_async_engine_resets_its_prefix_cache_and_running_requests_go_on(async_llm, tiny):
    prompt = TokensPrompt(prompt_token_ids=tiny().prompts(40, seed=8)[0])
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)

    async def reset_while_generating():
        results = async_llm.generate(prompt, params)
        return [result async for result in results if await async_llm.reset_prefix_cache() is True][-1]

    first = collect(async_llm, prompt, params)[-1]
    second = asyncio.run(reset_while_generating())
    third = collect(async_llm, prompt, params)[-1]
    assert [result.num_cached_tokens for result in (first, second, third)] == [0, 32, 0]
    assert tokens_of([second]) == tokens_of([first])


def test_repetition_ends_a_request_and_frees_its_row(llm):
    detection = RepetitionDetectionParams(max_pattern_size=2, min_count=4)
    (result,) = generate(llm, [[1]], allowed_token_ids=[70], max_tokens=500, repetition_detection=detection)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("gggg", "repetition")
    wait_until(lambda: llm.status()["replicas"][0]["running"] == 0)


def test_what_we_lack_of_vllms_arguments_is_refused_by_name(llm):
    lacking = {"bad_words": ["a"], "logprob_token_ids": [1], "thinking_token_budget": -2, "truncation_side": "up"}
    lacking |= {"repetition_detection": RepetitionDetectionParams(3), "extra_args": {"a": 1}, "output_kind": 1}
    for name, value in lacking.items():
        with pytest.raises(ValueError, match=name):
            generate(llm, [[1]], **{name: value})
    with pytest.raises(ValueError, match="lora_request"):
        llm.chat([{"role": "user", "content": "a"}], lora_request=object())
    with pytest.raises(ValueError, match="takes no images, since the model has no vision tower"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}})
    harmless = {"bad_words": [], "thinking_token_budget": -1, "spaces_between_special_tokens": False}
    assert tokens_of(generate(llm, [[1]], **harmless)) == tokens_of(generate(llm, [[1]]))


def test_defaults_and_end_tokens_come_from_the_generation_config(tiny, tmp_path):
    path = shutil.copytree(tiny().path, tmp_path / "m")
    saved = {"do_sample": True, "temperature": 0.3, "top_k": 7, "max_new_tokens": 5, "eos_token_id": [256, 70]}
    (path / "generation_config.json").write_text(json.dumps(saved))
    with start(path, override_generation_config={"top_k": 2}) as engine:
        assert engine.get_default_sampling_params() == SamplingParams(temperature=0.3, top_k=2, max_tokens=5)
    with start(path, generation_config="vllm") as engine:
        assert engine.get_default_sampling_params() == SamplingParams()
        assert tokens_of(generate(engine, [[1]], allowed_token_ids=[70], ignore_eos=False)) == [[70]]
    with pytest.raises(EngineFailure, match="closed"):
        engine.generate("a")
    with pytest.raises(Refusal, match="generation config.*top_p"):
        start(path, override_generation_config={"top_p": 7})


def test_the_engines_seed_fixes_unseeded_requests(tiny):
    def sampled(seed):
        with start(tiny(), seed=seed) as engine:
            return tokens_of(generate(engine, [[1], [1]], temperature=2))

    first = sampled(1)
    assert first == sampled(1) != sampled(2) and first[0] != first[1]


def test_a_script_with_no_main_guard_and_its_own_attention_module_runs_dp(tiny, tmp_path):
    (tmp_path / "attention.py").write_text("raise SystemExit('shadowed')")
    script = f"""
        from dist_engine import LLM
        llm = LLM({str(tiny().path)!r}, data_parallel_size=2, device="cpu")
        print(len(llm.generate(["a", "b", "c"])))
    """
    done = run_script(tmp_path, script)
    assert re.match(rf"INFO \d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d dist-engine {__version__}\n", done.stderr)
    assert (done.returncode, done.stdout) == (0, "3\n")
    for said in (
        "TP 1, DCP 1, DP 2",
        "Attention backend: TORCH",
        "tokens in each replica",
        "Loading weights",
        "Generating",
    ):
        assert said in done.stderr


@pytest.mark.slow
def test_a_fork_cannot_use_the_engine_and_its_end_spares_it(tiny, tmp_path):
    script = f"""
        import os, signal, sys
        from dist_engine import LLM
        llm = LLM({str(tiny().path)!r}, device="cpu")
        if not os.fork():
            signal.alarm(60)
            try:
                llm.generate("a")
            except RuntimeError as error:
                print("fork" in str(error))
            sys.exit()
        print(os.wait()[1], len(llm.generate("a")), llm.status()["replicas"][0]["restarts"])
    """
    done = run_script(tmp_path, script)
    assert (done.returncode, done.stdout) == (0, "True\n0 1 0\n"), done.stderr


@pytest.mark.slow
def test_two_threads_can_each_start_an_engine(tiny, tmp_path):
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        from threading import Barrier
        from dist_engine import LLM
        from dist_engine.coordinator.coordinator import Coordinator

        # Both then reach the import of transformers at the same moment.
        load, together = Coordinator.load, Barrier(2)
        Coordinator.load = lambda self: (load(self), together.wait())

        def use(prompt):
            with LLM({str(tiny().path)!r}, device="cpu") as llm:
                return llm.generate(prompt)[0].prompt

        print(*ThreadPoolExecutor().map(use, "ab"))
    """
    done = run_script(tmp_path, script)
    assert (done.returncode, done.stdout) == (0, "a b\n"), done.stderr


@pytest.mark.parametrize(
    ("client", "budget", "by_time"), [(LLM, None, False), (AsyncLLM, None, True), (AsyncLLM, 64, False)]
)
def test_steps_are_sized_by_time_only_for_streams_and_when_no_size_is_given(tiny, client, budget, by_time):
    with client(tiny().path, device="cpu", distributed_executor_backend="inline", max_num_batched_tokens=budget) as llm:
        assert llm._engine.config.sizes_steps_by_time == by_time
