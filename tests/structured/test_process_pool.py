"""Helper processes are bounded, can be cancelled, and end with their parent."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from operator import add

import psutil
import pytest

from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.process_pool import ProcessPool, TooCostly
from dist_engine.process_pool import pool as pool_module
from tests.support.processes import is_running, wait_until

# Python's `re` backtracks on this for years, in C, and with the GIL held.
ENDLESS = (re.match, "(a*)*b", "a" * 60)


@pytest.fixture
def pool():
    with closing(ProcessPool("The work", max_processes=1, memory_bytes=64 << 20)) as made:
        yield made


def run(pool, *call, cpu_seconds=60):
    return pool.submit(*call, cpu_seconds=cpu_seconds).result(120)


def test_calls_share_a_bounded_number_of_processes():
    with closing(ProcessPool("The work", max_processes=2, memory_bytes=64 << 20)) as pool:
        calls = [pool.submit(os.getpid, cpu_seconds=5) for _ in range(20)]
        pids = {call.result(120) for call in calls}
    assert len(pids) <= 2
    assert not any(map(is_running, pids))


def test_the_result_of_setup_is_the_first_argument():
    with closing(ProcessPool("The work", max_processes=1, memory_bytes=64 << 20, setup=os.getppid)) as pool:
        assert run(pool, add, 1) == os.getpid() + 1


def test_a_call_past_a_limit_is_blamed_and_the_next_one_runs(pool):
    with pytest.raises(TooCostly, match="The work takes more than 0.1 seconds"):
        run(pool, *ENDLESS, cpu_seconds=0.1)
    with pytest.raises(TooCostly, match="more than 64 MiB"):
        run(pool, bytearray, 100 << 20)
    assert len(run(pool, bytes, 5 << 20)) == 5 << 20


def test_an_engine_error_crosses_whole_and_any_other_loses_its_message(pool):
    with pytest.raises(InvalidRequest, match="wrong") as raised:
        run(pool, exec, "from dist_engine.errors import InvalidRequest; raise InvalidRequest('wrong', 'n')")
    assert raised.value.param == "n"
    with pytest.raises(EngineFailure, match="raised ValueError") as raised:
        run(pool, int, "private")
    assert "private" not in str(raised.value)


def test_a_call_is_cancelled_while_it_runs_or_waits(pool, tmp_path):
    process = psutil.Process(run(pool, os.getpid))
    idle_seconds = process.cpu_times().user
    running = pool.submit(*ENDLESS, cpu_seconds=600)
    queued = pool.submit(os.mkdir, tmp_path / "made", cpu_seconds=5)
    wait_until(lambda: process.cpu_times().user > idle_seconds + 0.05)
    assert queued.cancel()
    assert running.cancel()
    assert run(pool, os.getpid) != process.pid
    assert not is_running(process.pid)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_lost_process_gets_one_retry_and_the_call_is_not_blamed(pool, number):
    os.kill(run(pool, os.getpid), number)
    assert run(pool, len, bytes(5 << 20)) == 5 << 20  # more than the socket holds
    with pytest.raises(EngineFailure, match="failed twice"):
        run(pool, signal.raise_signal, number)


def test_a_process_that_hangs_meets_a_deadline(pool, monkeypatch):
    monkeypatch.setattr(pool_module, "SPARE_SECONDS", 0)
    with pytest.raises(EngineFailure, match="no answer in 0.2 seconds"):
        run(pool, time.sleep, 600, cpu_seconds=0.05)


def test_closing_fails_the_calls_that_run_and_wait(pool):
    run(pool, os.getpid)
    calls = [pool.submit(*ENDLESS, cpu_seconds=600) for _ in range(2)]
    pool.close()
    calls.append(pool.submit(os.getpid, cpu_seconds=5))
    assert [type(call.exception(0)) for call in calls] == [EngineFailure] * 3


PARENT = """
import os, re, sys
from dist_engine.process_pool import ProcessPool
busy, idle = [ProcessPool("The work", max_processes=1, memory_bytes=1 << 26) for _ in range(2)]
print(*[pool.submit(os.getpid, cpu_seconds=5).result() for pool in (busy, idle)], flush=True)
busy.submit(re.match, "(a*)*b", "a" * 60, cpu_seconds=60).result()
"""


def test_busy_and_stopped_processes_end_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        try:
            busy, idle = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
            idle.suspend()
            wait_until(lambda: busy.cpu_times().user > 0.3)
        finally:
            parent.kill()
    wait_until(lambda: not is_running(busy.pid) and not is_running(idle.pid))
