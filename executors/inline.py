"""Ranks as threads of the calling program: quick to start, and open to a debugger."""

import threading
import time
from collections.abc import Mapping

import zmq

from dist_engine.executors.base import Executor, run_rank

_STOP_SECONDS = 10


class InlineExecutor(Executor):
    def __init__(self) -> None:
        super().__init__()
        self._context = zmq.Context()
        self._threads: list[threading.Thread] = []

    def start(self, rank: int, entry: str, payload: bytes, environment: Mapping[str, str]) -> None:
        arguments = (self._context, self.folder, rank, entry, payload)
        self._threads.append(threading.Thread(target=run_rank, args=arguments, name=f"rank {rank}", daemon=True))
        self._threads[-1].start()

    def stop_ranks(self) -> None:
        # Ending the context raises in every rank's next socket call. It blocks until they have all left.
        threading.Thread(target=self._context.term, daemon=True).start()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
