"""Adapters in CUDA graphs, against PEFT on the CPU."""

import pytest

from tests.support.adapters import assert_mix_equals_peft, generate_with, three_adapters
from tests.support.engines import start_on_gpu

pytestmark = pytest.mark.gpu

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {}),
        ("llama", {"tp": 2, "pp": 2}),
        ("qwen3_moe", {"tp": 2, "ep": True}),
        ("deepseek_v3", {"tp": 2, "dcp": 2}),
        ("qwen3_5_moe", {"max_num_batched_tokens": 1024}),
        ("gpt_oss", {}),
    ],
    ids=str,
)
def test_adapters_beyond_the_slots_equal_peft_in_graphs(tiny, tmp_path, family, layout):
    base = tiny(family)
    adapters = three_adapters(base, family, tmp_path)
    with start_on_gpu(base, **LORA, **layout) as llm:
        assert llm.status()["replicas"][0]["workers"][0]["graphs"] > 0, "the kernels failed their proof"
        assert_mix_equals_peft(llm, base, adapters, prompt_logprobs=2)
        assert_mix_equals_peft(llm, base, adapters[::-1])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_under_deterministic_a_neighbours_adapter_changes_no_bit(tiny, tmp_path, family):
    base = tiny(family)
    adapters = [*three_adapters(base, family, tmp_path), None]
    prompts = base.prompts(21, 9, 300, 14)
    settings = {"deterministic": True, "dtype": "bfloat16", "enable_prefix_caching": False}
    with start_on_gpu(base, max_num_batched_tokens=1024, **LORA, **settings) as llm:
        together = generate_with(llm, prompts, adapters)
        for prompt, adapter, result in zip(prompts, adapters, together, strict=True):
            (alone,) = generate_with(llm, [prompt], [adapter])
            assert alone.outputs[0].logprobs == result.outputs[0].logprobs
