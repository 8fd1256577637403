"""What a store and its NIXL process say to each other. Each message is a line of JSON."""

from msgspec import Struct, json


class Setup(Struct, tag=True):
    """The store's first message. The descriptors name memory files that the process has inherited."""

    backends: list[str]
    lent_descriptor: int | None  # the store's memory, if peers may read it
    staging_descriptor: int | None  # where reads arrive, if this store reads from peers


class Read(Struct, tag=True):
    """Read pieces of one size from a peer, and put them one after another in the staging area."""

    read_id: int
    metadata: bytes  # of the peer's agent
    addresses: list[int]  # in the peer's NIXL process
    piece_bytes: int
    staging_offset: int
    timeout: float  # seconds


class Started(Struct, tag=True):
    """All that a peer needs to read the store's memory."""

    metadata: bytes
    base_address: int


class NotStarted(Struct, tag=True):
    reason: str


class Finished(Struct, tag=True):
    read_id: int
    error: str | None = None


def as_line(message: Struct) -> bytes:
    return json.encode(message) + b"\n"
