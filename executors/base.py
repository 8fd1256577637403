"""What every executor does, and the frame in which each runs a rank."""

import pkgutil
import shutil
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

import zmq

from dist_engine.errors import Refusal
from dist_engine.executors.channels import Link, Switchboard, coordinator_address
from dist_engine.protocol import Failed

# A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TEMP_DIR = 60


@dataclass(frozen=True)
class Exited:
    """Posted to the switchboard when a rank ends."""

    rank: int
    how: str


class Executor(ABC):
    def __init__(self) -> None:
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
        self.folder = tempfile.mkdtemp(prefix="dist-engine-", dir=parent)
        self.switchboard = Switchboard(coordinator_address(self.folder))

    @abstractmethod
    def start(self, rank: int, entry: str, payload: bytes, environment: Mapping[str, str]) -> None:
        """Run `entry(link, payload)`, where `entry` is spelled module:function."""

    @abstractmethod
    def stop_ranks(self) -> None:
        """End every rank, and wait for that."""

    def frozen_ranks(self) -> list[int]:
        """The ranks that the system reports as stopped, to name the cause of a stall."""
        return []

    def close(self) -> None:
        self.stop_ranks()
        self.switchboard.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def run_rank(context: zmq.Context, folder: str, rank: int, entry: str, payload: bytes) -> None:
    with suppress(zmq.ContextTerminated), closing(Link(context, folder, rank)) as link:
        try:
            pkgutil.resolve_name(entry)(link, payload)
        except zmq.ContextTerminated:
            raise
        except Refusal as refusal:
            link.send(Failed(str(refusal), refusal=True))
        except Exception:
            link.send(Failed(traceback.format_exc(), refusal=False))
        # Wait to be ended: an exit could overtake the message that explains it.
        while True:
            link.receive()
