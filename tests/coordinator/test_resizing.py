"""POST /scale_elastic_ep, with real ranks. `test_simulated_resizing.py` has the orders of events."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.executors import multiprocess
from dist_engine.launch import machine
from tests.support.engines import start
from tests.support.faults import FAULTY
from tests.support.indexer import Subscriber, events_config
from tests.support.processes import is_running, pids_of, wait_until
from tests.support.servers import Server, streamed_tokens
from tests.support.stores import await_settled, checked_hit, store_pids

ON_SECOND = {"X-data-parallel-rank": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resizing")


@pytest.fixture(scope="module")
def server(tiny, folder):
    """Each test leaves it with one replica."""
    flags = ["--enable-elastic-ep", "--elastic-ep-max-dp-size", 3, "--api-key", "secret"]
    flags += ["--attention-backend", FAULTY, "--kv-offloading-size", 0.02]
    for name, value in events_config(folder).items():
        flags += [f"--kv-events-config.{name}", str(value).replace("True", "true")]
    with Server(tiny(), *flags, key="secret", env={"FAULT_DIR": str(folder)}) as running:
        yield running


def stream_on_second(server, max_tokens):
    extra = {"ignore_eos": True, "return_token_ids": True}
    return server.client.completions.create(
        model="m", prompt="abc", max_tokens=max_tokens, seed=1, stream=True, extra_body=extra, extra_headers=ON_SECOND
    )


def test_a_replica_is_added_and_removed_in_mid_stream_with_the_store_events_and_metrics_in_step(server, tiny, folder):
    (prompt,) = tiny().prompts(70)
    assert checked_hit(server, tiny(), prompt) == 0
    await_settled(server)
    wanted = streamed_tokens(stream_on_second(server, 200))

    assert server.scale(2) == (200, {"message": "Scaled to 2 data parallel engines"})
    status = server.status()
    assert (status["layout"]["dp"], status["resizing_to"]) == (2, None)
    assert [replica["state"] for replica in status["replicas"]] == ["ready", "ready"]
    assert len(store_pids(status)) == 1
    assert checked_hit(server, tiny(), prompt, ON_SECOND) == 64
    assert server.metric("dist_engine:store_hit_tokens_total", engine="1") == 64
    events = Subscriber(f"ipc://{folder}/replay_dp1", replica=1)
    assert events.catch_up().cached_tokens(prompt) == 64

    stream = stream_on_second(server, 200)
    first = next(stream)
    assert server.scale(1, drain_timeout=0)[0] == 200
    assert not is_running(pids_of(status)[1])
    assert streamed_tokens([first, *stream]) == wanted
    assert "Requests that continue elsewhere: 1" in server.log
    assert len(server.status()["replicas"]) == server.status()["layout"]["dp"] == 1
    assert not events.catch_up().held
    assert server.metric("vllm:generation_tokens_total") == 2 * (8 + 200)
    assert 'dist_engine:replica_ready{engine="1"' not in server.call("/metrics")[1]
    assert checked_hit(server, tiny(), prompt, ON_SECOND) == 64


@pytest.mark.slow
def test_a_resize_excludes_others_and_if_it_fails_the_server_is_as_it_was(server, folder):
    before = pids_of(server.status())
    (folder / "slow start").touch()
    with ThreadPoolExecutor() as pool:
        growing = pool.submit(server.scale, 3)
        wait_until(lambda: server.call("/is_scaling_elastic_ep", {})[1]["is_scaling_elastic_ep"])
        status = server.status()
        assert (status["layout"]["dp"], status["resizing_to"]) == (1, 3)
        assert [replica["state"] for replica in status["replicas"]] == ["ready", "starting", "starting"]
        assert server.scale(2)[0] == 409
        assert len(server.complete("a").choices[0].token_ids) == 8
        new_ranks = wait_until(lambda: len(ranks := server.rank_pids()) == 3 and ranks)
        os.kill(new_ranks[2], signal.SIGKILL)
        code, body = growing.result()
    (folder / "slow start").unlink()
    assert code == 503 and "keeps its 1 replica. Replica 2 did not start: Rank 2" in body["error"]["message"]
    assert pids_of(server.status()) == list(server.rank_pids().values()) == before
    assert 'engine="2"' not in server.call("/metrics")[1]
    assert server.call("/is_scaling_elastic_ep", {}) == (200, {"is_scaling_elastic_ep": False})


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "new_data_parallel_size"),
        ({"new_data_parallel_size": 0}, "new_data_parallel_size"),
        ({"new_data_parallel_size": 4}, "new_data_parallel_size"),
        ({"new_data_parallel_size": 1.5}, "new_data_parallel_size"),
        ({"new_data_parallel_size": True}, "new_data_parallel_size"),
        ({"new_data_parallel_size": 2, "drain_timeout": -1}, "drain_timeout"),
        ({"new_data_parallel_size": 2, "drain_timeout": "nan"}, "drain_timeout"),
        (b"{", None),
    ],
    ids=str,
)
def test_a_wrong_body_is_refused_by_its_field(server, body, param):
    code, answer = server.call("/scale_elastic_ep", body)
    assert (code, answer["error"]["param"]) == (400, param)
    assert len(server.status()["replicas"]) == 1


@pytest.mark.parametrize("path", ["/scale_elastic_ep", "/is_scaling_elastic_ep"])
def test_the_routes_need_the_api_key(server, path):
    assert server.call(path, {"new_data_parallel_size": 2}, {"Authorization": "Bearer wrong"})[0] == 401


def test_ranks_that_are_threads_are_refused(tiny):
    with pytest.raises(Refusal, match="--enable-elastic-ep cannot be used with --distributed-executor-backend inline"):
        start(tiny(), enable_elastic_ep=True)


def local_executor(model, **settings):
    _, executor = machine.set_up(Settings(model=str(model.path), enable_elastic_ep=True, **settings), ExitStack())
    return closing(executor)


@pytest.mark.parametrize(("device_ids", "wanted"), [(None, [0, 1, 2, 3]), ((3, 1, 1), [3, 1, 1]), ((2, 9, 0), [2])])
def test_new_ranks_get_the_next_gpus_while_there_are_any(tiny, monkeypatch, device_ids, wanted):
    monkeypatch.setattr(machine, "count_gpus", lambda: 4)
    with local_executor(tiny(), device="cuda", device_ids=device_ids) as executor:
        executor.check_size(len(wanted))
        assert [executor._address(rank, 0).gpu for rank in range(len(wanted))] == wanted
        with pytest.raises(Refusal, match=f"{len(wanted) + 1} ranks, and this engine has GPUs for {len(wanted)}"):
            executor.check_size(len(wanted) + 1)


def test_more_processes_than_the_host_has_memory_for_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(multiprocess, "free_host_memory", lambda: 8 << 30)
    with local_executor(tiny(), device="cpu") as executor, pytest.raises(Refusal, match="8.0 GiB are free"):
        executor.check_size(200)
