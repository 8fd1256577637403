"""Starts, watches and ends the rank processes of one host."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence

from dist_engine.errors import quote
from dist_engine.executors.base import Exited, Program, join_all
from dist_engine.executors.channels import RankAddress
from dist_engine.executors.process import ProcessExit, RankProcess, default_environment

_STOP_SECONDS = 30


class Supervisor:
    """Gives each rank a thread that starts its process, waits for it, and calls `on_exit`.

    `gpus` has an entry for each of this host's ranks.
    """

    def __init__(self, gpus: Sequence[int | None], on_exit: Callable[[Exited], None]) -> None:
        self._num_ranks = len(gpus)
        self._shares_gpus = len(set(gpus)) < len(gpus)
        self._on_exit = on_exit
        self._lock = threading.Lock()
        self._wanted: dict[int, RankAddress] = {}  # the start that each rank should be running
        self._processes: dict[int, RankProcess] = {}
        self._threads: dict[int, threading.Thread] = {}

    def start(self, addresses: Sequence[RankAddress], program: Program) -> None:
        earlier = [self._threads[address.rank] for address in addresses if address.rank in self._threads]
        for address in addresses:
            self._wanted[address.rank] = address
            thread = threading.Thread(target=self._supervise, args=(address, program, earlier), daemon=True)
            self._threads[address.rank] = thread
            thread.start()

    def _supervise(self, address: RankAddress, program: Program, earlier: list[threading.Thread]) -> None:
        for thread in earlier:
            thread.join()  # until then, the dead ranks' memory is not free
        earlier.clear()  # or each restart would keep the threads of all earlier ones alive
        try:
            with self._lock:
                if self._wanted.get(address.rank) is not address:  # it was stopped meanwhile
                    return
                environment = default_environment(address, self._num_ranks, self._shares_gpus) | dict(os.environ)
                process = RankProcess(address, program, environment)
                self._processes[address.rank] = process
            ended = process.wait()
        except OSError as error:
            ended = ProcessExit(f"could not be started ({quote(error)})", crashed=False)
        self._on_exit(Exited(address.rank, address.attempt, ended.how, crashed=ended.crashed))

    def stop(self, ranks: Iterable[int]) -> None:
        with self._lock:
            for rank in ranks:
                self._wanted.pop(rank, None)
                process = self._processes.pop(rank, None)
                if process:
                    process.kill()

    def frozen_ranks(self) -> list[int]:
        with self._lock:
            return [rank for rank, process in self._processes.items() if process.is_frozen()]

    def close(self) -> None:
        """End every rank, and wait for that."""
        self.stop(list(self._threads))
        join_all(self._threads.values(), _STOP_SECONDS)
