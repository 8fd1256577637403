"""Engines whose replicas exchange tokens with each other's experts."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dist_engine.errors import Refusal
from dist_engine.layers.moe import dispatcher, experts
from dist_engine.parallel import exchange, exchange_trials
from dist_engine.parallel.exchange import ExpertExchange
from dist_engine.parallel.in_memory import InMemoryCommunicator
from tests.support.checkpoints import Tiny
from tests.support.engines import assert_equal_to_reference, generate, logprob_gaps, start
from tests.support.fp8 import save_fp8
from tests.support.peer_memory import PLANTED_IN_EXCHANGE, plant
from tests.support.processes import wait_until
from tests.support.simulated_graphs import simulate_graphs
from tests.support.spies import spy


def generated(llm):
    return sum(replica["generation_tokens"] for replica in llm.status()["replicas"])


def prefill_among_decodes(llm, model, decodes):
    """A prompt of several steps arrives while other requests decode."""
    with ThreadPoolExecutor() as pool:
        decoding = pool.submit(generate, llm, model.prompts(*[2] * decodes), max_tokens=40)
        wait_until(lambda: generated(llm) >= decodes, pause=0.001)
        return generate(llm, model.prompts(100), max_tokens=2) + decoding.result()


@pytest.mark.parametrize(
    ("family", "layout"),
    [("deepseek_v3", {"dp": 3}), ("gpt_oss", {"dp": 2, "tp": 2, "dcp": 2}), ("gemma4", {"dp": 2, "pp": 2})],
    ids=str,
)
def test_a_long_prefill_among_decodes_and_idle_replicas_equal_transformers(tiny, monkeypatch, family, layout):
    model = tiny(family)
    with start(model, ep=True, max_num_batched_tokens=32, **layout) as llm:
        exchanges = spy(monkeypatch, ExpertExchange, "in_exact_counts")
        alone = generate(llm, model.prompts(40))
        real_tokens = [int((routed.ids[:, 0] >= 0).sum()) for _, routed, *_ in exchanges]
        mixed = prefill_among_decodes(llm, model, layout["dp"])
    assert set(real_tokens) == {32, 8, 1, 0}
    assert_equal_to_reference(model, alone + mixed)


def test_every_token_on_one_expert_takes_rounds_and_equals_transformers(tiny, tmp_path, monkeypatch):
    model = tiny("glm4_moe", num_experts_per_tok=1, first_k_dense_replace=0).model
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias[5] = 100
    model.save_pretrained(tmp_path)
    skewed = Tiny(tmp_path, model)
    rounds = spy(monkeypatch, exchange, "count_rounds")
    with start(skewed, dp=3, ep=True, max_num_batched_tokens=16, skip_tokenizer_init=True) as llm:
        rounds.clear()
        assert_equal_to_reference(skewed, generate(llm, skewed.prompts(200, 201, 202), max_tokens=3))
    assert not any(counts[:, :2].any() for counts, *_ in rounds)
    assert max(number for *_, number in rounds) >= 3


def test_eager_steps_take_fixed_slots_where_those_were_timed_faster(tiny, monkeypatch, caplog):
    def seconds_of(call, group):
        is_slow = call.tokens > 8 and "slots" in call.operation
        return exchange_trials.CollectiveTrial(None, seconds=2.0 if is_slow else 1.0, digest=0)

    monkeypatch.setattr(exchange_trials, "TIMED_ON", ("cpu",))
    monkeypatch.setattr(exchange_trials, "run_trial", seconds_of)
    model = tiny("qwen3_moe")
    with caplog.at_level(logging.INFO, "dist_engine"), start(model, dp=2, ep=True) as llm:
        in_slots = spy(monkeypatch, ExpertExchange, "in_slots")
        in_counts = spy(monkeypatch, ExpertExchange, "in_exact_counts")
        assert_equal_to_reference(model, generate(llm, model.prompts(7)) + generate(llm, model.prompts(9)))
    assert {len(routed.tokens) for _, routed, *_ in in_slots} == {7, 1}
    assert {len(routed.tokens) for _, routed, *_ in in_counts} == {9, 1}
    assert "in rounds of up to 2048. Fixed slots serve eager steps of up to 8 tokens" in caplog.text


def test_decodes_beyond_the_graphs_slots_run_eagerly(tiny, monkeypatch):
    graphs = simulate_graphs(monkeypatch)
    monkeypatch.setattr("dist_engine.parallel.workload._MAX_GRAPH_SLOTS", 4)
    model = tiny("qwen3_moe")
    with start(model, dp=2, ep=True, max_num_seqs=8, max_num_batched_tokens=32, max_model_len=64) as llm:
        replays = sum(graph.replays for graph in graphs)
        in_graphs = generate(llm, model.prompts(3, 5, 4))
        assert sum(graph.replays for graph in graphs) > replays
        in_counts = spy(monkeypatch, ExpertExchange, "in_exact_counts")
        eager = generate(llm, model.prompts(*[1] * 12), max_tokens=20)
    assert len(in_counts) >= 20
    assert_equal_to_reference(model, in_graphs + eager)


def test_tokens_travel_in_fp8_to_fp8_experts_in_long_steps(tiny, tmp_path, monkeypatch):
    """As on a GPU with FP8 GEMMs."""
    model = save_fp8(tiny("qwen3_moe", hidden_size=128, moe_intermediate_size=32), tmp_path, "block")
    monkeypatch.setattr(experts, "may_exchange_fp8", lambda config, device: True)
    with start(model, dp=2, ep=True) as llm:
        exchanges = spy(monkeypatch, ExpertExchange, "in_exact_counts")
        (result,) = generate(llm, model.prompts(dispatcher.WEIGHT_ONLY_TOKENS + 1), max_tokens=2)
    assert [in_fp8 for *_, in_fp8, _ in exchanges] == [True, True, False, False]
    assert 1e-4 < max(logprob_gaps(model.model, result)) < 0.2


def test_a_faulty_exchange_is_caught_at_start_up(tiny, monkeypatch):
    all_to_all = InMemoryCommunicator.all_to_all

    def losing_the_last_row(communicator, out, x, send_counts, receive_counts):
        all_to_all(communicator, out, x, send_counts, receive_counts)
        if send_counts and out.dtype != torch.uint8:
            out[-1:] = 0

    monkeypatch.setattr(InMemoryCommunicator, "all_to_all", losing_the_last_row)
    with pytest.raises(Refusal, match="DP group of ranks 0 and 1, the dispatch and combine in exact counts of 9 tok"):
        start(tiny("qwen3_moe"), dp=2, ep=True)


@pytest.mark.slow
def test_a_peer_killed_between_dispatch_and_combine_gives_a_failover(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_DIR", str(tmp_path))
    model = tiny("qwen3_moe")
    settings = {"distributed_executor_backend": "mp", "attention_backend": PLANTED_IN_EXCHANGE}
    with start(model, dp=4, expert_parallel_size=2, **settings) as llm, ThreadPoolExecutor() as pool:
        running = pool.submit(generate, llm, model.prompts(3, 5, 7, 9), max_tokens=150)
        wait_until(lambda: llm.status()["replicas"][0]["generation_tokens"] >= 4, pause=0.001)
        plant(tmp_path, "kill", 1)
        assert_equal_to_reference(model, running.result())
        replicas = llm.status()["replicas"]
    assert replicas[0]["failovers"] and not replicas[2]["restarts"]
