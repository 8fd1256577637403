"""Ranks as child processes on this host."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from dist_engine.executors.base import Executor, Exited

_STOP_SECONDS = 30


class ProcessExecutor(Executor):
    def __init__(self) -> None:
        super().__init__()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, rank: int, entry: str, payload: bytes, environment: Mapping[str, str]) -> None:
        Path(self.folder, f"{rank}.payload").write_bytes(payload)
        # A fresh interpreter, unlike multiprocessing's, does not run the user's script again.
        process = self._processes[rank] = subprocess.Popen(
            [sys.executable, "-P", "-m", "dist_engine.executors.child", self.folder, str(rank), entry],
            env={**environment, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,  # closes when this process ends, however it ends
            stdout=2,  # standard output is kept for results
            start_new_session=True,  # a signal to our process group must not cut a stream short
        )
        threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        self.switchboard.post(Exited(rank, f"(pid {process.pid}) {how}"))

    def frozen_ranks(self) -> list[int]:
        frozen = []
        for rank, process in self._processes.items():
            with suppress(psutil.Error):
                if psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
                    frozen.append(rank)
        return frozen

    def stop_ranks(self) -> None:
        # A rank holds nothing worth saving, and one that is stuck in a collective heeds no other signal.
        for process in self._processes.values():
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it runs
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_STOP_SECONDS)
