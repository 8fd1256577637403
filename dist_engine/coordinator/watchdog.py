"""Measures how long a replica has kept the coordinator waiting. Nothing that a client does resets this."""


class Watchdog:
    """A replica owes an answer to every ping, and a step for as long as its scheduler holds requests.

    A pong shows only that the step loop turns, so it pays the first debt and never the second. Time is counted in
    the coordinator's own ticks: if the front process is suspended, that is not held against the replica.
    """

    def __init__(self, tick_seconds: float) -> None:
        self._tick_seconds = tick_seconds
        self.unanswered_pings = 0
        self._ticks_without_answer = self._ticks_without_step = 0
        self._has_work = False

    @property
    def silent_seconds(self) -> float:
        ticks = max(self._ticks_without_answer, self._ticks_without_step if self._has_work else 0)
        return max(ticks - 1, 0) * self._tick_seconds  # the first tick can come right after the debt began

    def tick(self, has_work: bool) -> None:
        self._ticks_without_answer += self.unanswered_pings > 0
        self._ticks_without_step += has_work
        self._has_work = has_work

    def on_pong(self) -> None:
        self.unanswered_pings -= 1
        self._ticks_without_answer = 0

    def on_step(self) -> None:
        self._ticks_without_answer = self._ticks_without_step = 0
