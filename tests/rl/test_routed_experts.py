"""--enable-return-routed-experts reports the experts that transformers uses."""

import numpy as np
import pytest

from dist_engine.errors import Refusal
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import generate, start
from tests.support.rl import reference_experts
from tests.support.simulated_graphs import simulate_graphs


def assert_routed_as_reference(model, results, first=0):
    for result in results:
        for choice in result.outputs:
            wanted = reference_experts(model.model, result.prompt_token_ids + choice.token_ids[:-1])
            assert np.array_equal(np.sort(choice.routed_experts), wanted[first:])


@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2, "ep": True, "enable_eplb": True}])
def test_through_chunks_preemptions_and_prefix_hits(tiny, layout):
    model = tiny("qwen3_moe")
    limits = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 7, "max_model_len": 96}
    with start(model, enable_return_routed_experts=True, **limits, **layout) as llm:
        prompts = model.prompts(45, 30, 30, 30, 1)
        assert_routed_as_reference(model, generate(llm, prompts, max_tokens=40))
        assert sum(replica["preemptions"] for replica in llm.status()["replicas"]) > 0
        assert_routed_as_reference(model, generate(llm, prompts[:1], n=2, temperature=1))
        later = generate(llm, prompts[:1], routed_experts_prompt_start=20)
        assert later[0].num_cached_tokens == 16
        assert_routed_as_reference(model, later, first=20)


def test_with_drafts_a_shared_expert_and_graphs(tmp_path, monkeypatch):
    pair = save_pair(tmp_path, "mtp", "deepseek_v3")
    simulate_graphs(monkeypatch)
    settings = {"speculative_config": pair.speculative_config | always_drafting(2), "max_num_seqs": 2}
    with start(pair.target, enable_return_routed_experts=True, max_num_batched_tokens=32, **settings) as llm:
        assert_routed_as_reference(pair.target, generate(llm, pair.target.prompts(40, 5), max_tokens=20))
        verified, accepted = draft_counts(llm)
        assert 0 < accepted < verified


@pytest.mark.parametrize(
    ("family", "layout", "cause"), [("llama", {}, "has none"), ("qwen3_moe", {"pp": 2}, "pipeline")]
)
def test_what_it_cannot_serve_is_refused(tiny, family, layout, cause):
    with pytest.raises(Refusal, match=f"--enable-return-routed-experts.*{cause}"):
        start(tiny(family), enable_return_routed_experts=True, **layout)
