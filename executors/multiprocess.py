"""Ranks as child processes on this host."""

import os
import threading
import time
from collections.abc import Sequence

import zmq

from dist_engine.errors import quote
from dist_engine.executors.base import Exited, LocalExecutor, Program
from dist_engine.executors.channels import RankAddress
from dist_engine.executors.process import RankProcess, defaults_for

_STOP_SECONDS = 30


class ProcessExecutor(LocalExecutor):
    def __init__(self, gpus: Sequence[int | None]) -> None:
        super().__init__(gpus)
        self._lock = threading.Lock()
        self._wanted: dict[int, int] = {}  # the attempt that each rank should be running
        self._processes: dict[int, RankProcess] = {}
        self._supervisors: dict[int, threading.Thread] = {}

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        earlier = [self._supervisors[rank] for rank in ranks if rank in self._supervisors]
        for rank in ranks:
            try:
                address = self._address(rank, attempt)
            except (OSError, zmq.ZMQError) as error:
                self.switchboard.post(Exited(rank, attempt, f"could not be started ({quote(error)})"))
                return
            self._wanted[rank] = attempt
            self._supervisors[rank] = threading.Thread(
                target=self._supervise, args=(address, program, earlier), daemon=True
            )
            self._supervisors[rank].start()

    def _supervise(self, address: RankAddress, program: Program, earlier: list[threading.Thread]) -> None:
        for supervisor in earlier:
            supervisor.join()  # until then, the dead ranks' memory is not free
        earlier.clear()
        rank, attempt, shared = address.rank, address.attempt, len(set(self._gpus)) < len(self._gpus)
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
        self.stop(list(self._supervisors))
        deadline = time.monotonic() + _STOP_SECONDS
        for supervisor in self._supervisors.values():
            supervisor.join(max(deadline - time.monotonic(), 0))
        super().close()
