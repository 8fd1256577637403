"""Dispatch and combine, with ranks as threads and stand-in experts."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.expert_exchange import routed_tokens
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.parallel import exchange_trials
from dist_engine.parallel.exchange import ExpertExchange, count_rounds
from dist_engine.parallel.exchange_trials import prepare_exchange
from dist_engine.parallel.in_memory import InMemoryCommunicator
from dist_engine.parallel.layout import ParallelRank, split_evenly
from dist_engine.parallel.routed import ExpertRanges, Routed
from dist_engine.parallel.workload import CollectiveWorkload
from dist_engine.worker import memory
from tests.parallel.test_groups import on_each_communicator, on_ranks
from tests.support.peak_memory import PeakMemory

CPU = torch.device("cpu")


def exchange_of(group, num_experts, max_rows, dtype=torch.float32):
    return ExpertExchange(group, ExpertRanges.of(split_evenly(num_experts, group.size), CPU), max_rows, dtype)


def random_tokens(count, num_experts, seed, hidden=12, top_k=3):
    random = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(count, num_experts, generator=random).topk(top_k)
    return Routed(torch.randn(count, hidden, generator=random), ids.int(), weights)


def scaling_experts(local, sizes=None):
    """Expert e multiplies by e + 1. `sizes` collects how many tokens each call gets."""

    def run(routed):
        if sizes is not None:
            sizes.append(len(routed.tokens))
        is_local = (routed.ids >= 0) & (routed.ids < len(local))
        factors = (routed.weights * (routed.ids + local.start + 1) * is_local).sum(dim=1, keepdim=True)
        return (routed.tokens * factors).to(routed.tokens.dtype)

    return run


def on_one_rank(routed):
    return routed.tokens.float() * (routed.weights * (routed.ids + 1)).sum(dim=1, keepdim=True)


@on_each_communicator
@pytest.mark.parametrize(("num_experts", "counts"), [(7, [40, 0, 1, 5]), (3, [1, 9, 9, 9]), (7, [0, 0, 0, 0])], ids=str)
def test_exact_counts_equal_one_rank_and_no_round_exceeds_the_scratch(connect, num_experts, counts):
    """With 3 experts, every token takes the same ones, and the last rank has none."""
    inputs = [random_tokens(count, num_experts, seed) for seed, count in enumerate(counts)]
    sizes = []

    def work(group):
        exchange = exchange_of(group, num_experts, max_rows=8)
        return exchange.in_exact_counts(inputs[group.rank], scaling_experts(exchange.local_experts, sizes))

    for seen, routed in zip(on_ranks(connect, 4, work), inputs, strict=True):
        torch.testing.assert_close(seen, on_one_rank(routed))
    ranges = split_evenly(num_experts, 4)
    tokens = [ids for routed in inputs for ids in routed.ids.tolist()]
    assert sum(sizes) == sum(any(expert in local for expert in ids) for ids in tokens for local in ranges)
    assert max(sizes, default=0) <= 8


def test_fp8_on_the_wire_rounds_each_block_by_itself():
    routed = random_tokens(5, 4, seed=0, hidden=256)
    routed.tokens[:, 128:] *= 1e4  # one scale for the whole token would leave nothing of the first block

    def work(group):
        exchange = exchange_of(group, 4, max_rows=64)
        return exchange.in_exact_counts(routed, scaling_experts(exchange.local_experts), in_fp8=True)

    seen, _ = on_ranks(InMemoryCommunicator, 2, work)
    errors = (seen / on_one_rank(routed) - 1).abs()
    assert 0.01 < errors.max() <= 2**-4  # FP8 has three bits of mantissa


@given(arrays(np.int64, (5, 5), elements=st.integers(0, 200)), st.integers(5, 100))
def test_the_rounds_bound_what_each_rank_sends_and_receives(counts, max_rows):
    rounds = count_rounds(counts, max_rows)
    assert (rounds == 0) == (counts.sum() == 0)
    for index in range(rounds):
        moved = counts * (index + 1) // rounds - counts * index // rounds
        assert max(*moved.sum(axis=0), *moved.sum(axis=1)) <= max_rows


def test_one_prefill_among_decodes_sends_under_a_fifth_of_what_padding_to_it_would():
    """DeepSeek-V3's routing at EP 32. Narrower tokens than its own make the ids and the counts weigh more."""
    ranks, prefill, decodes, hidden = 32, 256, 32, 128
    inputs = [routed_tokens(decodes if rank else prefill, rank, hidden, CPU) for rank in range(ranks)]
    sent = Counter()

    class Counting(InMemoryCommunicator):
        def _scatter(self, shares):
            sent[self] += sum(share.nbytes for share in shares)
            super()._scatter(shares)

    def in_exact_counts(group):
        exchange = exchange_of(group, 256, max_rows=8192, dtype=torch.bfloat16)
        exchange.in_exact_counts(inputs[group.rank], scaling_experts(exchange.local_experts))

    def padded_to_the_busiest(group):
        tokens = inputs[group.rank].tokens
        group.reduce_scatter(group.all_gather(F.pad(tokens, (0, 0, 0, prefill - len(tokens)))))

    totals = []
    for work in (in_exact_counts, padded_to_the_busiest):
        sent.clear()
        on_ranks(Counting, ranks, work)
        totals.append(sent.total())
    print(f"{totals[0] / totals[1]:.1%} of the bytes")
    assert 0 < totals[0] < totals[1] / 5


