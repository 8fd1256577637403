"""What a replica has done since the engine started. The counts carry on across its restarts."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

BUCKETS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0]
BUCKETS += [40.0, 80.0, 160.0, 640.0, 2560.0]


class Latencies:
    """A histogram over `BUCKETS`, in seconds. prometheus-client's takes a lock, too slow for every token."""

    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(BUCKETS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.total += seconds


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0, abort=0, error=0))
    first_token: Latencies = field(default_factory=Latencies)
    between_tokens: Latencies = field(default_factory=Latencies)
    end_to_end: Latencies = field(default_factory=Latencies)
