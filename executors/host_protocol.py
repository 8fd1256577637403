"""What the head and the agent of a `--headless` host say to each other, and the socket that they say it on."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import zmq
from msgspec import Struct
from zmq.utils import z85

from dist_engine.config.hosts import SECRET
from dist_engine.errors import Refusal
from dist_engine.executors.base import Exited, Program
from dist_engine.executors.channels import Keys, RankAddress, open_socket

# A connection is closed once its other end has been silent this long.
SILENT_SECONDS = 10.0
POLL_MILLISECONDS = 100
_HEARTBEAT_MILLISECONDS = 500


def cluster_keys() -> Keys:
    """The key pair that every host derives from the shared secret."""
    secret = os.environ.get(SECRET, "").strip()  # one that is read from a file ends in a line break
    if not secret:
        raise Refusal(
            f"Hosts need a shared secret to join each other, and {SECRET} is not set.",
            "Set it to the same value on every host. To make one: openssl rand -hex 32",
        )
    # A recorded handshake lets anyone test guesses, so each guess is made costly.
    key = hashlib.scrypt(os.fsencode(secret), salt=b"dist-engine cluster", n=2**14, r=8, p=1, dklen=32)
    private = z85.encode(key)
    return zmq.curve_public(private), private


def open_host_socket(context: zmq.Context, kind: int, endpoint: str, keys: Keys) -> zmq.Socket:
    """A socket with a heartbeat. ZeroMQ's own thread keeps it, so a busy interpreter is not taken for a lost host."""
    opened = open_socket(context, kind, endpoint, keys, server=kind == zmq.ROUTER)
    opened.heartbeat_ivl = _HEARTBEAT_MILLISECONDS
    opened.heartbeat_timeout = round(SILENT_SECONDS * 1000)
    return opened


@contextmanager
def monitored(watched: zmq.Socket, events: int) -> Iterator[zmq.Socket]:
    with watched.get_monitor_socket(events) as monitor:
        try:
            yield monitor
        finally:
            watched.disable_monitor()  # an event that nothing receives would block ZeroMQ's thread for good


class Host(Struct, frozen=True, tag=True):
    """A host and its ranks. It is an agent's first message."""

    name: str
    ip: str
    first_rank: int
    gpus: list[int | None]  # one for each of its ranks
    facts: dict[str, str]  # on which all the hosts that state them must agree, such as the version

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + len(self.gpus))

    def runs_any(self, ranks: Iterable[int]) -> bool:
        return not set(self.ranks).isdisjoint(ranks)

    def __str__(self) -> str:
        return f"{self.name} ({self.ip})"


class Ended(Struct, tag=True):
    """One of the host's ranks has exited."""

    exited: Exited


class Frozen(Struct, tag=True):
    """The host's ranks that the system reports as stopped. It is sent when they change."""

    ranks: list[int]


class Admitted(Struct, tag=True):
    pass


class Refused(Struct, tag=True):
    """The head does not admit the host. Every version must be able to read this."""

    reason: str


class StartRanks(Struct, tag=True):
    addresses: list[RankAddress]
    program: Program


class StopRanks(Struct, tag=True):
    """The head also sends this with no ranks, to find out whether the connection is open."""

    ranks: list[int]


class Shutdown(Struct, tag=True):
    pass


ToHead = Host | Ended | Frozen
ToAgent = Admitted | Refused | StartRanks | StopRanks | Shutdown


def name_ranks(ranks: range) -> str:
    return f"ranks {ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else f"rank {ranks[0]}"
