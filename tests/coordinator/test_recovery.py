"""Health, suspects and the count of restarts, on real processes."""

import os
import shutil
import signal
import socket
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from dist_engine.coordinator.suspects import Suspicion
from dist_engine.errors import EngineFailure
from tests.support.engines import generate, start
from tests.support.faults import FAULTY, FAULTY_WITH_GRAPHS, RAISES
from tests.support.processes import COMMAND, all_ready, pids_of, wait_until
from tests.support.servers import Server, streamed_tokens

STALL_SECONDS = 6


@pytest.fixture(scope="module")
def shared(tiny):
    """Two replicas, 256 file descriptors, and one restart that may fail."""
    flags = ("-dp", 2, "--stall-timeout", STALL_SECONDS, "--max-restarts", 1, "--attention-backend", FAULTY)
    command = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *COMMAND, "serve")
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(tiny(), *flags, command=command, env={"FAULT_DIR": folder, "TMPDIR": folder}) as server,
    ):
        server.folder = Path(folder)
        yield server


@pytest.fixture
def server(shared):
    wait_until(lambda: all_ready(shared.status()), 120)
    return shared


def replica(server, index):
    return server.status()["replicas"][index]


def kill(server, index, number=signal.SIGKILL):
    os.kill(pid := replica(server, index)["workers"][0]["pid"], number)
    return pid


def await_successor(server, pid):
    wait_until(lambda: all_ready(status := server.status()) and pid not in pids_of(status), 90)


@pytest.mark.slow
def test_a_frozen_replica_is_avoided_and_then_restarted_though_every_client_hangs_up(server):
    failovers, pid = server.metric("dist_engine:request_failovers_total"), kill(server, 0, signal.SIGSTOP)
    while (frozen := replica(server, 0))["state"] == "ready" and frozen["silent_seconds"] < 1.5:
        with closing(server.open("/v1/completions", {"prompt": [1, 2, 3]}, {"X-data-parallel-rank": "0"})):
            time.sleep(0.2)
    assert frozen["state"] == "ready" and frozen["workers"][0]["pid"] == pid
    server.complete([[n] * 40 for n in range(8)], 1)  # any that went to the frozen replica would have to fail over
    await_successor(server, pid)
    assert server.metric("dist_engine:request_failovers_total") == failovers
    assert "Rank 0 is stopped" in replica(server, 0)["last_failure"]


@pytest.mark.slow
def test_after_two_deaths_the_streams_are_soon_back_in_one_batch(server):
    wanted = server.complete("abc", 300, 1, seed=1).choices[0].token_ids
    streams = [server.complete("abc", 300, 1, stream=True, seed=1) for _ in range(16)]
    firsts = [next(stream) for stream in streams]
    logged = len(server.log)
    (fault := server.folder / "no batches").touch()
    wait_until(lambda: "run one at a time" in server.log[logged:], 90)
    fault.unlink()
    wait_until(lambda: sum(each["running"] for each in server.status()["replicas"]) == 16, 90)
    assert [streamed_tokens([first, *rest]) for first, rest in zip(firsts, streams, strict=True)] == [wanted] * 16
    assert server.metric("dist_engine:request_failovers_total") > 16


@pytest.mark.slow
def test_good_restarts_are_not_counted_and_need_neither_the_socket_folder_nor_free_descriptors(server):
    logged = len(server.log)
    await_successor(server, kill(server, 0))
    (sockets,) = server.folder.glob("dist-engine-*")
    shutil.rmtree(sockets)
    await_successor(server, kill(server, 0))
    with ExitStack() as idle:
        pid = replica(server, 0)["workers"][0]["pid"]
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        os.kill(pid, signal.SIGKILL)
        await_successor(server, pid)
        assert len(server.complete("a").choices[0].token_ids) == 8
    assert "is down" not in server.log[logged:]


