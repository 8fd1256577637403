"""A leader's connections to the stores of its replica's hosts, and its wait for the ranks' copies.

Nothing here blocks the step loop. Each wait has a callback, which `poll` calls with the outcome.
"""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import zmq
from msgspec import msgpack

from dist_engine.cache.keys import PrefixKeys
from dist_engine.config.store import Tier
from dist_engine.protocol import TierUsage
from dist_engine.step import Copied
from dist_engine.store.messages import Answer, Changed, Filling, Question, Release, Subscribe, ToLeader, ToStore, Usage

log = logging.getLogger("dist_engine")

# A store answers in milliseconds. One that takes this long is left alone until it is heard from again.
ANSWER_SECONDS = 5.0

# Gets each host's answer, or None if any host's is late.
OnAnswers = Callable[[list[Any] | None], None]


class CopiedRange(NamedTuple):
    """Consecutive blocks of a request, among which are all that a save or a load was for."""

    keys: PrefixKeys
    page_keys: PrefixKeys
    blocks: range


@dataclass(slots=True)
class _OpenQuestion:
    on_answers: OnAnswers
    deadline: float
    answers: dict[int, Answer] = field(default_factory=dict)  # by host
    is_filling: bool = False


@dataclass(slots=True)
class _OpenCopy:
    on_end: Callable[[bool], None]  # gets whether every rank's copy succeeded
    missing_ranks: int
    has_failed: bool = False


class StoreClient:
    """`stores` has a socket for each host. `inbox` gets a `Copied` from each of `num_ranks` ranks for each copy."""

    def __init__(self, stores: list[zmq.Socket], inbox: zmq.Socket, num_ranks: int, entry_bytes: list[int]) -> None:
        self.entry_bytes = entry_bytes  # of each cache group's whole entries
        self.peer_addresses: list[str] = []  # at which another server reaches the stores
        self._stores = stores
        self._inbox = inbox
        self._num_ranks = num_ranks
        self._poller = zmq.Poller()
        for socket in (*stores, inbox):
            self._poller.register(socket, zmq.POLLIN)
        self._decoder = msgpack.Decoder(ToLeader)
        self._numbers = itertools.count()
        self._questions: dict[int, _OpenQuestion] = {}
        self._copies: dict[int, _OpenCopy] = {}
        self._silent_hosts: set[int] = set()
        self._usages: dict[int, Usage] = {}  # by host
        self._on_change: Callable[[int, Changed], None] | None = None
        self._copied: list[CopiedRange] = []

    @property
    def is_responsive(self) -> bool:
        return not self._silent_hosts

    @property
    def is_waiting(self) -> bool:
        return bool(self._questions or self._copies)

    @property
    def num_holds(self) -> int:
        """This replica's pins and reservations, as the stores last reported them."""
        return sum(usage.num_holds for usage in self._usages.values())

    @property
    def usage(self) -> dict[Tier, TierUsage]:
        """Each tier's, over the replica's hosts."""
        totals: dict[Tier, TierUsage] = {}
        for usage in self._usages.values():
            for tier, (used_bytes, max_bytes) in usage.tiers.items():
                total = totals.get(tier, TierUsage(0, 0))
                totals[tier] = TierUsage(total.used_bytes + used_bytes, total.max_bytes + max_bytes)
        return totals

    @property
    def read_failures(self) -> Counter[Tier]:
        return sum((Counter(usage.failures) for usage in self._usages.values()), Counter())

    def next_number(self) -> int:
        return next(self._numbers)

    def ask(self, question: Question, on_answers: OnAnswers) -> None:
        self._questions[question.number] = _OpenQuestion(on_answers, time.monotonic() + ANSWER_SECONDS)
        self._tell(question)

    def is_filling(self, number: int) -> bool:
        """Whether an open `Pin` waits for a lower tier."""
        return self._questions[number].is_filling

    def release(self, number: int) -> None:
        """Give up what a question holds or will hold. Its callback is not called any more."""
        self._questions.pop(number, None)
        self._tell(Release(number))

    def subscribe(self, on_change: Callable[[int, Changed], None]) -> None:
        """For KV events: report each change with its host, and keep what is noted as copied until it is taken."""
        self._on_change = on_change
        self._tell(Subscribe())

    @property
    def is_subscribed(self) -> bool:
        return self._on_change is not None

    def note_copied(self, copied: CopiedRange) -> None:
        if self.is_subscribed and copied.blocks:
            self._copied.append(copied)

    def take_copied(self) -> list[CopiedRange]:
        copied = self._copied
        self._copied = []
        return copied

    def await_copy(self, number: int, on_end: Callable[[bool], None]) -> None:
        """This wait has no deadline, since a rank that has not answered may still be copying."""
        self._copies[number] = _OpenCopy(on_end, self._num_ranks)

    def _tell(self, message: ToStore) -> None:
        data = msgpack.encode(message)
        for store in self._stores:
            with suppress(zmq.Again):  # it has ended, which a question's deadline shows
                store.send(data, zmq.DONTWAIT)

    def poll(self, timeout: float = 0) -> None:
        """Wait up to `timeout` seconds for a message. Then handle all that have come, and the deadlines."""
        readable = self._poller.poll(round(timeout * 1000))
        while readable:
            for socket, _ in readable:
                if socket is self._inbox:
                    self._on_copied(msgpack.decode(socket.recv(), type=Copied))
                else:
                    self._on_message(self._stores.index(socket), self._decoder.decode(socket.recv()))
            readable = self._poller.poll(0)
        if self._questions:
            self._expire_questions()

    def _on_copied(self, copied: Copied) -> None:
        copy = self._copies[copied.number]
        copy.missing_ranks -= 1
        copy.has_failed |= copied.has_failed
        if copy.missing_ranks == 0:
            del self._copies[copied.number]
            copy.on_end(not copy.has_failed)

    def _on_message(self, host: int, message: ToLeader) -> None:
        self._silent_hosts.discard(host)
        match message:
            case Usage():
                self._usages[host] = message
            case Changed():
                assert self._on_change
                self._on_change(host, message)
            case Filling(number, seconds):
                question = self._questions.get(number)
                if question:
                    question.is_filling = True
                    question.deadline = max(question.deadline, time.monotonic() + seconds + ANSWER_SECONDS)
            case _:
                self._on_answer(host, message)

    def _on_answer(self, host: int, answer: Answer) -> None:
        question = self._questions.get(answer.number)
        if question is None:  # it was released, or is late
            return
        question.answers[host] = answer
        if len(question.answers) == len(self._stores):
            del self._questions[answer.number]
            question.on_answers([question.answers[host] for host in range(len(self._stores))])

    def _expire_questions(self) -> None:
        now = time.monotonic()
        for number in [number for number, question in self._questions.items() if question.deadline < now]:
            question = self._questions[number]
            if self.is_responsive:
                log.warning("A host's store does not answer. Until it does, what the GPU's cache lacks is computed")
            self._silent_hosts |= set(range(len(self._stores))) - question.answers.keys()
            self.release(number)
            question.on_answers(None)
