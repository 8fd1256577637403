"""One rank's process, as its parent sees it."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
import psutil

from dist_engine.child_process import python_path
from dist_engine.executors.base import Program
from dist_engine.executors.channels import RankAddress
from dist_engine.executors.network import interface_of

_MAX_THREADS_BESIDE_GPU = 8
# A process that ends by one of these was ended from outside, and has not crashed.
_KILL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


class ProcessExit(NamedTuple):
    """How a rank's process ended. The fields are those of `Exited`."""

    how: str
    crashed: bool


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_environment(address: RankAddress, ranks_on_host: int, shares_gpu: bool) -> dict[str, str]:
    """Environment variables that apply unless the user has set them."""
    threads = max(_count_cores() // ranks_on_host, 1)
    if address.gpu is None:
        return {"OMP_NUM_THREADS": str(threads)}
    defaults = {"OMP_NUM_THREADS": str(min(threads, _MAX_THREADS_BESIDE_GPU)), "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    interface = interface_of(address.ip)
    if interface:
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"
    if shares_gpu:  # NCCL refuses two ranks on one GPU, unless it takes them for different hosts
        defaults |= {"NCCL_HOSTID": f"dist-engine-{address.rank}", "NCCL_IB_DISABLE": "1"}
    return defaults


def _resume_when_closed(read_end: int, process_group: int) -> None:
    """Have Linux send SIGCONT to a process group when the other end of this pipe closes.

    A rank ends itself once its parent has gone. One that is stopped would never notice, and would keep its GPU.
    """
    if sys.platform == "linux":
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -process_group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


class RankProcess:
    """Starts a rank in a child process, which cannot outlive this one."""

    def __init__(self, address: RankAddress, program: Program, environment: Mapping[str, str]) -> None:
        # Nothing is ever written to this pipe. The rank only holds its end, to be woken when ours closes.
        read_end, write_end = os.pipe()
        self._lifeline = open(write_end, "wb")  # noqa: SIM115 - closed by `wait`
        with open(read_end, "rb"):
            # A fresh interpreter, unlike multiprocessing's, does not run the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dist_engine.executors.child", f"rank={address.rank}"],
                env={**environment, **python_path()},
                stdin=subprocess.PIPE,  # carries the program, and closes when this process ends, however it ends
                stdout=2,  # standard output is kept for results
                pass_fds=[read_end],
                start_new_session=True,  # a signal to our process group must not cut a stream short
            )
            _resume_when_closed(read_end, self._process.pid)
        assert self._process.stdin
        self._pipe = self._process.stdin
        with suppress(BrokenPipeError):  # `wait` reports a process that ends this early
            self._pipe.write(msgspec.json.encode((address, program)) + b"\n")
            self._pipe.flush()

    def wait(self) -> ProcessExit:
        """Block until the process has ended."""
        status = self._process.wait()
        self._lifeline.close()
        with suppress(BrokenPipeError):
            self._pipe.close()
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return ProcessExit(f"(pid {self._process.pid}) {how}", crashed=-status not in _KILL_SIGNALS)

    def kill(self) -> None:
        # A rank holds nothing worth saving, and one that is stuck in a collective heeds no other signal.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it runs

    def is_frozen(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False
