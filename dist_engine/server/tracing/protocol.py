"""Which of OTLP's transports the spans take, and the check that it can be used."""

import os
from importlib import import_module
from types import ModuleType

from dist_engine.errors import Refusal, quote

_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_EXPORTER_MODULES = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}


def otlp_protocol() -> str:
    return next((os.environ[name] for name in _VARIABLES if os.environ.get(name)), "grpc")


def exporter_module(endpoint: str) -> ModuleType:
    """The module with the protocol's `OTLPSpanExporter`. Refuses if no span could be sent to this endpoint."""
    protocol = otlp_protocol()
    if protocol not in _EXPORTER_MODULES:
        hint = f"Set {_VARIABLES[0]} to grpc or http/protobuf."
        raise Refusal(f"--otlp-traces-endpoint cannot send spans by the protocol {protocol!r}.", hint)
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        hint = "For example: http://collector:4318/v1/traces"
        raise Refusal(f"Under the protocol {protocol}, --otlp-traces-endpoint must be an HTTP URL.", hint)
    try:
        return import_module(_EXPORTER_MODULES[protocol])
    except ImportError as error:
        hint = "pip install 'dist-engine[otel]'"
        raise Refusal(f"--otlp-traces-endpoint needs OpenTelemetry. {quote(error)}", hint) from None
