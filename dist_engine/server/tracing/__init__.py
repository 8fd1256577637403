"""OpenTelemetry traces, for --otlp-traces-endpoint. Only `protocol` can be imported without the extra `otel`."""
