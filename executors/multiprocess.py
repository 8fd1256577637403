"""Ranks as child processes on this host."""

from collections.abc import Sequence

import zmq

from dist_engine.errors import Refusal, counted, quote
from dist_engine.executors.base import Exited, LocalExecutor, Program
from dist_engine.executors.supervisor import Supervisor
from dist_engine.host_memory import free_host_memory

# About what a rank takes before it loads a weight. It checks by itself that there is room for those.
_BYTES_PER_PROCESS = 512 << 20


class ProcessExecutor(LocalExecutor):
    def __init__(self, gpus: Sequence[int | None], spare_gpus: Sequence[int | None] = ()) -> None:
        super().__init__(gpus, spare_gpus)
        self._supervisor = Supervisor(gpus, self.router_socket.post, spare_gpus)

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        try:
            addresses = [self._address(rank, attempt) for rank in ranks]
        except (OSError, zmq.ZMQError) as error:
            self.router_socket.post(Exited(ranks[0], attempt, f"could not be started ({quote(error)})"))
        else:
            self._supervisor.start(addresses, program)

    def stop(self, ranks: Sequence[int]) -> None:
        self._supervisor.stop(ranks)

    def check_size(self, num_ranks: int) -> None:
        if num_ranks > len(self._gpus):
            raise Refusal(
                f"That size has {num_ranks} ranks, and this engine has GPUs for {len(self._gpus)}.",
                "It can use the GPUs that it saw at its start, or those of --device-ids. To grow beyond one host, "
                "start it with --distributed-executor-backend ray.",
            )
        new_ranks = num_ranks - self._supervisor.num_running
        needed = new_ranks * _BYTES_PER_PROCESS
        free = free_host_memory()
        if needed > free:  # the system would kill any process to make room
            raise Refusal(
                f"To start {counted(new_ranks, 'more rank')} takes about {needed / 2**30:.1f} GiB of this host's "
                f"memory, and {free / 2**30:.1f} GiB are free."
            )

    def have_ended(self, ranks: Sequence[int]) -> bool:
        return self._supervisor.have_ended(ranks)

    def frozen_ranks(self) -> list[int]:
        return self._supervisor.frozen_ranks()

    def close(self) -> None:
        self._supervisor.close()
        super().close()
