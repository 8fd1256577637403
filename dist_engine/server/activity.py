"""The periodic log line about the engine's throughput and load."""

import time
from typing import NamedTuple, Self

from dist_engine.engine.core import Engine


class _TokenCounts(NamedTuple):
    """Sums over the replicas. Each field is named as in a replica's `stats`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def of(cls, engine: Engine) -> Self:
        totals = []
        for name in cls._fields:
            totals.append(sum(getattr(replica.stats, name) for replica in engine.counted_replicas))
        return cls(*totals)

    def since(self, earlier: Self) -> Self:
        differences = [new - old for new, old in zip(self, earlier, strict=True)]
        return type(self)(*differences)


class Activity:
    """Says what the engine has done since it was last asked."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last_time = time.monotonic()
        self._last_totals = _TokenCounts()

    def line(self) -> str | None:
        """The line to log, or None if the engine has been idle."""
        engine = self._engine
        now = time.monotonic()
        totals = _TokenCounts.of(engine)
        seconds = now - self._last_time
        counts = totals.since(self._last_totals)
        self._last_time = now
        self._last_totals = totals
        replicas = engine.replicas
        running = sum(replica.load.running for replica in replicas)
        waiting = sum(map(engine.waiting, replicas))
        if not (counts.generation_tokens or running or waiting):
            return None

        cache_use = sum(replica.load.kv_cache_usage for replica in replicas) / len(replicas)
        parts = [
            f"Prompt {counts.prompt_tokens / seconds:,.1f} tokens/s",
            f"generation {counts.generation_tokens / seconds:,.1f} tokens/s",
            f"running {running}",
            f"waiting {waiting}",
            f"KV cache use {cache_use:.1%}",
            f"prefix cache hits {counts.cached_tokens / max(counts.prompt_tokens, 1):.1%}",
        ]
        if engine.config.speculation:
            parts.append(_describe_acceptance(counts))
        return ", ".join(parts)


def _describe_acceptance(counts: _TokenCounts) -> str:
    if not counts.drafts:
        return "no drafts"
    # As in vLLM, the length includes the token that the target samples after the accepted ones.
    acceptance_length = 1 + counts.accepted_tokens / counts.drafts
    draft_length = counts.draft_tokens / counts.drafts
    return f"mean acceptance length {acceptance_length:.2f} with drafts of {draft_length:.1f} tokens"
