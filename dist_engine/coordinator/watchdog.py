"""Measures how long a replica has kept the coordinator waiting. Nothing that a client does resets this."""


class Watchdog:
    """Times two silences: of a rank that has been pinged, and of a replica that has requests and finishes no step.

    A pong shows only that a rank's loop turns, so it ends the first and never the second. Time is counted in the
    coordinator's own ticks: if the front process is suspended, that is not held against the replica.
    """

    def __init__(self, ranks: range, tick_seconds: float) -> None:
        self._ranks = ranks
        self._tick_seconds = tick_seconds
        self.reset()

    def reset(self) -> None:
        self._unanswered_pings = dict.fromkeys(self._ranks, 0)
        self._ticks_without_answer = dict.fromkeys(self._ranks, 0)
        self._ticks_without_step = 0
        self._has_work = False
        self._has_stepped = False  # since the last tick
        self._is_stepping = False

    @property
    def silent_seconds(self) -> float:
        """The longest of the present silences."""
        ticks = max(self._ticks_without_answer.values())
        if self._has_work:
            ticks = max(ticks, self._ticks_without_step)
        return max(ticks - 1, 0) * self._tick_seconds  # the first tick can come right after the silence began

    def tick(self, has_work: bool) -> None:
        for rank, unanswered in self._unanswered_pings.items():
            if unanswered > 0:
                self._ticks_without_answer[rank] += 1
        if has_work:
            self._ticks_without_step += 1
        self._has_work = has_work
        self._is_stepping = has_work and self._has_stepped
        self._has_stepped = False

    def ranks_to_ping(self) -> list[int]:
        """After a tick: those that owe no answer. None while the replica keeps stepping, which takes every rank."""
        if self._is_stepping:
            return []
        return [rank for rank, unanswered in self._unanswered_pings.items() if unanswered == 0]

    def on_ping(self, rank: int) -> None:
        self._unanswered_pings[rank] += 1

    def on_pong(self, rank: int) -> None:
        self._unanswered_pings[rank] -= 1
        self._ticks_without_answer[rank] = 0

    def on_busy(self, rank: int) -> None:
        self._ticks_without_answer[rank] = 0

    def on_step(self) -> None:
        """Record a step. It also counts as the leader's pong, since a ping can wait behind many requests."""
        self._has_stepped = True
        self._ticks_without_step = 0
        self._ticks_without_answer[self._ranks[0]] = 0
