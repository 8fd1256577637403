"""Adapters that PEFT wrote give PEFT's own log-probabilities, mixed in one batch with requests for the base model."""

import os

import pytest

from tests.support.adapters import assert_mix_equals_peft, generate_with, save_adapter, three_adapters
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.drafters import draft_counts, drafting_for_few, save_pair
from tests.support.engines import start
from tests.support.simulated_graphs import simulate_graphs

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "max_num_batched_tokens": 32, "max_model_len": 128}


def spans_replicas(layout):
    return layout.get("ep") and layout.get("dp", 1) > 1


KINDS = ["llama", "qwen3_moe", "deepseek_v3", "qwen3_5_moe", "qwen3_vl"]
LAYOUTS = [{}, {"tp": 3}, {"tp": 4, "dcp": 2}, {"pp": 2, "tp": 2}, {"dp": 2, "deterministic": True}]
CASES = [
    ("llama", {"tp": 4, "dcp": 2}),
    ("llama", {"pp": 2, "dp": 2}),
    ("qwen3_moe", {"tp": 2, "ep": True}),
    ("qwen3_moe", {"dp": 2, "ep": True}),
    ("deepseek_v3", {"tp": 2, "dcp": 2}),
    ("deepseek_v32", {"pp": 2}),
    ("qwen3_5_moe", {"tp": 4}),
    ("qwen3_next", {"deterministic": True}),
    ("qwen3_vl", {"tp": 2, "pp": 2}),
    ("gpt_oss", {"tp": 2}),
    ("phi3", {"tp": 2}),
    ("gemma4_text", {}),
]
if os.environ.get("FULL_SWEEP"):
    CASES += [(family, layout) for family in KINDS for layout in LAYOUTS]
    REFUSED = ("deepseek_v4", "glm5_next", "nemotron_h", "qwen4_exp")
    CASES += [(family, {}) for family in FAMILIES if family not in (*KINDS, *REFUSED)]


@pytest.mark.parametrize(("family", "layout"), CASES, ids=str)
def test_adapters_beyond_the_slots_equal_peft_in_one_batch(family, layout, tmp_path):
    base = save_tiny(tmp_path / "base", family)
    adapters = three_adapters(base, family, tmp_path, experts=not spans_replicas(layout))
    with start(base, **LORA, **layout) as llm:
        assert_mix_equals_peft(llm, base, adapters, prompt_logprobs=2)
        assert_mix_equals_peft(llm, base, adapters[::-1])  # from the prefix cache


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v2"])
def test_all_linear_adapts_the_experts_and_the_router_at_twice_the_rank(family, tmp_path):
    base = save_tiny(tmp_path / "base", family)
    with start(base, **LORA | {"max_lora_rank": 4}) as llm:
        assert_mix_equals_peft(llm, base, [save_adapter(base, tmp_path / "adapter")])


@pytest.mark.parametrize(("family", "layout"), [("qwen3_5_moe", {}), ("deepseek_v3", {"pp": 2})])
def test_one_set_of_graphs_serves_any_mix(family, layout, tmp_path, monkeypatch):
    base = save_tiny(tmp_path / "base", family)
    adapters = three_adapters(base, family, tmp_path)
    graphs = simulate_graphs(monkeypatch)
    with start(base, max_num_seqs=4, **LORA, **layout) as llm:
        in_start_up = sum(graph.replays for graph in graphs)
        assert_mix_equals_peft(llm, base, adapters)
        assert sum(graph.replays for graph in graphs) > in_start_up + 10


@pytest.mark.parametrize(("method", "family"), [("mtp", "qwen3_5"), ("eagle3", "llama"), ("draft_model", "mistral")])
def test_drafts_of_the_base_model_change_no_result_of_an_adapter(method, family, tmp_path):
    pair = save_pair(tmp_path, method, family)
    adapters = three_adapters(pair.target, family, tmp_path)
    with start(pair.target, speculative_config=pair.speculative_config | drafting_for_few(3), **LORA) as llm:
        assert_mix_equals_peft(llm, pair.target, adapters, max_tokens=8)
        assert draft_counts(llm)[0] > 0


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_under_deterministic_neither_a_neighbours_adapter_nor_tp_changes_a_bit(family, tmp_path):
    base = save_tiny(tmp_path / "base", family)
    adapters = [*three_adapters(base, family, tmp_path), None]
    prompts = base.prompts(21, 9, 40, 14)
    settings = LORA | {"deterministic": True, "dtype": "bfloat16", "max_loras": 3}

    def logprobs(results):
        return [result.outputs[0].logprobs for result in results]

    with start(base, enable_prefix_caching=False, **settings) as llm:
        alone = [generate_with(llm, [prompt], [adapter])[0] for prompt, adapter in zip(prompts, adapters, strict=True)]
    with start(base, tp=2, **settings) as llm:
        together = generate_with(llm, prompts[::-1], adapters[::-1])[::-1]
    assert logprobs(together) == logprobs(alone)
