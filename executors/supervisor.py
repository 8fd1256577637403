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

    `gpus` has an entry for each of this host's ranks, and `spare_gpus` for each that a resize can add.
    """

    def __init__(
        self, gpus: Sequence[int | None], on_exit: Callable[[Exited], None], spare_gpus: Sequence[int | None] = ()
    ) -> None:
        self._ranks_at_start = len(gpus)
        all_gpus = [*gpus, *spare_gpus]
        self._shares_gpus = len(set(all_gpus)) < len(all_gpus)
        self._on_exit = on_exit
        self._lock = threading.Lock()
        self._wanted: dict[int, RankAddress] = {}  # the start that each rank should be running
        self._processes: dict[int, RankProcess] = {}
        self._threads: dict[int, threading.Thread] = {}

    @property
    def num_running(self) -> int:
        """The number of ranks that were started and not stopped."""
        return len(self._wanted)

    def start(self, addresses: Sequence[RankAddress], program: Program) -> None:
        earlier = [self._threads[address.rank] for address in addresses if address.rank in self._threads]
        self._wanted |= {address.rank: address for address in addresses}
        for address in addresses:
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
                ranks_on_host = max(self._ranks_at_start, self.num_running)
                environment = default_environment(address, ranks_on_host, self._shares_gpus) | dict(os.environ)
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

    def have_ended(self, ranks: Iterable[int]) -> bool:
        return not any(self._threads[rank].is_alive() for rank in ranks if rank in self._threads)

    def frozen_ranks(self) -> list[int]:
        with self._lock:
            return [rank for rank, process in self._processes.items() if process.is_frozen()]

    def close(self) -> None:
        """End every rank, and wait for that."""
        self.stop(list(self._threads))
        join_all(self._threads.values(), _STOP_SECONDS)
