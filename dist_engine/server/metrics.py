"""Prometheus metrics under vLLM's names, and the periodic log line. Both read the coordinator's counts."""

import time
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dist_engine.coordinator.replicas import Replica
from dist_engine.engine.core import Engine
from dist_engine.parallel.layout import TokenLayout

_LABELS = ["model_name", "engine"]
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones too."),
    "vllm:generation_tokens": ("generation_tokens", "Tokens generated."),
    "vllm:num_preemptions": ("preemptions", "Requests put back in the queue to be recomputed."),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Prompt tokens found in the prefix cache."),
    "dist_engine:replica_restarts": ("restarts", "Restarts of the replica."),
    "dist_engine:request_failovers": ("failovers", "Requests that carried on after the replica died."),
}
_DRAFT_COUNTERS = {
    "vllm:spec_decode_num_drafts": ("drafts", "Drafts verified, one for each request in a step."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens accepted."),
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": ("first_token", "From arrival to the first token."),
    "vllm:inter_token_latency_seconds": ("between_tokens", "From one token to the next."),
    "vllm:e2e_request_latency_seconds": ("end_to_end", "From arrival to the end."),
    "vllm:request_queue_time_seconds": ("queue", "From arrival to the running batch."),
    "vllm:request_prefill_time_seconds": ("prefill", "From entering the running batch to the first token."),
    "vllm:request_decode_time_seconds": ("decode", "From the first token to the last."),
    "vllm:request_prompt_tokens": ("prompt_length", "Tokens in a request's prompt."),
    "vllm:request_generation_tokens": ("output_length", "Tokens generated for a request."),
    "vllm:request_max_num_generation_tokens": ("longest_output", "Tokens in the longest of a request's n choices."),
}


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._registry = engine, CollectorRegistry()
        self._replicas = [([model, str(replica.index)], replica) for replica in engine.replicas]
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        if speculation := self._engine.config.speculation:
            yield self._accepted_per_position(speculation.num_tokens)
        for name, (field, meaning) in (_COUNTERS | _DRAFT_COUNTERS if speculation else _COUNTERS).items():
            counter = CounterMetricFamily(name, meaning, labels=_LABELS)
            for labels, replica in self._replicas:
                counter.add_metric(labels, getattr(replica.stats, field))
            yield counter
        counter = CounterMetricFamily("vllm:request_success", "Requests ended.", labels=[*_LABELS, "finished_reason"])
        for labels, replica in self._replicas:
            for reason, count in replica.stats.finished.items():
                counter.add_metric([*labels, reason], count)
        yield counter
        for name, (field, meaning) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(name, meaning, labels=_LABELS)
            for labels, replica in self._replicas:
                observed = getattr(replica.stats, field)
                buckets = zip([*map(str, observed.bounds), "+Inf"], accumulate(observed.counts), strict=True)
                histogram.add_metric(labels, list(buckets), observed.total)
            yield histogram

    def _accepted_per_position(self, positions: int) -> Metric:
        name, meaning = "vllm:spec_decode_num_accepted_tokens_per_pos", "Tokens accepted at each place in a draft."
        counter = CounterMetricFamily(name, meaning, labels=[*_LABELS, "position"])
        for labels, replica in self._replicas:
            for position in range(positions):
                counter.add_metric([*labels, str(position)], replica.stats.accepted_per_position[position])
        return counter

    def _gauges(self) -> Iterator[Metric]:
        engine, settings = self._engine, self._engine.config.settings
        gauges: dict[str, tuple[Callable[[Replica], float], str]] = {
            "vllm:num_requests_running": (lambda replica: replica.load.running, "Requests in the running batch."),
            "vllm:num_requests_waiting": (engine.waiting, "Requests in the queue."),
            "vllm:kv_cache_usage_perc": (lambda replica: replica.load.kv_cache_usage, "Share of the cache in use."),
            "dist_engine:replica_ready": (lambda replica: replica.state == "ready", "1 while the replica is ready."),
            "dist_engine:replica_down": (lambda replica: replica.state == "down", "1 once its restarts are used up."),
            "dist_engine:replica_silent_seconds": (
                lambda replica: replica.watchdog.silent_seconds,
                "How long the replica has owed a step or the answer to a ping.",
            ),
        }
        for name, (read, meaning) in gauges.items():
            gauge = GaugeMetricFamily(name, meaning, labels=_LABELS)
            for labels, replica in self._replicas:
                gauge.add_metric(labels, read(replica))
            yield gauge
        # Gateways multiply these two for the capacity, so a block is what one id covers on all DCP ranks.
        span = TokenLayout.of(engine.config).span
        cache = {
            "block_size": span,
            "num_gpu_blocks": engine.kv_cache_tokens // span,
            "cache_dtype": settings.kv_cache_dtype,
        }
        cache |= {name: getattr(settings, name) for name in ("enable_prefix_caching", "gpu_memory_utilization")}
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings.", labels=[*_LABELS, *cache])
        for labels, _ in self._replicas:
            info.add_metric([*labels, *map(str, cache.values())], 1)
        yield info


class Activity:
    """Says what the engine has done since it was last asked."""

    _FIELDS = ("prompt_tokens", "cached_tokens", "generation_tokens", "drafts", "draft_tokens", "accepted_tokens")

    def __init__(self, engine: Engine) -> None:
        self._engine, self._since, self._counts = engine, time.monotonic(), [0] * len(self._FIELDS)

    def line(self) -> str | None:
        replicas, now = self._engine.replicas, time.monotonic()
        counts = [sum(getattr(replica.stats, field) for replica in replicas) for field in self._FIELDS]
        prompt, cached, generated, *drafting = (new - old for new, old in zip(counts, self._counts, strict=True))
        seconds, self._since, self._counts = now - self._since, now, counts
        if not (generated or self._engine.open_choices):
            return None
        return (
            f"Prompt {prompt / seconds:,.1f} tokens/s, generation {generated / seconds:,.1f} tokens/s, "
            f"running {sum(replica.load.running for replica in replicas)}, "
            f"waiting {sum(map(self._engine.waiting, replicas))}, "
            f"KV cache use {sum(replica.load.kv_cache_usage for replica in replicas) / len(replicas):.1%}, "
            f"prefix cache hits {cached / max(prompt, 1):.1%}"
        ) + (_acceptance(*drafting) if self._engine.config.speculation else "")


def _acceptance(drafts: int, tokens: int, accepted: int) -> str:
    """As in vLLM, the length includes the token that the target samples after the accepted ones."""
    if not drafts:
        return ", no drafts"
    return f", mean acceptance length {1 + accepted / drafts:.2f} with drafts of {tokens / drafts:.1f} tokens"
