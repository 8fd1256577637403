"""A rank's process ends with its parent."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import environment, is_running, wait_until

FRONT = """
import sys
from dist_engine.executors.base import Program
from dist_engine.executors.multiprocess import ProcessExecutor

executor = ProcessExecutor([None])
executor.start([0], 0, Program("tests.support.hosts:report_address", b""))
while not list(executor.router_socket.messages()):
    executor.router_socket.wait(1)
print("running", flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can signal a process when a pipe closes")
def test_a_stopped_rank_ends_when_the_front_process_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FRONT], env=environment(), **pipes) as front:
        assert front.stdout.readline() == b"running\n"
        (rank,) = psutil.Process(front.pid).children()
        rank.suspend()
        wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
        front.kill()
    try:
        wait_until(lambda: not is_running(rank.pid), 10)
    finally:
        with suppress(psutil.NoSuchProcess):
            rank.kill()
