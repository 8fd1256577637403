"""Prometheus metrics under vLLM's names. They are read from the coordinator's counts at each scrape."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dist_engine.config.store import Tier
from dist_engine.coordinator.replicas import Replica
from dist_engine.engine.core import Engine
from dist_engine.engine.tickets import Rejection
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import ExpertBalance, StoreLoad
from dist_engine.server.histogram_text import histogram_lines

_LABELS = ["model_name", "engine"]
# By each metric's name: the field of a replica's `stats` that holds it, and its meaning.
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones too."),
    "vllm:generation_tokens": ("generation_tokens", "Tokens generated."),
    "vllm:num_preemptions": ("preemptions", "Requests put back in the queue to be recomputed."),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Prompt tokens found in any tier of the prefix cache."),
    "dist_engine:replica_restarts": ("restarts", "Restarts of the replica."),
    "dist_engine:request_failovers": ("failovers", "Requests that carried on after the replica died."),
}
_DRAFT_COUNTERS = {
    "vllm:spec_decode_num_drafts": ("drafts", "Drafts verified, one for each request in a step."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens accepted."),
}
_STORE_COUNTERS = {
    "dist_engine:store_saved_bytes": ("store_saved_bytes", "Bytes copied from the replica's cache to the store."),
    "dist_engine:store_loaded_bytes": ("store_loaded_bytes", "Bytes copied from the store to the replica's cache."),
}
_TIER_COUNTERS = {
    "dist_engine:store_hit_tokens": ("store_hit_tokens", "Tokens that the GPU lacked, by the tier that had them."),
    "dist_engine:store_failures": ("store_failures", "Reads and copies that failed or were late, by tier."),
}
# By each metric's name: the field of a `TierUsage`, and its meaning.
_TIER_GAUGES = {
    "dist_engine:store_used_bytes": ("used_bytes", "Bytes in a tier of the replica's hosts, which replicas share."),
    "dist_engine:store_max_bytes": ("max_bytes", "The size of that tier."),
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
    """The collector behind /metrics. Each metric has a sample for each replica."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._model = model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    @property
    def _replicas(self) -> list[tuple[list[str], Replica]]:
        """The present replicas, with their labels."""
        return self._labelled(self._engine.replicas)

    @property
    def _counted_replicas(self) -> list[tuple[list[str], Replica]]:
        """Also those that a resize has removed. They keep their counters and histograms, and have no gauges."""
        return self._labelled(self._engine.counted_replicas)

    def _labelled(self, replicas: list[Replica]) -> list[tuple[list[str], Replica]]:
        return [([self._model, str(replica.index)], replica) for replica in replicas]

    def text(self) -> bytes:
        return generate_latest(self._registry) + "".join(self._histogram_lines()).encode()

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield self._cache_info()
        speculation = self._engine.config.speculation
        if speculation:
            yield self._accepted_per_position(speculation.num_tokens)
        yield from self._counters(_COUNTERS)
        if speculation:
            yield from self._counters(_DRAFT_COUNTERS)
        if self._engine.config.store:
            yield from self._counters(_STORE_COUNTERS)
            yield from self._tier_metrics(self._engine.config.store.tiers)
            if self._engine.config.store.transfer:
                yield self._transfer_rejections()
        if self._engine.config.eplb:
            yield from self._expert_balance()
        if self._engine.config.lora:
            yield self._adapters_in_use(self._engine.config.lora.max_loras)
        yield self._finished_requests()

    def _counters(self, counters: dict[str, tuple[str, str]]) -> Iterator[Metric]:
        for name, (field, meaning) in counters.items():
            counter = CounterMetricFamily(name, meaning, labels=_LABELS)
            for labels, replica in self._counted_replicas:
                counter.add_metric(labels, getattr(replica.stats, field))
            yield counter

    def _adapters_in_use(self, max_loras: int) -> Metric:
        """Gateways route by its labels. Its value is the time, since they take the latest series."""
        running: set[str] = set()
        waiting: set[str] = set()
        for tracked in self._engine.unfinished_requests:
            names = running if tracked.was_in_step else waiting
            names.add(tracked.request.prompt.adapter_name)
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        gauge = GaugeMetricFamily("vllm:lora_requests_info", "The adapters that requests use.", labels=labels)
        listed = [",".join(sorted(filter(None, names))) for names in (running, waiting)]
        gauge.add_metric([str(max_loras), *listed], time.time())
        return gauge

    def _expert_balance(self) -> Iterator[Metric]:
        imbalance = GaugeMetricFamily(
            "dist_engine:expert_imbalance", "The busiest rank's expert load, over the mean.", labels=_LABELS
        )
        moved = CounterMetricFamily("dist_engine:experts_moved", "Slots that got another expert.", labels=_LABELS)
        for labels, replica in self._replicas:
            balance = replica.load.experts or ExpertBalance()
            if balance.imbalance is not None:
                imbalance.add_metric(labels, balance.imbalance)
            moved.add_metric(labels, balance.moved)
        yield imbalance
        yield moved

    def _tier_metrics(self, tiers: Sequence[Tier]) -> Iterator[Metric]:
        for name, (field, meaning) in _TIER_COUNTERS.items():
            counter = CounterMetricFamily(name, meaning, labels=[*_LABELS, "tier"])
            for (labels, replica), tier in product(self._counted_replicas, tiers):
                counter.add_metric([*labels, tier], getattr(replica.stats, field)[tier])
            yield counter
        for name, (field, meaning) in _TIER_GAUGES.items():
            gauge = GaugeMetricFamily(name, meaning, labels=[*_LABELS, "tier"])
            for labels, replica in self._replicas:
                for tier, usage in (replica.load.store or StoreLoad()).usage.items():
                    gauge.add_metric([*labels, tier], getattr(usage, field))
            yield gauge

    def _transfer_rejections(self) -> Metric:
        """These happen before a replica is chosen, so they have no label for one."""
        meaning = "Prompts whose kv_transfer_params were not followed."
        counter = CounterMetricFamily("dist_engine:kv_transfer_rejections", meaning, labels=["model_name", "reason"])
        for reason in get_args(Rejection):
            counter.add_metric([self._model, reason], self._engine.starter.transfer_rejections[reason])
        return counter

    def _finished_requests(self) -> Metric:
        counter = CounterMetricFamily("vllm:request_success", "Requests ended.", labels=[*_LABELS, "finished_reason"])
        for labels, replica in self._counted_replicas:
            for reason, count in replica.stats.finished.items():
                counter.add_metric([*labels, reason], count)
        return counter

    def _histogram_lines(self) -> Iterator[str]:
        replicas = self._engine.counted_replicas
        for name, (field, meaning) in _HISTOGRAMS.items():
            by_replica = {replica.index: getattr(replica.stats, field) for replica in replicas}
            yield from histogram_lines(name, meaning, self._model, by_replica)

    def _accepted_per_position(self, positions: int) -> Metric:
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        meaning = "Tokens accepted at each place in a draft."
        counter = CounterMetricFamily(name, meaning, labels=[*_LABELS, "position"])
        for labels, replica in self._counted_replicas:
            for position in range(positions):
                counter.add_metric([*labels, str(position)], replica.stats.accepted_per_position[position])
        return counter

    def _gauges(self) -> Iterator[Metric]:
        engine = self._engine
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

    def _cache_info(self) -> Metric:
        """The cache's settings, as the labels of a gauge that is always 1."""
        engine = self._engine
        settings = engine.config.settings
        # Gateways take block_size times num_gpu_blocks for the capacity, so a block is what one id covers on all DCP
        # ranks.
        span = TokenLayout.of(engine.config).span
        cache = {
            "block_size": span,
            "num_gpu_blocks": engine.kv_cache_tokens // span,
            "cache_dtype": settings.kv_cache_dtype,
            "enable_prefix_caching": settings.enable_prefix_caching,
            "gpu_memory_utilization": settings.gpu_memory_utilization,
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings.", labels=[*_LABELS, *cache])
        for labels, _ in self._replicas:
            info.add_metric([*labels, *map(str, cache.values())], 1)
        return info
