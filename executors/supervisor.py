"""Starts, watches and ends the rank processes of one host."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from dist_engine.errors import quote
from dist_engine.executors.base import Exited, Program
from dist_engine.executors.channels import RankAddress
from dist_engine.executors.process import RankProcess, defaults_for

_STOP_SECONDS = 30


class Supervisor:
    """`gpus` has an entry for each of this host's ranks. `on_exit` is called on another thread."""

    def __init__(self, gpus: Sequence[int | None], on_exit: Callable[[Exited], None]) -> None:
        self._gpus, self._on_exit = gpus, on_exit
        self._lock = threading.Lock()
        self._wanted: dict[int, RankAddress] = {}  # the start that each rank should be running
        self._processes: dict[int, RankProcess] = {}
        self._threads: dict[int, threading.Thread] = {}

    def start(self, addresses: Sequence[RankAddress], program: Program) -> None:
        earlier = [self._threads[each.rank] for each in addresses if each.rank in self._threads]
        for address in addresses:
            self._wanted[address.rank] = address
            thread = threading.Thread(target=self._supervise, args=(address, program, earlier), daemon=True)
            self._threads[address.rank] = thread
            thread.start()

    def _supervise(self, address: RankAddress, program: Program, earlier: list[threading.Thread]) -> None:
        for thread in earlier:
            thread.join()  # until then, the dead ranks' memory is not free
        earlier.clear()
        shared = len(set(self._gpus)) < len(self._gpus)
        try:
            with self._lock:
                if self._wanted.get(address.rank) is not address:
                    return
                environment = defaults_for(address, len(self._gpus), shared) | dict(os.environ)
                process = self._processes[address.rank] = RankProcess(address, program, environment)
            how, crashed = process.wait()
        except OSError as error:
            how, crashed = f"could not be started ({quote(error)})", False
        self._on_exit(Exited(address.rank, address.attempt, how, crashed=crashed))

    def stop(self, ranks: Iterable[int]) -> None:
        with self._lock:
            for rank in ranks:
                self._wanted.pop(rank, None)
                if process := self._processes.pop(rank, None):
                    process.kill()

    def frozen_ranks(self) -> list[int]:
        with self._lock:
            return [rank for rank, process in self._processes.items() if process.is_frozen()]

    def close(self) -> None:
        """End every rank, and wait for that."""
        self.stop(list(self._threads))
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads.values():
            thread.join(max(deadline - time.monotonic(), 0))
