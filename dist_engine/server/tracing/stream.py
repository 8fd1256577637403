"""A request's span, with vLLM's attributes. It holds no text of the prompt or the reply."""

import time
from typing import Any

from opentelemetry.trace import Span, StatusCode

from dist_engine.engine.client import EngineClient, Event
from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.engine.outputs import Delta
from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError
from dist_engine.server.errors import ApiError


class TracedStream(Stream):
    """Times its deltas, and ends the span when it is left. One span covers all of a request's choices."""

    def __init__(
        self,
        engine: EngineClient,
        requests: list[TokenizedRequest],
        replica: int | None,
        *,
        span: Span,
        reply_id: str,
        arrival_time: float,
    ) -> None:
        """`arrival_time` is on the clock of `time.monotonic`, as are the other times."""
        super().__init__(engine, requests, replica)
        self._span = span
        self._reply_id = reply_id
        self._arrival_time = arrival_time
        self._submit_time = time.monotonic()
        self._first_token_time: float | None = None
        self._last_token_time = 0.0
        self._prefill_seconds = 0.0
        self._output_tokens = 0
        self._choice_error: EngineError | None = None

    def put(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._record(event)
        super().put(event)

    def _record(self, delta: Delta) -> None:
        self._choice_error = self._choice_error or delta.error
        if not delta.token_ids:
            return
        self._output_tokens += len(delta.token_ids)
        self._last_token_time = time.monotonic()
        if self._first_token_time is None:
            self._first_token_time = self._last_token_time
            self._prefill_seconds = delta.prefill_seconds

    def __exit__(self, *_: Any) -> None:
        super().__exit__()
        self._span.set_attributes(self._request_attributes() | self._latencies())
        error = self._choice_error or (self._error if self._unfinished else None)
        if error:
            status = ApiError.of(error).status
            self._span.set_attribute("error.type", str(status))  # and not the message, which can quote the request
            if status >= 500:
                self._span.set_status(StatusCode.ERROR)
        self._span.end()

    def _request_attributes(self) -> dict[str, Any]:
        first = self._requests[0]
        return {
            "gen_ai.request.id": self._reply_id.encode(errors="replace").decode(),  # a client can choose it
            "gen_ai.request.n": first.params.n,
            "gen_ai.request.max_tokens": first.sampling.max_tokens,
            "gen_ai.request.temperature": first.sampling.temperature,
            "gen_ai.request.top_p": first.sampling.top_p,
            "gen_ai.usage.prompt_tokens": sum(len(request.prompt) for request in self._requests),
            "gen_ai.usage.completion_tokens": self._output_tokens,
        }

    def _latencies(self) -> dict[str, float]:
        """In seconds. A request that got no token has only the first."""
        latencies = {"e2e": time.monotonic() - self._arrival_time}
        if self._first_token_time is not None:
            decode_seconds = self._last_token_time - self._first_token_time
            latencies |= {
                "time_to_first_token": self._first_token_time - self._arrival_time,
                "time_in_queue": max(self._first_token_time - self._submit_time - self._prefill_seconds, 0.0),
                "time_in_model_prefill": self._prefill_seconds,
                "time_in_model_decode": decode_seconds,
                "time_in_model_inference": self._prefill_seconds + decode_seconds,
            }
        return {f"gen_ai.latency.{name}": seconds for name, seconds in latencies.items()}
