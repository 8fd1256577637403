"""Decides which requests may be what kills their replicas.

A request gets a strike when its replica dies after it has been in a step there. With two strikes it is a suspect, and
runs alone. With a third it is guilty, and fails.
"""

from dataclasses import dataclass

_SUSPECT_STRIKES = 2
GUILTY_STRIKES = 3
# A request that got this much further did not cause its last death. Fewer tokens could be those lost in that death.
_FORGIVEN_AFTER_TOKENS = 8
# A request could kill its leader before the leader reports the step. That must not go on for ever, so after this many
# deaths that no guilty request explains, a death in the queue is a strike too.
_MAX_DEATHS_IN_QUEUE = 8


@dataclass(slots=True)
class Suspicion:
    """The evidence against one request."""

    strikes: int = 0
    deaths_in_queue: int = 0
    tokens_at_last_death: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= _SUSPECT_STRIKES

    @property
    def is_guilty(self) -> bool:
        return self.strikes >= GUILTY_STRIKES

    def count_death(self, was_in_step: bool, tokens: int) -> None:
        """Record a death of the request's replica. `tokens` is the length of the request's output so far."""
        if tokens - self.tokens_at_last_death >= _FORGIVEN_AFTER_TOKENS:
            self.clear()
        self.tokens_at_last_death = tokens
        if was_in_step or self.deaths_in_queue == _MAX_DEATHS_IN_QUEUE:
            self.strikes += 1
        else:
            self.deaths_in_queue += 1

    def clear(self) -> None:
        self.strikes = 0
        self.deaths_in_queue = 0
