"""Engines whose experts move while they serve."""

import logging
import os
from collections import Counter

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.layers.expert_map import ExpertMap
from dist_engine.layers.moe.dispatcher import AllToAllDispatcher
from dist_engine.server.metrics import Metrics
from tests.support.checkpoints import Tiny
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.four_bit import save_4_bit
from tests.support.fp8 import save_fp8
from tests.support.simulated_graphs import simulate_graphs
from tests.support.spies import spy


def balancing(step_interval=3, window_size=2, num_redundant_experts=2):
    config = {"step_interval": step_interval, "window_size": window_size}
    return {"ep": True, "enable_eplb": True, "eplb_config": config | {"num_redundant_experts": num_redundant_experts}}


def balance_of(llm):
    return llm.status()["replicas"][0]["experts"]


def check_while_experts_move(model, **settings):
    with start(model, **balancing(), **settings) as llm:
        results = generate(llm, model.prompts(40, 2, 5), max_tokens=16)
        assert balance_of(llm)["moved"] > 0
    assert_equal_to_reference(model, results)


CASES = [("deepseek_v3", {"dp": 3}), ("gpt_oss", {"dp": 2, "tp": 2, "dcp": 2}), ("gemma4", {"tp": 2})]
CASES += [("qwen3_moe", {"dp": 2, "pp": 2}), ("mixtral", {"dp": 4, "expert_parallel_size": 2})]
if os.environ.get("FULL_SWEEP"):
    CASES = [(family, layout) for family, _ in CASES for _, layout in CASES]


@pytest.mark.parametrize(("family", "layout"), CASES, ids=str)
def test_experts_that_move_in_mid_stream_equal_transformers(tiny, family, layout):
    check_while_experts_move(tiny(family), max_num_batched_tokens=16, **layout)


@pytest.mark.parametrize(("save", "form"), [(save_fp8, "block"), (save_4_bit, "gptq-ordered"), (save_4_bit, "nvfp4")])
def test_quantized_experts_move_with_their_scales(tiny, tmp_path, save, form):
    model = tiny("qwen3_moe", hidden_size=64, intermediate_size=64, moe_intermediate_size=64, num_attention_heads=4,
                 num_key_value_heads=2)  # fmt: skip
    check_while_experts_move(save(model, tmp_path, form), dp=2)


def test_captured_graphs_follow_the_experts(tiny, monkeypatch):
    graphs = simulate_graphs(monkeypatch)
    check_while_experts_move(tiny("qwen3_moe"), dp=2, max_num_seqs=2, max_num_batched_tokens=64, max_model_len=64)
    assert max(graph.replays for graph in graphs) > 10


def test_the_experts_of_an_mtp_layer_move_too(tmp_path, monkeypatch):
    pair = save_pair(tmp_path, "mtp", "deepseek_v3")
    placements = spy(monkeypatch, ExpertMap, "place")
    drafting = pair.speculative_config | always_drafting(2)

    def serve(**settings):
        with start(pair.target, dp=2, speculative_config=drafting, **settings) as llm:
            assert_equal_to_reference(pair.target, generate(llm, pair.target.prompts(9), max_tokens=30))
            return draft_counts(llm)

    assert serve(**balancing()) == serve(ep=True)
    placed = Counter(layer.name for layer, *_ in placements)
    assert len(placed) == 2 and min(placed.values()) > 2  # each of the two ranks places a layer once at start-up


def test_under_deterministic_no_move_changes_a_bit(tiny):
    model = tiny("qwen3_moe")

    def serve(**layout):
        with start(model, deterministic=True, dtype="bfloat16", **layout) as llm:
            results = generate(llm, model.prompts(9, 3), max_tokens=12)
            assert not layout or balance_of(llm)["moved"] > 0
        return [result.outputs[0].logprobs for result in results]

    assert serve(dp=2, **balancing()) == serve()


def test_a_rank_with_twice_the_mean_load_comes_within_15_percent(tiny, tmp_path, monkeypatch):
    """The router favours the first rank's experts. The load is counted where the tokens arrive."""
    changes = {"n_routed_experts": 32, "num_experts_per_tok": 4, "first_k_dense_replace": 1}
    model = tiny("glm4_moe", **changes).model
    bias = torch.zeros(32)
    bias[:8] = 0.16
    bias[0] = 1
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(bias)
    model.save_pretrained(tmp_path)
    skewed = Tiny(tmp_path, model)
    assignments = Counter()
    run = AllToAllDispatcher._run

    def counting(dispatcher, experts, received):
        assignments[dispatcher] += int(((received.ids >= 0) & (received.ids < len(experts.down))).sum())
        return run(dispatcher, experts, received)

    def busiest_over_mean(llm, num_prompts, seed):
        assignments.clear()
        generate(llm, skewed.prompts(*[250] * num_prompts, seed=seed), max_tokens=1)
        return max(assignments.values()) * 4 / assignments.total()

    monkeypatch.setattr(AllToAllDispatcher, "_run", counting)
    settings = balancing(step_interval=12, window_size=24, num_redundant_experts=4)
    with start(skewed, dp=4, max_num_batched_tokens=128, skip_tokenizer_init=True, **settings) as llm:
        before = busiest_over_mean(llm, 8, seed=0)  # in fewer steps than an interval
        busiest_over_mean(llm, 32, seed=1)
        after = busiest_over_mean(llm, 32, seed=2)
        reported = balance_of(llm)["imbalance"]
        metrics = Metrics(llm._engine, "m").text().decode()
    assert f'dist_engine:expert_imbalance{{engine="0",model_name="m"}} {reported}' in metrics
    print(f"{before:.2f} to {after:.2f}")
    assert before >= 2
    assert after <= 1.15 and reported <= 1.15


def test_ranks_that_keep_their_experts_in_different_formats_are_refused(tiny, tmp_path):
    model = save_fp8(tiny("qwen3_moe"), tmp_path, "block", keep=("model.layers.1.mlp.experts.0.down_proj",))
    with pytest.raises(Refusal, match=r"--enable-eplb cannot move model.layers.1.mlp.experts, whose ranks keep"):
        start(model, dp=2, **balancing(num_redundant_experts=0))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_expert_parallel": False}, "Add --enable-expert-parallel"),
        ({"data_parallel_size": 1}, "with several ranks"),
        ({"data_parallel_size": 8}, "cannot be 0, with 7 experts on 8 ranks. Use 1 to 49"),
        ({"eplb_config": {"num_redundant_experts": 8}}, "Use 0 to 7"),
        ({"eplb_config": {"num_redundant_experts": 1}, "enable_eplb": False}, "needs --enable-eplb"),
        ({"eplb_config": {"step_interval": 0}}, "Expected `int` >= 1"),
        ({"eplb_config": {"window": 5}}, "unknown field `window`. Its fields are: window_size"),
    ],
)
def test_settings_that_cannot_balance_are_refused(tiny, settings, cause):
    given = {"data_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True} | settings
    with pytest.raises(Refusal, match=cause):
        resolve(Settings(model=str(tiny("qwen3_moe").path), **given), "cpu")


def test_vllms_flags_for_its_own_exchanges_are_accepted_and_the_log_says_what_serves(tiny, caplog):
    flags = {"all2all_backend": "deepep_low_latency", "enable_dbo": True, "eplb_config": {"use_async": True}}
    with caplog.at_level(logging.INFO, "dist_engine"):
        start(tiny("qwen3_moe"), dp=2, ep=True, enable_eplb=True, **flags).close()
    for line in ("all2all", "dbo", "use_async changes nothing here", "sends tokens to their experts in exact counts"):
        assert line in caplog.text
