"""What a host's store and the ranks say to each other.

A leader numbers its questions, and each reply has its question's number. What `Pin` and `Reserve` hold stays held
until `Release` or `Commit` names that number, or until the replica's ranks on the host have all ended.
"""

from typing import Literal

from msgspec import Struct

from dist_engine.config.store import Tier
from dist_engine.config.transfer import TransferConfig
from dist_engine.executors.channels import RankAddress
from dist_engine.protocol import TierUsage
from dist_engine.store.entries import EntryForm

NO_OFFSET = -1


class StoreSetup(Struct, kw_only=True):
    """What a store's process starts with. The sizes are this host's."""

    address: RankAddress  # of the rank that starts it
    listener: int  # the file descriptor of the socket that ranks attach to
    memory_bytes: int
    slab_bytes: int
    disk_folder: str | None
    disk_bytes: int
    transfer: TransferConfig | None = None
    side_channel: str = ""  # where it listens for decode servers
    largest_entry_bytes: int = 0  # under any layout, and so at any peer


class Attach(Struct):
    """A rank's one message. `Attached` answers it, with the memory's file descriptor, or else a refusal's text."""

    session: str  # names one start of one replica
    forms: list[EntryForm]
    address: RankAddress


class Attached(Struct):
    endpoint: str  # for the replica's leader
    memory_bytes: int
    pid: int
    peer_address: str | None = None  # at which a decode server finds this replica's entries on this host


# From a leader to a store.


class Pin(Struct, tag=True):
    """Find the longest hit among these pages, and hold it in memory. `Pinned` answers it, after any `Filling`."""

    number: int
    keys: list[bytes]
    peer: list[str] = []  # the addresses of another server's stores, which should have the pages


class Reserve(Struct, tag=True):
    """Hold room for those of these entries that the store lacks. `Reserved` answers it."""

    number: int
    keys: list[list[bytes]]  # by cache group
    replaced: list[list[bytes]]  # by cache group: the entries to drop once these are committed


class Commit(Struct, tag=True):
    """Every rank has written its part of what was reserved, which may now be hit. `Finished` answers it."""

    number: int


class Release(Struct, tag=True):
    number: int


class Clear(Struct, tag=True):
    """Drop every entry of every tier. `Finished` answers it."""

    number: int


class Flush(Struct, tag=True):
    """`Finished` answers it once the disk has what is committed."""

    number: int


class Locate(Struct, tag=True):
    """Asks which tiers have these pages. `Located` answers it."""

    number: int
    keys: list[bytes]


class Subscribe(Struct, tag=True):
    """Asks for `Changed` from now on."""


# From a store to a leader.


class Filling(Struct, tag=True):
    """The answer to a `Pin` comes once a lower tier has been read, which can take up to so long."""

    number: int
    seconds: float


class Pinned(Struct, tag=True):
    number: int
    hit: int  # in pages
    match: int  # the longest prefix that others have shared, which can lack a recurrent state
    offsets: list[bytes]  # by cache group, int64: where each of the hit's `needed_pages` is in the memory
    reach: dict[Tier, int]  # how long the hit was after each tier that was tried


class Reserved(Struct, tag=True):
    number: int
    offsets: list[bytes]  # by cache group, int64. An entry that is there already or finds no room has `NO_OFFSET`.


class Located(Struct, tag=True):
    number: int
    tiers: dict[Tier, list[bytes]]  # by cache group, bool: whether the tier has each page


class Finished(Struct, tag=True):
    number: int


class Usage(Struct, tag=True):
    """It is sent when it changes."""

    tiers: dict[Tier, TierUsage]
    failures: dict[Tier, int]  # of the reads for this leader's pins
    num_holds: int  # this leader's pins and reservations, and the store's loans to peers


class Changed(Struct, tag=True):
    """Entries have left a tier, or have reached the disk."""

    tier: Tier
    change: Literal["added", "removed"]
    group: int
    keys: list[bytes]


Question = Pin | Reserve | Commit | Clear | Flush | Locate
ToStore = Question | Release | Subscribe
Answer = Pinned | Reserved | Located | Finished
ToLeader = Answer | Filling | Usage | Changed
