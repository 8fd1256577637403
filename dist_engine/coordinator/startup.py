"""Follows ranks that start together, passes values between them, and says who is holding them up."""

import time
from collections.abc import Callable, Sequence

from dist_engine.protocol import (
    Checked,
    Fetch,
    Fetched,
    Gathered,
    LoadWeights,
    Progress,
    Publish,
    Ready,
    Share,
    StartupMessage,
    ToRank,
)


class Startup:
    def __init__(self, ranks: Sequence[int], send: Callable[[int, ToRank], None], timeout: float) -> None:
        self.ranks = ranks
        self._send = send
        self._timeout = timeout
        self.progress = dict.fromkeys(ranks, Progress("starting"))
        self.checked: dict[int, Checked] = {}
        self.ready: dict[int, Ready] = {}
        self._loading = False
        self._shares: dict[int, bytes] = {}
        self.published: dict[str, bytes] = {}
        self._fetching: dict[int, str] = {}
        self.extend_deadline()

    @property
    def all_checked(self) -> bool:
        return len(self.checked) == len(self.ranks)

    @property
    def all_ready(self) -> bool:
        return len(self.ready) == len(self.ranks)

    @property
    def shown_progress(self) -> Progress:
        """The first rank's, which stands for all in the progress bar."""
        return self.progress[self.ranks[0]]

    @property
    def first_ready(self) -> Ready:
        """The first rank's report. Ranks that start together have caches of one size."""
        return self.ready[self.ranks[0]]

    def extend_deadline(self) -> None:
        self.deadline = time.monotonic() + self._timeout

    def load(self) -> None:
        """Let the ranks read their weights, if all have passed the checks and have not been told yet."""
        if self.all_checked and not self._loading:
            self._loading = True
            for rank in self.ranks:
                self._send(rank, LoadWeights())

    def begin_probe(self) -> None:
        self.extend_deadline()
        self.progress = dict.fromkeys(self.ranks, Progress("running a first step"))

    def handle(self, rank: int, message: StartupMessage) -> None:
        self.extend_deadline()
        match message:
            case Progress():
                self.progress[rank] = message
            case Checked():
                self.checked[rank] = message
            case Ready():
                self.ready[rank] = message
            case Publish(key, value):
                self.published[key] = value
            case Fetch(key):
                self._fetching[rank] = key
            case Share(payload):
                self._shares[rank] = payload
        for each in [each for each, key in self._fetching.items() if key in self.published]:
            self._send(each, Fetched(self.published[self._fetching.pop(each)]))
        if len(self._shares) == len(self.ranks):
            gathered = Gathered([self._shares.pop(each) for each in self.ranks])
            for each in self.ranks:
                self._send(each, gathered)

    def laggards(self, frozen: Sequence[int]) -> str:
        """The ranks that the others wait for, each with its phase."""
        waiting = {*self._shares, *self._fetching, *(self.ready if self._loading else self.checked)}
        late = [rank for rank in self.ranks if rank in frozen] or [rank for rank in self.ranks if rank not in waiting]
        return ", ".join(f"rank {rank} ({self.progress[rank].phase})" for rank in late or self.ranks)
