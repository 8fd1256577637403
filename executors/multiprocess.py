"""Ranks as child processes on this host."""

import os
import threading
import time
from collections.abc import Sequence

from dist_engine.errors import quote
from dist_engine.executors.base import Exited, LocalExecutor, Program
from dist_engine.executors.process import RankProcess, defaults_for

_STOP_SECONDS = 30


class ProcessExecutor(LocalExecutor):
    def __init__(self, gpus: Sequence[int | None]) -> None:
        super().__init__(gpus)
        self._lock = threading.Lock()
        self._wanted: dict[int, int] = {}  # the attempt that each rank should be running
        self._processes: dict[int, RankProcess] = {}
        self._keepers: dict[int, threading.Thread] = {}

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        earlier = [self._keepers[rank] for rank in ranks if rank in self._keepers]
        for rank in ranks:
            self._wanted[rank] = attempt
            self._keepers[rank] = threading.Thread(
                target=self._keep, args=(rank, attempt, program, earlier), daemon=True
            )
            self._keepers[rank].start()

    def _keep(self, rank: int, attempt: int, program: Program, earlier: list[threading.Thread]) -> None:
        for keeper in earlier:
            keeper.join()  # until then, the dead ranks' memory is not free
        earlier.clear()
        address, shared = self._address(rank, attempt), len(set(self._gpus)) < len(self._gpus)
        try:
            with self._lock:
                if self._wanted.get(rank) != attempt:
                    return
                environment = defaults_for(address, len(self._gpus), shared) | dict(os.environ)
                process = self._processes[rank] = RankProcess(address, program, environment)
            how, crashed = process.wait()
        except OSError as error:
            how, crashed = f"could not be started ({quote(error)})", False
        self.switchboard.post(Exited(rank, attempt, how, crashed=crashed))

    def stop(self, ranks: Sequence[int]) -> None:
        with self._lock:
            for rank in ranks:
                self._wanted.pop(rank, None)
                if process := self._processes.pop(rank, None):
                    process.kill()

    def frozen_ranks(self) -> list[int]:
        with self._lock:
            return [rank for rank, process in self._processes.items() if process.is_frozen()]

    def close(self) -> None:
        self.stop(list(self._keepers))
        deadline = time.monotonic() + _STOP_SECONDS
        for keeper in self._keepers.values():
            keeper.join(max(deadline - time.monotonic(), 0))
        super().close()
