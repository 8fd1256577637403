"""A request whose activations overflow fails alone."""

import pytest
import torch

from dist_engine import SamplingParams
from tests.support.checkpoints import OVERFLOWING, overflowing
from tests.support.engines import assert_overflow_harms_no_other, generate, start, tokens_of

LAYOUTS = [{}, {"tp": 2, "dcp": 2, "block_size": 8}]


@pytest.mark.parametrize("layout", [*LAYOUTS, {"kv_cache_dtype": "fp8"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_with_torch(tiny, tmp_path, family, layout):
    with start(overflowing(tiny(family), tmp_path), dtype="float16", **layout) as llm:
        assert_overflow_harms_no_other(llm)


def test_under_expert_parallelism(tiny, tmp_path):
    with start(overflowing(tiny("qwen3_moe"), tmp_path), dtype="float16", dp=2, ep=True) as llm:
        assert_overflow_harms_no_other(llm)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="runs in Triton's interpreter")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_with_triton(tiny, tmp_path, layout):
    model = overflowing(tiny("llama", num_attention_heads=2, num_key_value_heads=1), tmp_path)
    # The interpreter keeps its state in globals, so its ranks cannot be threads.
    with start(model, dtype="float16", attention_backend="TRITON", distributed_executor_backend="mp", **layout) as llm:
        assert_overflow_harms_no_other(llm)


def test_a_prompt_that_is_scored_fails_even_if_the_overflow_has_left_the_window(tiny, tmp_path):
    with start(overflowing(tiny("mistral"), tmp_path), dtype="float16", max_num_batched_tokens=16) as llm:
        prompt = [OVERFLOWING, *range(10, 200)]
        assert len(tokens_of(generate(llm, [prompt]))[0]) == 6
        (result,) = llm.generate([prompt], SamplingParams(prompt_logprobs=1), use_tqdm=False)
    assert "not finite" in result.outputs[0].stop_reason
