"""Commands that every rank of every replica runs, and the wait for their acknowledgements."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.replicas import Replica
from dist_engine.protocol import Call, Command


class _OpenCall(NamedTuple):
    waiting_for: set[Replica]
    on_done: Callable[[], None]


class OpenCalls:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._ids = itertools.count()
        self._open: dict[int, _OpenCall] = {}

    def start(self, command: Command, on_done: Callable[[], None]) -> None:
        """Send a command to the replicas that are ready. `on_done` is called once each has run it, or has died."""
        call_id = next(self._ids)
        ready = {replica for replica in self._fleet.replicas if replica.state == "ready"}
        self._open[call_id] = _OpenCall(ready, on_done)
        for replica in ready:
            self._fleet.send(replica.leader, Call(call_id, command))
        self.stop_waiting(call_id, [])

    def stop_waiting(self, call_id: int, replicas: Iterable[Replica]) -> None:
        call = self._open.get(call_id)
        if call is None:
            return
        call.waiting_for.difference_update(replicas)
        if not call.waiting_for:
            del self._open[call_id]
            call.on_done()

    def on_lost(self, replicas: list[Replica]) -> None:
        """These replicas have died, and will acknowledge nothing."""
        for call_id in list(self._open):
            self.stop_waiting(call_id, replicas)
