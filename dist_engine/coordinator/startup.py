"""Follows ranks that start together, passes values between them, and says who is holding them up."""

from collections.abc import Callable, Sequence
from itertools import chain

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

_Send = Callable[[Sequence[int], ToRank], None]  # one message to each of some ranks


class Startup:
    """One start of some ranks. They pass the checks, wait for `load`, read their weights, and report ready."""

    def __init__(self, ranks: Sequence[int], send: _Send, timeout: float, clock: Callable[[], float]) -> None:
        self.ranks = ranks
        self._send = send
        self._timeout = timeout
        self._clock = clock
        self.progress = dict.fromkeys(ranks, Progress("starting"))
        self.checked: dict[int, Checked] = {}
        self.ready: dict[int, Ready] = {}
        self._loading = False
        self._shares: dict[int, bytes] = {}  # of the ranks that wait in a gather
        self.published: dict[str, bytes] = {}
        self._fetching: dict[str, list[int]] = {}  # the ranks that wait for each key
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
        """Start the timeout anew. It limits the time without progress, and not the whole start."""
        self.deadline = self._clock() + self._timeout

    def load(self) -> None:
        """Let the ranks read their weights, if all have passed the checks and have not been told yet."""
        if self.all_checked and not self._loading:
            self._loading = True
            self._send(self.ranks, LoadWeights())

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
                self._answer_fetches(key)
            case Fetch(key):
                self._fetching.setdefault(key, []).append(rank)
                self._answer_fetches(key)
            case Share(payload):
                self._shares[rank] = payload
                self._answer_gather()

    def _answer_fetches(self, key: str) -> None:
        if key in self.published and key in self._fetching:
            self._send(self._fetching.pop(key), Fetched(self.published[key]))

    def _answer_gather(self) -> None:
        """Once every rank has shared a value, send all of the values to each."""
        if len(self._shares) < len(self.ranks):
            return
        gathered = Gathered([self._shares[rank] for rank in self.ranks])
        self._shares.clear()
        self._send(self.ranks, gathered)

    def laggards(self, frozen: Sequence[int]) -> str:
        """Name the ranks that the others wait for, each with its phase. A frozen rank is the likeliest cause."""
        finished = self.ready if self._loading else self.checked
        waiting = {*self._shares, *chain(*self._fetching.values()), *finished}
        stopped = [rank for rank in self.ranks if rank in frozen]
        busy = [rank for rank in self.ranks if rank not in waiting]
        laggards = stopped or busy or self.ranks
        return ", ".join(f"rank {rank} ({self.progress[rank].phase})" for rank in laggards)
