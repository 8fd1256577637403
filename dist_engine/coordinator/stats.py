"""What a replica has done since the engine started. The counts carry on across its restarts."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

from dist_engine.config.store import Tier
from dist_engine.protocol import Load, Output, StoreLoad

_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0]
_SECONDS += [40.0, 80.0, 160.0, 640.0, 2560.0]
_TOKENS = [digit * 10.0**power for power in range(7) for digit in (1, 2, 5)]


class Histogram:
    """Counts values by bucket. prometheus-client's histogram takes a lock, which is too slow for every token."""

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Stats:
    """Counters, then histograms of seconds, then histograms of tokens."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0  # that were verified
    draft_tokens: int = 0
    accepted_per_position: Counter[int] = field(default_factory=Counter)
    store_hit_tokens: Counter[Tier] = field(default_factory=Counter)
    store_failures: Counter[Tier] = field(default_factory=Counter)
    store_saved_bytes: int = 0
    store_loaded_bytes: int = 0
    restarts: int = 0
    failovers: int = 0  # requests that outlived this replica
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0, abort=0, error=0))
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    end_to_end: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    prefill: Histogram = field(default_factory=Histogram)
    decode: Histogram = field(default_factory=Histogram)
    prompt_length: Histogram = field(default_factory=partial(Histogram, _TOKENS))
    output_length: Histogram = field(default_factory=partial(Histogram, _TOKENS))
    longest_output: Histogram = field(default_factory=partial(Histogram, _TOKENS))

    @property
    def has_counts(self) -> bool:
        return bool(self.prompt_tokens or self.generation_tokens or self.restarts or self.finished.total())

    @property
    def accepted_tokens(self) -> int:
        return self.accepted_per_position.total()

    def on_load(self, earlier: Load, load: Load) -> None:
        """Add what the replica has counted between two reports. After a restart, `earlier` is an empty one."""
        self.preemptions += load.preemptions - earlier.preemptions
        if load.store:
            self._on_store_load(earlier.store or StoreLoad(), load.store)
        if load.drafts == earlier.drafts:
            return
        self.drafts += load.drafts - earlier.drafts
        self.draft_tokens += load.draft_tokens - earlier.draft_tokens
        counts = zip_longest(earlier.accepted_per_position, load.accepted_per_position, fillvalue=0)
        for position, (old, new) in enumerate(counts):
            self.accepted_per_position[position] += new - old

    def _on_store_load(self, earlier: StoreLoad, load: StoreLoad) -> None:
        for tier, count in load.hit_tokens.items():
            self.store_hit_tokens[tier] += count - earlier.hit_tokens.get(tier, 0)
        for tier, count in load.failures.items():
            self.store_failures[tier] += count - earlier.failures.get(tier, 0)
        self.store_saved_bytes += load.saved_bytes - earlier.saved_bytes
        self.store_loaded_bytes += load.loaded_bytes - earlier.loaded_bytes

    def on_first_token(self, output: Output, prompt_tokens: int, seconds: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += output.cached_tokens
        self.first_token.observe(seconds)
        self.prefill.observe(output.prefill_seconds)
        self.queue.observe(max(seconds - output.prefill_seconds, 0.0))  # two hosts' clocks can run at other rates
