"""Dispatch and combine through peer memory, in Triton's interpreter, with ranks as processes."""

import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.expert_exchange import round_trip, routed_tokens
from dist_engine.kernels.triton.experts import exchange
from dist_engine.parallel.layout import split_evenly
from dist_engine.parallel.routed import ExpertRanges
from tests.parallel.test_exchange import CPU, on_one_rank, random_tokens, scaling_experts
from tests.parallel.test_peer_kernels import on_ranks  # noqa: F401
from tests.parallel.test_transports import driver  # noqa: F401
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.peer_memory import PLANTED, plant
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels for real")


def exchange_in_turn(peers, calls, num_experts):
    """Each program has several channels. Every other channel's counter comes round after the first exchange."""
    exchange._MAX_PROGRAMS = 3
    peers.mailbox.calls[::2] = 2**30 - 2
    rank = peers.mailbox.rank
    ranges = ExpertRanges.of(split_evenly(num_experts, len(peers.mailbox.inboxes)), CPU)
    results = []
    for inputs in calls:
        time.sleep(0.1 * random.random() ** 4)
        dispatched = peers.dispatch(inputs[rank], ranges)
        outputs = scaling_experts(ranges.by_rank[rank])(dispatched)
        is_empty = (dispatched.ids < 0).all(dim=1)
        outputs[is_empty] = torch.nan  # a kernel need not write the slots that have no expert
        arrived = int(dispatched.tokens.any(dim=1).sum())
        results.append((peers.combine(outputs, dispatched), arrived))
    return results


@pytest.mark.parametrize(
    ("ranks", "dtype", "tolerance"),
    [(2, torch.float32, 1e-5), pytest.param(3, torch.float16, 2e-3, marks=pytest.mark.slow)],
    ids=str,
)
def test_tokens_reach_only_their_experts_ranks_and_the_sums_equal_one_rank(on_ranks, ranks, dtype, tolerance):  # noqa: F811
    calls = []
    for turn, (tokens, hidden) in enumerate([(4, 600), (1, 24), (3, 600)]):
        inputs = [random_tokens(tokens, 7, turn * ranks + rank, hidden, top_k=2) for rank in range(ranks)]
        inputs[1].ids[turn:] = -1  # padding
        calls.append([routed._replace(tokens=routed.tokens.to(dtype)) for routed in inputs])
    results = on_ranks(ranks, exchange_in_turn, calls, 7)
    for rank, local in enumerate(split_evenly(7, ranks)):
        for inputs, (seen, arrived) in zip(calls, results[rank], strict=True):
            torch.testing.assert_close(seen.float(), on_one_rank(inputs[rank]), rtol=tolerance, atol=tolerance)
            assert arrived == sum(bool(set(ids) & set(local)) for routed in inputs for ids in routed.ids.tolist())


def after_a_round_trip(routed, ranks):
    """A token comes back once from each rank that has one of its 256 experts."""
    visits = [len({expert * ranks // 256 for expert in ids}) for ids in routed.ids.tolist()]
    return (routed.tokens.float() * torch.tensor(visits, device=routed.ids.device)[:, None]).bfloat16()


def run_round_trip(peers, inputs):
    return round_trip(inputs)(peers)


@pytest.mark.slow
def test_the_benchmarks_round_trip_is_right_on_eight_ranks(on_ranks):  # noqa: F811
    inputs = [routed_tokens(1, seed=rank, hidden=1024, device=CPU) for rank in range(8)]
    for seen, routed in zip(on_ranks(8, run_round_trip, inputs), inputs, strict=True):
        torch.testing.assert_close(seen, after_a_round_trip(routed, 8), rtol=2**-7, atol=0)


@pytest.fixture
def on_peer_memory(driver, tmp_path, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setenv("STAND_IN_DRIVER", driver)
    monkeypatch.setenv("FAULT_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "dist_engine")
    return {"dp": 2, "ep": True, "distributed_executor_backend": "mp", "attention_backend": PLANTED}


@pytest.mark.slow
def test_an_engine_equals_transformers_although_a_peer_is_killed_before_its_combine(
    tiny, on_peer_memory, tmp_path, caplog
):
    model = tiny("qwen3_moe")
    with start(model, **on_peer_memory) as llm, ThreadPoolExecutor() as pool:
        running = pool.submit(generate, llm, model.prompts(2, 3), max_tokens=8)
        wait_until(lambda: llm.status()["replicas"][0]["generation_tokens"] >= 2, 300, pause=0.01)
        plant(tmp_path, "kill", 1)
        assert_equal_to_reference(model, running.result())
        assert "Rank 1 (pid" in llm.status()["replicas"][1]["last_failure"]
    assert "dispatch and combine in fixed slots: peer memory up to" in caplog.text


@pytest.mark.slow
def test_a_faulty_combine_is_caught_at_start_up_and_the_all_gather_serves(tiny, on_peer_memory, tmp_path, caplog):
    plant(tmp_path, "wrong slots", 1)
    model = tiny("qwen3_moe")
    with start(model, **on_peer_memory) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(2, 3)))
    assert "uses NCCL alone: peer memory failed its proof (the dispatch and combine in fixed slots of" in caplog.text
