"""Drafting and verification in simulated CUDA graphs. A drafter's stale graph changes no token, only its drafts."""

import pytest

from tests.support.drafters import draft_counts, drafting_for_few, save_pair, serve_variously
from tests.support.engines import assert_equal_to_reference, start, tokens_of
from tests.support.simulated_graphs import simulate_graphs

# The method, the target's family, the other arguments of `save_pair`, and the layout.
CASES = {
    "mtp on a hybrid": ("mtp", "qwen3_5", {}, {}),
    "mtp on Mamba-2 under expert parallelism": ("mtp", "nemotron_h", {}, {"dp": 2, "ep": True}),
    "mtp on KDA with pooled keys under DCP": ("mtp", "glm5_next", {}, {"tp": 2, "dcp": 2}),
    "mtp with n-grams and gated streams under DCP": ("mtp", "qwen4_exp", {}, {"tp": 2, "dcp": 2}),
    "mtp with sparse attention under DCP": ("mtp", "deepseek_v32", {}, {"tp": 2, "dcp": 2}),
    "mtp with compressed caches under DCP": ("mtp", "deepseek_v4", {}, {"tp": 2, "dcp": 2}),
    "mtp with compressed caches under expert parallelism": ("mtp", "deepseek_v4", {}, {"dp": 2, "ep": True}),
    "mtp under expert parallelism": ("mtp", "qwen3_5_moe", {}, {"dp": 2, "ep": True}),
    "eagle3 in stages": ("eagle3", "gpt_oss", {}, {"pp": 2}),
    "eagle3 of two layers": ("eagle3", "llama", {"drafter": {"num_hidden_layers": 2}}, {}),
    "draft_model": ("draft_model", "mistral", {}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_graphs_give_the_tokens_and_accept_the_drafts_of_eager_steps(case, tmp_path, monkeypatch):
    method, family, arguments, layout = CASES[case]
    pair = save_pair(tmp_path, method, family, **arguments)
    settings = {"speculative_config": pair.speculative_config | drafting_for_few(3), "max_num_seqs": 6}
    settings |= {"max_num_batched_tokens": 32, "max_model_len": 128} | layout
    with start(pair.target, **settings) as llm:
        wanted, counts = serve_variously(llm, pair.target), draft_counts(llm)
    graphs = simulate_graphs(monkeypatch)
    with start(pair.target, **settings) as llm:
        in_start_up = sum(graph.replays for graph in graphs)
        results = serve_variously(llm, pair.target)
        assert draft_counts(llm) == counts and counts[1] > 10
        assert sum(graph.replays for graph in graphs) > in_start_up + 30
    assert tokens_of(results) == tokens_of(wanted)
    assert_equal_to_reference(pair.target, results)
