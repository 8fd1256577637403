"""Follows ranks that start together, and says who is holding them up."""

import time
from collections.abc import Sequence

from dist_engine.executors.channels import Switchboard
from dist_engine.protocol import Checked, Gathered, Progress, Ready, Share


class Startup:
    def __init__(self, ranks: Sequence[int], switchboard: Switchboard, timeout: float) -> None:
        self.ranks, self._switchboard, self._timeout = ranks, switchboard, timeout
        self.progress = dict.fromkeys(ranks, Progress("starting"))
        self.checked: dict[int, Checked] = {}
        self.ready: dict[int, Ready] = {}
        self._shares: dict[int, bytes] = {}
        self.extend_deadline()

    def extend_deadline(self) -> None:
        self.deadline = time.monotonic() + self._timeout

    def handle(self, rank: int, message: Progress | Share | Checked | Ready) -> None:
        self.extend_deadline()
        match message:
            case Progress():
                self.progress[rank] = message
            case Checked():
                self.checked[rank] = message
            case Ready():
                self.ready[rank] = message
            case Share(payload):
                self._shares[rank] = payload
                if len(self._shares) == len(self.ranks):
                    gathered = Gathered([self._shares.pop(each) for each in self.ranks])
                    for each in self.ranks:
                        self._switchboard.send(each, gathered)

    def laggards(self, frozen: Sequence[int]) -> str:
        """The ranks that the others wait for, each with its phase."""
        done = self.ready if len(self.checked) == len(self.ranks) else self.checked
        late = [rank for rank in self.ranks if rank not in self._shares and rank not in done]
        late = [rank for rank in self.ranks if rank in frozen] or late
        return ", ".join(f"rank {rank} ({self.progress[rank].phase})" for rank in late)
