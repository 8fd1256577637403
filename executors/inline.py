"""Ranks as threads of the calling program: quick to start, and open to a debugger."""

import threading
from collections.abc import Sequence

import zmq

from dist_engine.errors import Refusal
from dist_engine.executors.base import LocalExecutor, Program, join_all, run_rank

_STOP_SECONDS = 10


class InlineExecutor(LocalExecutor):
    can_restart = False  # a thread cannot be killed

    def __init__(self, gpus: Sequence[int | None]) -> None:
        super().__init__(gpus)
        self._context = zmq.Context()
        self._threads: list[threading.Thread] = []
        # Ending the context raises in every rank's next socket call, and blocks until they have all left.
        self._ending = threading.Thread(target=self._context.term, daemon=True)

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        for rank in ranks:
            arguments = (self._context, self._address(rank, attempt), program)
            thread = threading.Thread(target=run_rank, args=arguments, name=f"rank {rank}", daemon=True)
            self._threads.append(thread)
            thread.start()

    def stop(self, ranks: Sequence[int]) -> None:
        """Ends all the ranks, not only these."""
        if self._ending.ident is None:
            self._ending.start()

    def check_size(self, num_ranks: int) -> None:
        raise Refusal("An engine whose ranks are threads cannot be resized.", "Use --distributed-executor-backend mp.")

    def close(self) -> None:
        self.stop(())
        join_all(self._threads, _STOP_SECONDS)
        super().close()
