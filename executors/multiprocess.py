"""Ranks as child processes on this host."""

from collections.abc import Sequence

import zmq

from dist_engine.errors import quote
from dist_engine.executors.base import Exited, LocalExecutor, Program
from dist_engine.executors.supervisor import Supervisor


class ProcessExecutor(LocalExecutor):
    def __init__(self, gpus: Sequence[int | None]) -> None:
        super().__init__(gpus)
        self._supervisor = Supervisor(gpus, self.router_socket.post)

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        try:
            addresses = [self._address(rank, attempt) for rank in ranks]
        except (OSError, zmq.ZMQError) as error:
            self.router_socket.post(Exited(ranks[0], attempt, f"could not be started ({quote(error)})"))
        else:
            self._supervisor.start(addresses, program)

    def stop(self, ranks: Sequence[int]) -> None:
        self._supervisor.stop(ranks)

    def frozen_ranks(self) -> list[int]:
        return self._supervisor.frozen_ranks()

    def close(self) -> None:
        self._supervisor.close()
        super().close()
