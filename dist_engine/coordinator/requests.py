"""What the coordinator keeps of a request: all that another replica needs to carry on with it, and its timings."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dist_engine.coordinator.replicas import Replica
from dist_engine.coordinator.stats import Stats
from dist_engine.coordinator.suspects import Suspicion
from dist_engine.protocol import FIRST_VERSION, Adapter, NewRequest, Output

# A request is bulky if its settings list more token ids than this. A replica takes milliseconds to read and admit one.
_BULKY_IDS = 2**12


@dataclass(slots=True)
class Siblings:
    """What the `n` choices of one prompt share."""

    unfinished: int = 1
    longest_output: int = 0


@dataclass(slots=True, eq=False)
class TrackedRequest:
    """A request, from its arrival to its end. It is either held by the dispatcher or assigned to one replica."""

    request: NewRequest
    wanted_replica: int | None = None
    siblings: Siblings = field(default_factory=Siblings)
    adapter: Adapter | None = None
    on_accepted: Callable[[], None] | None = None  # called once, when a replica has first queued it
    output: list[int] = field(default_factory=list)
    weight_version: str = FIRST_VERSION  # of its last token
    suspicion: Suspicion = field(default_factory=Suspicion)

    # Its present assignment. Its id on the replica is new each time, so that tokens from before a move are dropped.
    replica: Replica | None = None
    id_on_replica: int = 0
    was_in_step: bool = False
    routed_work: int = 0  # to release from the router

    arrival_time: float = field(default_factory=time.monotonic)
    held_since: float = 0.0
    first_token_time: float = 0.0
    last_token_time: float = 0.0

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.request.prompt)

    @property
    def num_tokens(self) -> int:
        return self.num_prompt_tokens + len(self.output)

    @property
    def priority(self) -> int:
        return self.request.prompt.priority

    @property
    def is_suspect(self) -> bool:
        return self.suspicion.is_suspect

    @property
    def num_bulky_ids(self) -> int:
        """How many token ids its settings list, or 0 if they are too few to matter."""
        listed = self.request.sampling.num_listed_ids
        return listed if listed > _BULKY_IDS else 0

    def add_output(self, output: Output, stats: Stats, now: float) -> None:
        """Append a step's tokens, and count them in their replica's statistics."""
        if self.output:
            stats.between_tokens.observe(now - self.last_token_time)
        elif output.tokens:
            self.first_token_time = now
            stats.on_first_token(output, self.num_prompt_tokens, now - self.arrival_time)
        stats.generation_tokens += len(output.tokens)
        self.output += output.tokens
        self.last_token_time = now

    def record_finish(self, reason: str, stats: Stats, now: float) -> None:
        stats.finished[reason] += 1
        stats.end_to_end.observe(now - self.arrival_time)
        stats.prompt_length.observe(self.num_prompt_tokens)
        stats.output_length.observe(len(self.output))
        if self.output:
            stats.decode.observe(self.last_token_time - self.first_token_time)

        siblings = self.siblings
        siblings.unfinished -= 1
        siblings.longest_output = max(siblings.longest_output, len(self.output))
        if siblings.unfinished == 0:
            stats.longest_output.observe(siblings.longest_output)
