"""Commands that every rank of every replica runs, and the wait for their acknowledgements."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.operations import Operation
from dist_engine.coordinator.replicas import Replica, RestartGroup
from dist_engine.errors import EngineError, EngineFailure, InvalidRequest
from dist_engine.protocol import Call, Command, Done, RankReply

Replies = dict[int, RankReply]  # by rank


class _OpenCall(NamedTuple):
    waiting_for: set[Replica]
    on_done: Callable[[], None]
    answers: dict[Replica, Done]


class OpenCalls:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._ids = itertools.count()
        self._open: dict[int, _OpenCall] = {}

    def start(self, command: Command, on_done: Callable[[], None]) -> None:
        """Send a command to the replicas that are ready. `on_done` is called once each has run it, or has died."""
        self._start(self._fleet.replicas, command, on_done)

    def _start(self, replicas: Iterable[Replica], command: Command, on_done: Callable[[], None]) -> _OpenCall:
        call_id = next(self._ids)
        ready = {replica for replica in replicas if replica.state == "ready"}
        call = self._open[call_id] = _OpenCall(ready, on_done, {})
        self._fleet.send_to_all([replica.leader for replica in ready], Call(call_id, command))
        self.stop_waiting(call_id, [])
        return call

    def ask(self, groups: list[RestartGroup], command: Command) -> Operation[dict[RestartGroup, Replies | EngineError]]:
        """Return each group's replies, or an `InvalidRequest` if it refused, or an `EngineFailure` if it died."""
        attempts = {group: group.replicas[0].attempt for group in groups}
        call = self._start([replica for group in groups for replica in group.replicas], command, lambda: None)
        while call.waiting_for:
            yield
        return {group: _outcome(group, attempts[group], call) for group in groups}

    def ask_one(self, group: RestartGroup, command: Command) -> Operation[Replies]:
        outcome = (yield from self.ask([group], command))[group]
        if isinstance(outcome, EngineError):
            raise outcome
        return outcome

    def on_done(self, replica: Replica, done: Done) -> None:
        if done.call_id in self._open:
            self._open[done.call_id].answers[replica] = done
            self.stop_waiting(done.call_id, [replica])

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


def _outcome(group: RestartGroup, attempt: int, call: _OpenCall) -> Replies | EngineError:
    if group.replicas[0].attempt != attempt or not all(replica in call.answers for replica in group.replicas):
        return EngineFailure(f"{group.name} has died.")
    replies = {rank: reply for replica in group.replicas for rank, reply in call.answers[replica].replies.items()}
    errors = [reply.error for _, reply in sorted(replies.items()) if reply.error is not None]
    return InvalidRequest(errors[0]) if errors else replies
