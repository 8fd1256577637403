"""Running the command, and waiting for things."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "dist_engine"]


def environment(**changes):
    """As a user's would be: Triton's interpreter is off."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {"PYTHONPATH": os.pathsep.join([str(ROOT), inherited.get("PYTHONPATH", "")])} | changes


def run_command(*words, env=None, **options):
    words = [str(getattr(word, "path", word)) for word in words]
    return subprocess.run([*COMMAND, *words], capture_output=True, text=True, env=environment(**env or {}), **options)


def wait_until(condition, seconds=60, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(pause)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pids_of(status):
    return [worker["pid"] for replica in status["replicas"] for worker in replica["workers"]]


def all_ready(status):
    return all(replica["state"] == "ready" for replica in status["replicas"])
