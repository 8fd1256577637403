"""Dispatch and combine on a GPU: with ranks as streams, and in engines whose ranks are processes."""

import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

from benchmarks.collectives import GPU, QUEUES, StreamRanks
from benchmarks.expert_exchange import round_trip, routed_tokens
from tests.engine.test_expert_balancing import balance_of, balancing
from tests.gpu.test_collectives import faults, needs_peer_access  # noqa: F401
from tests.parallel.test_peer_exchange import after_a_round_trip
from tests.support.devices import gpus_for
from tests.support.engines import assert_equal_to_reference, generate, start_on_gpu
from tests.support.peer_memory import PLANTED_ON_GPU, plant
from tests.support.processes import run_command, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("faults")]
REPLAYS = 5000
INPUTS = 3  # an odd number, so that a word which is two calls old is a wrong one
ON_PEER_MEMORY = "dispatch and combine in fixed slots: peer memory up to"


def replay_with_delays(ranks, tokens):
    """Each rank's count of replays, and its count of wrong values."""
    inputs = [[routed_tokens(tokens, seed=turn * ranks + rank) for rank in range(ranks)] for turn in range(INPUTS)]
    wanted = [[after_a_round_trip(routed, ranks) for routed in turn] for turn in inputs]
    calls = [round_trip(turn) for turn in inputs]
    tallies = torch.zeros(ranks, 2, dtype=torch.int64, device=GPU)

    def step(peers):
        rank = peers.mailbox.rank
        for call, results in zip(calls, wanted, strict=True):
            tallies[rank, 1] += (call(peers) != results[rank]).sum()
        tallies[rank, 0] += 1

    def delay():
        if random.random() < 0.1:
            torch.cuda._sleep(random.randrange(200_000))  # in cycles

    torch.cuda._sleep(1)
    group = StreamRanks(ranks, step)
    tallies.zero_()
    torch.cuda.synchronize()
    for _ in range(REPLAYS):
        group.replay(delay)
    group.finish()
    return tallies.tolist()


@pytest.mark.parametrize(("ranks", "tokens"), [(2, 5), (8, 1), (8, 128)])
def test_delayed_ranks_get_their_own_tokens_back_in_every_replay(ranks, tokens, monkeypatch):
    for name, value in QUEUES.items():
        monkeypatch.setenv(name, value)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(replay_with_delays, ranks, tokens).result() == [[REPLAYS, 0]] * ranks


@pytest.mark.parametrize("through_nccl", [False, True])
def test_two_replicas_equal_transformers_in_graphs_while_their_experts_move(tiny, caplog, through_nccl):
    model = tiny("deepseek_v3")
    settings = {"attention_backend": PLANTED_ON_GPU, "disable_custom_all_reduce": through_nccl}
    with start_on_gpu(model, dp=2, **balancing(), **settings) as llm:
        needs_peer_access(caplog.text)
        results = generate(llm, model.prompts(40)) + generate(llm, model.prompts(1, 300, 7), max_tokens=20)
        assert llm.status()["replicas"][0]["workers"][0]["graphs"] and balance_of(llm)["moved"]
    assert_equal_to_reference(model, results)
    assert (ON_PEER_MEMORY in caplog.text) != through_nccl


def test_a_faulty_exchange_is_caught_at_start_up_and_nccl_serves(tiny, tmp_path, caplog):
    plant(tmp_path, "wrong slots", 1)
    model = tiny("qwen3_moe")
    with start_on_gpu(model, attention_backend=PLANTED_ON_GPU, dp=2, ep=True) as llm:
        needs_peer_access(caplog.text)
        assert_equal_to_reference(model, generate(llm, model.prompts(1, 40)))
    assert "peer memory failed its proof (the dispatch and combine" in caplog.text


@pytest.mark.parametrize(("fault", "cause"), [("kill", "killed by signal 9"), ("stop", "Rank 1 is stopped")])
def test_a_peer_that_is_lost_between_dispatch_and_combine_costs_no_token(tiny, tmp_path, caplog, fault, cause):
    """Eagerly, since the fault strikes as rank 1 is about to launch its combine.

    Rank 0's host has by then gone on to wait for rank 1's next step, so it is the watchdog that names a stopped peer.
    """
    model = tiny("qwen3_moe")
    settings = {"attention_backend": PLANTED_ON_GPU, "enforce_eager": True, "stall_timeout": 20}
    with start_on_gpu(model, dp=4, expert_parallel_size=2, **settings) as llm, ThreadPoolExecutor() as pool:
        needs_peer_access(caplog.text)
        running = pool.submit(generate, llm, model.prompts(3, 5, 7, 9), max_tokens=100)
        wait_until(lambda: llm.status()["replicas"][0]["generation_tokens"] > 10, pause=0.001)
        plant(tmp_path, fault, 1)
        assert_equal_to_reference(model, running.result())
        replicas = llm.status()["replicas"][:2]
    assert cause in str([replica["last_failure"] for replica in replicas])


def test_the_estimate_foresees_the_cache_and_skewed_prompts_in_fp8_fit(tmp_path):
    """Prompts of one repeated token send all tokens to the same experts."""
    sizes = {"hidden_size": 4096, "intermediate_size": 4096, "moe_intermediate_size": 1024, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 32, "num_experts": 32, "num_experts_per_tok": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "vocab_size": 32000, **sizes}))
    settings = {"data_parallel_size": 2, "enable_expert_parallel": True, "quantization": "fp8", "dtype": "bfloat16"}
    settings |= {"load_format": "dummy", "skip_tokenizer_init": True, "device_ids": gpus_for(2)}
    roomy = {"num_gpu_blocks_override": None, "max_num_seqs": None, "max_num_batched_tokens": None}
    with start_on_gpu(tmp_path, **settings, **roomy) as llm:
        results = generate(llm, [[5] * 20000, [6] * 20000], max_tokens=3)
        cache_bytes = llm.status()["replicas"][0]["workers"][0]["kv_cache_bytes"]
    assert [result.outputs[0].finish_reason for result in results] == ["length"] * 2
    gpu_bytes = torch.cuda.mem_get_info()[1] * len(set(gpus_for(2))) / 2
    layout = "-tp 1 -pp 1 -dp 2 --enable-expert-parallel --expert-parallel-size 2"
    flags = f"{layout} --quantization fp8 --dtype bfloat16 --gpus 2 --gpu-memory {gpu_bytes / 2**30} --json"
    (estimate,) = json.loads(run_command("plan", tmp_path, *flags.split()).stdout)["layouts"]
    assert estimate["kv_cache_bytes"] == pytest.approx(cache_bytes, rel=0.05)
