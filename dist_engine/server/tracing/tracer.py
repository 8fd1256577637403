"""One process's exporter of spans. It sends them on a thread of its own, so no collector can hold up a request."""

import logging
import os
import threading
import time
from collections.abc import Mapping

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dist_engine import __version__
from dist_engine.engine.client import EngineClient
from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.server.tracing.protocol import exporter_module, otlp_protocol
from dist_engine.server.tracing.stream import TracedStream

_FLUSH_SECONDS = 3.0
_TLS_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE")


class Tracer:
    """The SDK reads its own OTEL_* variables, such as those for sampling, headers and certificates."""

    def __init__(self, endpoint: str, engine: EngineClient) -> None:
        self._engine = engine
        for name in ("opentelemetry.trace.span", "opentelemetry.trace.propagation"):  # which quote a client's headers
            logging.getLogger(name).setLevel(logging.ERROR)
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("dist_engine", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def stream(
        self,
        requests: list[TokenizedRequest],
        replica: int | None,
        *,
        headers: Mapping[str, str],
        reply_id: str,
        arrival_time: float,
    ) -> TracedStream:
        """A request's stream. Its span is a child of the one that the header `traceparent` names."""
        parent = self._propagator.extract(headers)
        start_ns = time.time_ns() - round((time.monotonic() - arrival_time) * 1e9)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, start_time=start_ns)
        return TracedStream(self._engine, requests, replica, span=span, reply_id=reply_id, arrival_time=arrival_time)

    def close(self) -> None:
        """Send the last spans, but wait only a little: the exporter would retry a collector that is down."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _resource() -> Resource:
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: "dist-engine"}))
    return resource


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC goes without TLS, unless the endpoint's scheme or one of the SDK's variables asks for it."""
    kind = exporter_module(endpoint).OTLPSpanExporter
    if otlp_protocol() == "grpc" and not any(name in os.environ for name in _TLS_VARIABLES):
        return kind(endpoint, insecure=True)
    return kind(endpoint)
