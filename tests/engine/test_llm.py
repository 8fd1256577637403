import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import aclosing

import pytest
import torch

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.errors import EngineFailure, InvalidRequest, Refusal
from dist_engine.sampling_params import StructuredOutputsParams
from tests.support.checkpoints import reference_logprobs
from tests.support.engines import generate, logprob_gaps, start, tokens_of
from tests.support.processes import environment, wait_until


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny(), tp=2, swap_space=0, disable_log_stats=True) as running:
        yield running


def test_penalties_act_as_defined_and_leave_logprobs_alone(llm, tiny):
    from transformers import RepetitionPenaltyLogitsProcessor

    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.7}
    (result,) = generate(llm, tiny().prompts(30), max_tokens=40, **penalties)
    tokens = list(result.prompt_token_ids)
    for drawn in result.outputs[0].token_ids:
        with torch.inference_mode():
            logits = tiny().model(torch.tensor([tokens])).logits[:, -1]
            counts = torch.tensor(tokens[30:], dtype=torch.long).bincount(minlength=301)
            logits = (
                RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens]), logits)
                + 0.7 * counts
                - 0.4 * (counts > 0)
            )
        assert drawn == logits.argmax()
        tokens.append(drawn)
    assert max(logprob_gaps(tiny().model, result)) < 1e-3
    assert tokens_of([result]) != tokens_of(generate(llm, tiny().prompts(30), max_tokens=40))


def test_top_k_draws_only_and_all_of_the_likeliest(llm, tiny):
    drawn = tokens_of(generate(llm, [[5, 6]], n=128, max_tokens=1, temperature=3, top_k=4, seed=0))
    assert {tokens[0] for tokens in drawn} == set(reference_logprobs(tiny().model, [5, 6])[-1].topk(4).indices.tolist())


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


def test_async_streaming_grows_to_the_plain_result_and_can_be_aborted(llm, tiny):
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

    with AsyncLLM(tiny().path, device="cpu", distributed_executor_backend="inline") as engine:
        seen = asyncio.run(use(engine))
        wait_until(lambda: engine.status()["replicas"][0]["running"] == 0)
        assert engine.status()["replicas"][0]["generation_tokens"] < 500
    (whole,) = llm.generate("abc", params, use_tqdm=False)
    assert [result.finished for result in seen] == [False] * (len(seen) - 1) + [True]
    assert (tokens_of(seen[-1:]), seen[-1].outputs[1].text) == (tokens_of([whole]), whole.outputs[1].text)
    assert all(whole.outputs[0].text.startswith(result.outputs[0].text) for result in seen)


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
    def drawn(seed):
        with start(tiny(), seed=seed) as engine:
            return tokens_of(generate(engine, [[1], [1]], temperature=2))

    first = drawn(1)
    assert first == drawn(1) != drawn(2) and first[0] != first[1]


def test_a_script_with_no_main_guard_and_its_own_attention_module_runs_dp(tiny, tmp_path):
    (tmp_path / "attention.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "script.py").write_text(
        f"from dist_engine import LLM\nllm = LLM({str(tiny().path)!r}, data_parallel_size=2, device='cpu')\n"
        "print(len(llm.generate(['a', 'b', 'c'])))"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "3\n")
    for said in (
        "TP 1, DCP 1, DP 2",
        "Attention backend: TORCH",
        "tokens in each replica",
        "Loading weights",
        "Generating",
    ):
        assert said in done.stderr