def config_of(path, dp, **settings):
    return resolve(Settings(model=str(path), data_parallel_size=dp, enable_expert_parallel=True, **settings), "cuda")


@pytest.mark.parametrize("ranks", [2, 6])
def test_the_estimate_is_the_peak_of_a_rank_that_gets_every_token(tiny, ranks):
    hidden, width, top_k, tokens = 512, 128, 4, 64
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts_per_tok": top_k}
    config = config_of(tiny("qwen3_moe").path, ranks, hf_overrides=sizes, dtype="bfloat16")
    routed = random_tokens(tokens, top_k, seed=0, hidden=hidden, top_k=top_k)
    routed = routed._replace(tokens=routed.tokens.bfloat16())

    def allocating_as_the_kernels_do(received):
        inner = received.tokens.new_empty(received.ids.numel(), width)
        outputs = inner.new_zeros(len(received.ids), top_k, hidden)
        return outputs.sum(dim=1)

    def work(group):
        exchange = exchange_of(group, top_k * ranks, max_rows=tokens, dtype=torch.bfloat16)
        with PeakMemory() as tracker:
            exchange.in_exact_counts(routed, allocating_as_the_kernels_do)
        return tracker.peak

    output_width = hidden  # which the estimate counts with every layer's copies of the hidden states
    estimate = tokens * (memory.expert_width(config, config.model.layers[1].moe) + output_width) * 2
    assert on_ranks(InMemoryCommunicator, ranks, work)[0] == pytest.approx(estimate, rel=0.1)


@pytest.fixture
def deepseek():
    if "MODEL_CONFIG_DIR" not in os.environ:
        pytest.skip("needs published configs")
    return Path(os.environ["MODEL_CONFIG_DIR"], "deepseek-ai--DeepSeek-R1")


@pytest.mark.slow
def test_a_rank_of_deepseek_at_dp_32_takes_the_estimated_memory_and_start_up_reaches_its_kernels(deepseek):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.expert_rank", deepseek, "32"]
    taken = json.loads(subprocess.check_output(command, env=env))
    assert taken["in_rounds"] <= taken["at_start_up"] <= taken["estimate"] <= 1.15 * taken["at_start_up"]
    assert taken["late"] == []


def test_deepseeks_working_memory_is_under_5_gib_at_any_dp(deepseek):
    configs = [config_of(deepseek, dp) for dp in (2, 8, 32, 256)]
    working = {memory.estimate_working_bytes(config, ParallelRank.of(config, 0)) for config in configs}
    assert len(working) == 1 and working.pop() < 5 * memory.GIB
    assert max(map(memory.graph_slot_bytes, configs)) < 2 * memory.GIB


def test_start_ups_proofs_and_timings_run_as_on_a_gpu_with_fp8_experts(tiny, monkeypatch):
    """FP8 must carry the stand-in tokens exactly, or a healthy link would be refused."""
    monkeypatch.setattr(exchange_trials, "TIMED_ON", ("cpu",))
    config = config_of(tiny("qwen3_moe").path, 2, hf_overrides={"hidden_size": 256}, dtype="bfloat16")
    workload = replace(CollectiveWorkload.of(config, ParallelRank(0), CPU), may_exchange_fp8=True, round_rows=16)
    store = dist.HashStore()

    def work(group):
        group._store = store
        return prepare_exchange(group, workload, print), group.max_slot_tokens

    first, second = on_ranks(InMemoryCommunicator, 2, work)
    assert first == second and first[1] in (0, 1, 8)
