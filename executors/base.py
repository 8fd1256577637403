"""What every executor does, and the frame in which each runs a rank."""

import pkgutil
import shutil
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import zmq
from msgspec import Struct

from dist_engine.errors import Refusal
from dist_engine.executors.channels import Link, RankAddress, Switchboard
from dist_engine.protocol import Failed

# A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TEMP_DIR = 60


class Program(Struct, frozen=True):
    """Each rank runs `entry(link, payload)`, where `entry` is spelled module:function."""

    entry: str
    payload: bytes


@dataclass(frozen=True)
class Exited:
    """Posted to the switchboard when a rank ends, or cannot be started."""

    rank: int
    attempt: int
    how: str
    refusal: bool = False
    crashed: bool = False  # it ended by itself, and was not killed from outside


class Executor(ABC):
    """`start` and `stop` return at once. A rank's next attempt begins only when its last has ended."""

    switchboard: Switchboard
    can_restart = True
    shares_files = True  # whether the ranks see the files that the front process downloads

    @abstractmethod
    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None: ...

    @abstractmethod
    def stop(self, ranks: Sequence[int]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """End every rank, wait for that, and release everything."""

    def frozen_ranks(self) -> list[int]:
        """The ranks that the system reports as stopped, to name the cause of a stall."""
        return []


class LocalExecutor(Executor):
    """`gpus` has one entry for each rank, which is None on the CPU."""

    def __init__(self, gpus: Sequence[int | None]) -> None:
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
        self._gpus, self._folder = gpus, tempfile.mkdtemp(prefix="dist-engine-", dir=parent)
        self.switchboard = Switchboard(f"ipc://{self._folder}/hub")

    def _address(self, rank: int, attempt: int) -> RankAddress:
        return RankAddress(rank, attempt, self.switchboard.endpoint, self._gpus[rank], folder=self._folder)

    def close(self) -> None:
        self.switchboard.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def run_rank(context: zmq.Context, address: RankAddress, program: Program) -> None:
    with suppress(zmq.ContextTerminated), closing(Link(context, address)) as link:
        try:
            pkgutil.resolve_name(program.entry)(link, program.payload)
        except zmq.ContextTerminated:
            raise
        except Refusal as refusal:
            link.send(Failed(str(refusal), refusal=True))
        except Exception:
            link.send(Failed(traceback.format_exc(), refusal=False))
        # Wait to be ended: an exit could overtake the message that explains it.
        while True:
            link.receive()
