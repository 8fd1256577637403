"""What every executor does, and the frame in which each runs a rank."""

import os
import pkgutil
import shutil
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import zmq
from msgspec import Struct

from dist_engine.executors.channels import RankAddress, RankSockets, RouterSocket

# A Unix socket's whole path must fit in about 100 bytes.
_MAX_TEMP_DIR_LENGTH = 60


class Program(Struct, frozen=True):
    """Each rank runs `entry(sockets, payload)`, where `entry` is spelled module:function."""

    entry: str
    payload: bytes


@dataclass(frozen=True)
class Exited:
    """Posted to the router socket when a rank ends, or cannot be started."""

    rank: int
    attempt: int
    how: str  # completes "Rank 3 ..."
    refusal: bool = False  # `how` is a whole message for the user instead
    crashed: bool = False  # it ended by itself, and was not killed from outside


class Executor(ABC):
    """Runs ranks somewhere, and reports their exits to `router_socket`.

    `start` and `stop` return at once. A rank's next attempt begins only when its last has ended.
    """

    router_socket: RouterSocket
    can_restart = True
    shares_files = True  # whether the ranks see the files that the front process downloads

    @abstractmethod
    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None: ...

    @abstractmethod
    def stop(self, ranks: Sequence[int]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """End every rank, wait for that, and release everything."""

    def check_size(self, num_ranks: int) -> None:  # noqa: B027 - by default any size will do
        """Raise `Refusal` if it is known already that the engine cannot be resized to so many ranks."""

    def have_ended(self, ranks: Sequence[int]) -> bool:
        """Whether these stopped ranks have given up their devices, as far as that is known."""
        return True

    def unplaced_ranks(self) -> set[int]:
        """The ranks that have no host to run on now."""
        return set()

    def frozen_ranks(self) -> list[int]:
        """The ranks that the system reports as stopped, to name the cause of a stall."""
        return []


class LocalExecutor(Executor):
    """Ranks on this host, which talk over Unix sockets.

    `gpus` has an entry for each rank, which is None on the CPU. `spare_gpus` has one for each that a resize can add.
    """

    def __init__(self, gpus: Sequence[int | None], spare_gpus: Sequence[int | None] = ()) -> None:
        self._gpus = [*gpus, *spare_gpus]
        self._ranks_at_start = len(gpus)
        self._folders = [_socket_folder()]  # the last is the one in use
        self.router_socket = RouterSocket(f"ipc://{self._folders[-1]}/hub")

    def _address(self, rank: int, attempt: int) -> RankAddress:
        """A new start's address. It may have to move the router socket, so call it on that socket's thread."""
        if not os.path.exists(self.router_socket.endpoint.removeprefix("ipc://")):  # as after a sweep of /tmp
            # Under a new name, since another user could have taken the old one.
            self._folders.append(_socket_folder())
            self.router_socket.listen(f"ipc://{self._folders[-1]}/hub")
        return RankAddress(
            rank,
            attempt,
            self.router_socket.endpoint,
            self._gpus[rank],
            folder=self._folders[-1],
            host=self.router_socket.engine_id,
            ranks_on_host=self._ranks_at_start,  # so that a resize leaves the store's size as it is
        )

    def close(self) -> None:
        self.router_socket.close()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)


def _socket_folder() -> str:
    parent = tempfile.gettempdir()
    usable = parent.isascii() and len(parent) <= _MAX_TEMP_DIR_LENGTH and os.path.isdir(parent)
    return tempfile.mkdtemp(prefix="dist-engine-", dir=parent if usable else "/tmp")


def join_all(threads: Iterable[threading.Thread], timeout: float) -> None:
    """Wait for the threads to end, for up to `timeout` seconds in all."""
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def run_rank(context: zmq.Context, address: RankAddress, program: Program) -> None:
    with suppress(zmq.ContextTerminated), closing(RankSockets(context, address)) as sockets:
        entry = pkgutil.resolve_name(program.entry)
        entry(sockets, program.payload)
