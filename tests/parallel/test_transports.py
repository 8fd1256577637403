"""Start-up's choice between peer memory and NCCL, for which gloo stands in, and whole engines on the peer kernels."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import EngineFailure
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.transports import bounded_polls, prepare_groups
from dist_engine.parallel.workload import CollectiveWorkload
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.peer_memory import PLANTED, Planted, build_driver, fork_server, plant
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels for real")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def on_two_ranks(tiny, driver, tmp_path):
    """Runs start-up's `prepare_groups` and then `work(groups)`. Returns each rank's log line and result."""

    def run(work, addresses=("a", "a"), **changes):
        sizes = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
        config = resolve(Settings(model=str(tiny().path), dtype="float32", **sizes, **changes), "cpu")
        with fork_server().Pool(2) as pool:
            arguments = [(rank, addresses[rank], config, driver, tmp_path, work) for rank in range(2)]
            return pool.starmap_async(rank_main, arguments, chunksize=1).get(300)

    return run


def rank_main(index, address, config, driver, folder, work):
    sys.argv[1:] = [f"rank={index}"]
    os.environ |= {"STAND_IN_DRIVER": driver, "FAULT_DIR": str(folder)}
    Planted()
    rank = ParallelRank.of(config, index)
    groups = Groups.connect(config, rank, dist.FileStore(str(folder / "store")), "127.0.0.1")
    (transport,) = prepare_groups(
        config, groups, CollectiveWorkload.of(config, rank, torch.device("cpu")), address, print
    )
    result = work(groups)
    groups.tp.share(True, bool)  # a rank's inbox must outlast its peer's writes
    return str(transport), result


def sum_of_ranks(groups):
    return bool(groups.tp.peers), groups.tp.all_reduce(torch.tensor([1.0 + groups.tp.rank])).item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "options", "why"),
    [
        ("base 2", {}, "failed its proof (the LSE merge of 1 token, run eagerly, gave wrong results on ranks 0, 1)"),
        ("error", {}, "failed its proof (rank 1: RuntimeError: the kernel does not compile)"),
        ("silence", {}, "Rank 0 waited 2 s for rank 1, in the all-reduce"),
        ("no peer access", {}, "rank 1: DriverError: cuIpcOpenMemHandle failed: peer access is not supported"),
        ("none", {"addresses": ("a", "b")}, "uses NCCL alone: its ranks are on several hosts"),
        ("none", {"disable_custom_all_reduce": True}, "uses NCCL alone: --disable-custom-all-reduce is set"),
    ],
)
def test_where_one_rank_cannot_use_peer_memory_all_use_nccl_and_say_why(on_two_ranks, tmp_path, fault, options, why):
    plant(tmp_path, fault, 1)
    for line, result in on_two_ranks(sum_of_ranks, **options):
        assert why in line and result == (False, 3.0)


def test_nccl_serves_where_it_is_faster(on_two_ranks, tmp_path):
    """The interpreter is far slower than gloo."""
    for rank in range(2):
        plant(tmp_path, "fair benchmark", rank)
    for line, result in on_two_ranks(sum_of_ranks):
        assert "all-reduce with RMSNorm: NCCL (one token takes" in line and result == (False, 3.0)


def reduce_on_rank_0_alone(groups):
    try:
        with bounded_polls(groups, stall_timeout=0.5):
            return groups.tp.rank or groups.tp.all_reduce(torch.ones(8))
    except EngineFailure as failure:
        return str(failure)


def test_a_rank_that_never_arrives_is_an_error_that_names_it(on_two_ranks):
    (line, result), _ = on_two_ranks(reduce_on_rank_0_alone)
    assert "LSE merge: peer memory up to 3 KiB" in line
    assert result == "Rank 0 waited 0.4 s for rank 1, in a collective."


@pytest.mark.slow
def test_an_engine_on_peer_memory_equals_transformers_although_a_peer_is_killed_in_a_collective(
    tiny, driver, tmp_path, monkeypatch, caplog
):
    """gpt-oss has sinks and a window, and its 3 heads do not divide."""
    monkeypatch.setenv("STAND_IN_DRIVER", driver)
    monkeypatch.setenv("FAULT_DIR", str(tmp_path))
    model = tiny("gpt_oss", num_attention_heads=3, num_key_value_heads=1)
    layout = {"tp": 2, "dcp": 2, "distributed_executor_backend": "mp", "attention_backend": PLANTED}
    with caplog.at_level(logging.INFO, "dist_engine"), start(model, **layout) as llm, ThreadPoolExecutor() as pool:
        running = pool.submit(generate, llm, model.prompts(1, 21), max_tokens=6)
        wait_until(lambda: llm.status()["replicas"][0]["generation_tokens"] >= 4, 300, pause=0.01)
        plant(tmp_path, "kill", 1)
        assert_equal_to_reference(model, running.result())
        assert "Rank 1 (pid" in llm.status()["replicas"][0]["last_failure"]
    assert "The TP and DCP group of ranks 0 and 1 has proven peer memory" in caplog.text
