"""What a decode server's store asks a prefill server's on the side channel. An answer has its question's number."""

from typing import NamedTuple, Self

from msgspec import Struct

from dist_engine.store.entries import EntryForm
from dist_engine.store.peer.nixl_messages import Started


class ShardAddress(NamedTuple):
    """Where one host keeps its shard of a replica's entries. A ticket has it as text."""

    endpoint: str  # of the store's side channel
    shard: str  # a random name, so that a store which has restarted does not pass for the old one

    @classmethod
    def parse(cls, text: str) -> Self:
        endpoint, _, shard = text.rpartition("/")
        return cls(endpoint, shard)

    def __str__(self) -> str:
        return f"{self.endpoint}/{self.shard}"


class Find(Struct, tag=True):
    """Which of a request's pages does a shard have? `Found` answers it."""

    shard: str
    keys: list[bytes]


class Borrow(Struct, tag=True):
    """Pin these entries for a read. `Lent` answers it."""

    shard: str
    group: int
    keys: list[bytes]


class GiveBack(Struct, tag=True):
    """Ends a loan before it expires. It has no answer."""

    loan: int


class Found(Struct, tag=True):
    """Both lists are by cache group."""

    forms: list[EntryForm]
    present: list[bytes]  # a bool for each page


class Lent(Struct, tag=True):
    loan: int
    agent: Started
    offsets: list[int]  # of each entry in the memory
    checksums: list[bytes]


class Declined(Struct, tag=True):
    reason: str


class Question(Struct):
    number: int
    content: Find | Borrow | GiveBack


class Answer(Struct):
    number: int
    content: Found | Lent | Declined
