"""The metrics of the HTTP server itself, over all its API processes."""

from collections.abc import Iterator
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dist_engine.server.traffic import ResponseKind, Traffic

# These start at 0, since `rate` misses the first increase of a series that did not exist before.
_EXPECTED = [
    ResponseKind(route, "POST", status)
    for route, status in product(("/v1/completions", "/v1/chat/completions"), (200, 400, 429, 503))
]


class HttpMetrics(Collector):
    def __init__(self, traffic: Traffic, model: str) -> None:
        self._traffic = traffic
        self._model = model

    def collect(self) -> Iterator[Metric]:
        yield self._responses()
        processes = self._traffic.processes
        ready = GaugeMetricFamily("dist_engine:api_processes_ready", "API processes that serve.", labels=["model_name"])
        ready.add_metric([self._model], sum(process.is_accepting for process in processes))
        yield ready
        restarts = CounterMetricFamily("dist_engine:api_process_restarts", "Their restarts.", labels=["model_name"])
        restarts.add_metric([self._model], sum(process.restarts for process in processes))
        yield restarts

    def _responses(self) -> Metric:
        """`status` is the class, such as 4xx, as vLLM has it. `code` is the status itself."""
        labels = ["model_name", "handler", "method", "status", "code"]
        counter = CounterMetricFamily("http_requests", "Requests, by their route and their status.", labels=labels)
        counts = dict.fromkeys(_EXPECTED, 0) | self._traffic.responses
        for kind, count in counts.items():
            counter.add_metric(
                [self._model, kind.route, kind.method, f"{kind.status // 100}xx", str(kind.status)], count
            )
        return counter
