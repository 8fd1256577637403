"""The peer-memory kernels on a GPU: with ranks as streams, and in engines whose ranks are processes."""

import logging
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from benchmarks.collectives import GPU, QUEUES, WIDTH, StreamRanks
from dist_engine.kernels.norm import AddNorm
from tests.support.engines import assert_equal_to_reference, generate, start_on_gpu, tokens_of
from tests.support.peer_memory import PLANTED_ON_GPU, plant
from tests.support.processes import wait_until

pytestmark = pytest.mark.gpu
REPLAYS = 100_000
INPUTS = 7  # an odd number, so that a word which is two calls old is a wrong one


def replay_with_delays(ranks):
    """Each rank's count of replays, its count of wrong values, and a sum over the bits of all its results."""
    torch.manual_seed(0)
    updates = torch.randn(ranks, INPUTS, WIDTH, device=GPU).bfloat16()
    residual, weight = torch.randn(2, 1, WIDTH, device=GPU).bfloat16()
    totals = residual.float() + updates.float().sum(dim=0)
    wanted = torch.stack([F.rms_norm(totals, (WIDTH,), weight[0].float(), 1e-6), totals], dim=1)
    tallies = torch.zeros(ranks, 3, 1, dtype=torch.int64, device=GPU)
    factors = torch.randint(1, 1 << 20, (2, WIDTH), device=GPU)

    def step(peers):
        count, wrong, bits = tallies[peers.mailbox.rank]
        update = updates[peers.mailbox.rank].index_select(0, count % INPUTS)
        seen = torch.cat(peers.all_reduce_add_norm(AddNorm(residual, update, weight[0], 1e-6)))
        expected = wanted.index_select(0, count % INPUTS)[0]
        wrong += (~((seen - expected).abs() <= expected.abs() * 2**-7 + 1e-5)).sum()  # one rounding
        bits += (seen.view(torch.int16) * factors).sum()
        count += 1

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
    return tallies[..., 0].tolist()


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_delayed_ranks_equal_float32_in_every_replay_and_all_get_the_same_bits(ranks, monkeypatch):
    for name, value in QUEUES.items():
        monkeypatch.setenv(name, value)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tallies = pool.submit(replay_with_delays, ranks).result()
    assert tallies == [[REPLAYS, 0, tallies[0][2]]] * ranks


@pytest.fixture
def faults(tmp_path, monkeypatch, caplog):
    """The folder to plant them in. Peer memory then wins every benchmark, so that it is what the test runs on."""
    monkeypatch.setenv("FAULT_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "dist_engine")
    return tmp_path


def needs_peer_access(log):
    if "cannot map each other's memory" in log and torch.cuda.device_count() > 1:
        pytest.skip("these GPUs have no peer access")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", {"tp": 2}),
        ("qwen3", {"tp": 2, "dcp": 2}),
        ("deepseek_v3", {"tp": 2, "dcp": 2}),
        ("gpt_oss", {"tp": 4, "dcp": 2, "enforce_eager": True}),
    ],
    ids=str,
)
def test_an_engine_on_peer_memory_equals_transformers_in_float32(tiny, faults, caplog, family, layout):
    model = tiny(family)
    with start_on_gpu(model, attention_backend=PLANTED_ON_GPU, **layout) as llm:
        needs_peer_access(caplog.text)
        assert_equal_to_reference(model, generate(llm, model.prompts(40)) + generate(llm, model.prompts(1, 300, 7)))
    for operation in ("all-reduce", "all-reduce with RMSNorm", *["query gather", "LSE merge"] * ("dcp" in layout)):
        assert f"{operation}: peer memory up to" in caplog.text


@pytest.mark.parametrize(
    ("fault", "why"),
    [("base 2", "the LSE merge of 1 token, run eagerly, gave wrong results"), ("silence", "waited 2 s for rank 1")],
)
def test_a_faulty_collective_is_caught_at_start_up_and_nccl_serves(tiny, faults, caplog, fault, why):
    plant(faults, fault, 1)
    with start_on_gpu(tiny(), attention_backend=PLANTED_ON_GPU, tp=2, dcp=2) as llm:
        needs_peer_access(caplog.text)
        assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(1, 40)))
    assert "uses NCCL alone: peer memory failed its proof" in caplog.text and why in caplog.text


@pytest.mark.parametrize(("fault", "cause"), [("kill", "killed by signal 9"), ("stop", "waited 16 s for rank 1")])
def test_a_peer_that_is_lost_inside_a_collective_costs_no_token(tiny, faults, caplog, fault, cause):
    """Eagerly, since the fault strikes as rank 1 is about to launch a collective, while rank 0 polls."""
    model, settings = tiny(), {"attention_backend": PLANTED_ON_GPU, "enforce_eager": True, "stall_timeout": 20}
    prompts, params = model.prompts(9, 9, 9, 9), {"temperature": 0.8, "seed": 3, "max_tokens": 100, "logprobs": None}
    with start_on_gpu(model, tp=2, dp=2, **settings) as llm, ThreadPoolExecutor() as pool:
        needs_peer_access(caplog.text)

        def first():
            return llm.status()["replicas"][0]

        wanted, before = tokens_of(generate(llm, prompts, **params)), first()["generation_tokens"]
        running = pool.submit(generate, llm, prompts, **params)
        wait_until(lambda: first()["generation_tokens"] > before + 10, pause=0.001)
        plant(faults, fault, 1)
        assert tokens_of(running.result()) == wanted
        assert first()["failovers"] and cause in first()["last_failure"]
