"""What the ranks of `check --distributed` tell the front process, and the requests that both of them know."""

import random
from collections.abc import Iterable

from msgspec import Struct

from dist_engine.config.engine import EngineConfig
from dist_engine.config.shortened import REQUESTS
from dist_engine.protocol import NewRequest, Output, Prompt, Sampling

REFERENCE_KEY = "one rank's result"
_DECODES = 16
# The noise alone then picks each token, so every layout decodes the same ones.
_TEMPERATURE = 1e9


class CollectiveTiming(Struct):
    """The speed of one collective in one group, on the slowest rank."""

    group: str
    ranks: list[int]
    operation: str
    transport: str  # for one token
    latency_seconds: float  # for one token
    bytes_per_second: float  # for a large call


class LinkTiming(Struct):
    """The speed of the link between two ranks."""

    group: str
    ranks: list[int]
    latency_seconds: float
    bytes_per_second: float  # each way, while both are in use


class RankReport(Struct):
    """Where a rank runs, and what it has measured. A group's timings come from its first rank."""

    rank: int
    host: str
    address: str
    device: str | None = None
    device_name: str | None = None
    gemm_flops: float | None = None
    collectives: list[CollectiveTiming] = []
    links: list[LinkTiming] = []

    @staticmethod
    def key(rank: int) -> str:
        return f"report {rank}"

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.device or 'its device'} on {self.host}, {self.address})"


class Scores(Struct):
    """The log-probabilities of all the requests' tokens, in order."""

    prefill: list[float]
    decode: list[float]
    tokens: list[int]

    @classmethod
    def of(cls, outputs: Iterable[Output]) -> "Scores":
        ordered = sorted(outputs, key=lambda output: output.request_id)
        return cls(
            prefill=[entry.logprob for output in ordered for entry in output.prompt_logprobs or ()],
            decode=[entry.logprob for output in ordered for entry in output.logprobs or ()],
            tokens=[token for output in ordered for token in output.tokens],
        )


def requests_for(short: EngineConfig, first_id: int = 0) -> list[NewRequest]:
    """The check's requests: from a prompt of several chunks to one so short that most DCP shards are empty."""
    decodes = max(min(_DECODES, short.max_model_len // 2), 1)
    longest = max(short.max_model_len - decodes, 1)
    rng = random.Random(0)
    requests = []
    for index in range(REQUESTS):
        length = max(longest // 5**index, 1)
        prompt = [rng.randrange(short.model.vocab_size) for _ in range(length)]
        sampling = Sampling(seed=index, temperature=_TEMPERATURE, max_tokens=decodes, logprobs=0, prompt_logprobs=0)
        requests.append(NewRequest(first_id + index, Prompt.of(prompt), sampling))
    return requests