@pytest.mark.slow
def test_the_deaths_that_a_request_causes_are_three_and_are_not_counted(server):
    before, logged = server.metric("dist_engine:replica_restarts_total"), len(server.log)
    stream = server.complete("abc", 100, stream=True)
    status, body = server.call("/v1/completions", {"prompt": [7] * RAISES})
    assert status >= 500 and "died 3 times" in body["error"]["message"]
    assert len(streamed_tokens(stream)) == 100
    wait_until(lambda: all_ready(server.status()), 90)
    assert server.metric("dist_engine:replica_restarts_total") == before + 3
    assert "is down" not in server.log[logged:]


@pytest.mark.slow
def test_a_replica_that_cannot_restart_is_reported_down_and_is_taken_back_later(server):
    (mark := server.folder / "no start for rank=1").touch()
    pid = kill(server, 1)
    wait_until(lambda: replica(server, 1)["state"] == "down", 90)
    mark.unlink()
    assert "the library has gone" in replica(server, 1)["last_failure"]
    assert [server.metric("dist_engine:replica_down", engine=index) for index in "01"] == [0, 1]
    assert server.call("/ready")[0] == 200 and len(server.complete("a").choices[0].token_ids) == 8
    await_successor(server, pid)
    assert server.metric("dist_engine:replica_down") == 0


@pytest.fixture
def start_faulty(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_DIR", str(tmp_path))
    return partial(start, tiny(), distributed_executor_backend="mp", attention_backend=FAULTY)


@pytest.mark.slow
def test_requests_that_were_only_queued_when_their_replica_died_are_no_suspects(start_faulty, tmp_path):
    (sizes := tmp_path / "batch sizes").touch()
    prompts = [[7] * RAISES] + [[n] for n in range(40)]
    # The first request fills its step. Its priority keeps the short ones from overtaking it.
    with start_faulty(max_num_batched_tokens=RAISES, scheduling_policy="priority") as llm:
        guilty, *queued = generate(llm, prompts, priority=[-1] + [0] * 40, max_tokens=1)
    assert "died 3 times" in guilty.outputs[0].stop_reason
    assert [result.outputs[0].finish_reason for result in queued] == ["length"] * 40
    assert sizes.read_text().split()[-1] == "40"  # suspects would have had a step each


def test_a_request_that_always_kills_before_its_step_is_reported_is_still_found_guilty():
    suspicion = Suspicion()
    for _ in range(3):
        suspicion.count_death(was_in_step=False, tokens=0)
    assert not suspicion.is_suspect
    for _ in range(8):
        suspicion.count_death(was_in_step=False, tokens=0)
    assert suspicion.is_guilty


def test_an_idle_follower_that_is_stopped_is_found_with_no_request(start_faulty):
    with start_faulty(tp=2, stall_timeout=3) as llm:
        os.kill(pids_of(llm.status())[1], signal.SIGSTOP)
        cause = wait_until(lambda: llm.status()["replicas"][0]["last_failure"], 30)
    assert "Rank 1 is stopped" in cause


@pytest.mark.slow
def test_a_crash_loop_and_a_restart_that_cannot_step_both_count(start_faulty, tmp_path):
    with start_faulty(max_restarts=2) as llm:
        for steps_after in (True, False):
            (pid,) = pids_of(llm.status())
            if not steps_after:
                (tmp_path / "no steps").touch()
            os.kill(pid, signal.SIGUSR1)  # any end but a kill from outside is a crash
            wait_until(lambda: pids_of(llm.status()) != [pid])  # noqa: B023
            wait_until(lambda: not steps_after or all_ready(llm.status()), 90)  # noqa: B023
        with pytest.raises(EngineFailure, match="(?s)--max-restarts 2 tries.*running a first step.*illegal memory"):
            generate(llm, [[1]])
        assert llm.status()["replicas"][0]["restarts"] == 2


@pytest.mark.slow
def test_a_ranks_error_is_reported_though_closing_its_group_waits_for_its_graphs(start_faulty):
    with (
        start_faulty(tp=2, attention_backend=FAULTY_WITH_GRAPHS, max_restarts=0, stall_timeout=20) as llm,
        pytest.raises(EngineFailure, match="(?s)failed while serving.*illegal memory access"),
    ):
        generate(llm, [[7] * RAISES])
