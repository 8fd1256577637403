"""One choice of a request in the engine's client: turns its tokens into text, and ends it at a stop string."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from dist_engine.config.model import RoutingFormat
from dist_engine.engine.outputs import Delta, WeightVersionSpan
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.stops import RepetitionDetector, StopStrings
from dist_engine.engine.tokenizer import Detokenizer, Tokenizer
from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.protocol import FIRST_VERSION, FinishReason, Output, TokenLogprobs


class OutputProcessor:
    """Turns a choice's outputs into deltas.

    It takes their tokens one at a time, so that the result does not depend on how steps group them.
    """

    def __init__(
        self, index: int, params: SamplingParams, detokenizer: Detokenizer | None, routing: RoutingFormat | None = None
    ) -> None:
        self._routing = routing
        self._routed_experts = bytearray()
        self._index = index
        self._detokenizer = detokenizer
        self._include_stop = params.include_stop_str_in_output
        self._stop_ids = params.stop_token_ids or ()
        self._stops = StopStrings(params.stop_strings, self._include_stop) if params.stop else None
        detection = params.repetition_detection
        self._repetition = RepetitionDetector(detection) if detection and detection.max_pattern_size else None
        self._wants_no_tokens = params.max_tokens == 0
        self._min_tokens = params.min_tokens
        self._num_tokens = 0
        self._tokens: list[int] = []  # without the stop token
        self.prompt_logprobs: Iterable[TokenLogprobs] | None = None  # for the first delta
        self._version_starts = {0: FIRST_VERSION}  # the weights' name, by the first token that they sampled

    def advance(self, output: Output) -> Delta:
        """The delta for a step's output. If the choice ends within that, the later tokens are dropped."""
        if output.weight_version is not None:
            self._version_starts[self._num_tokens] = output.weight_version
        if output.routed_experts:
            self._routed_experts += output.routed_experts
        delta = self._delta_for(output)
        if delta.finish_reason:
            delta.weight_versions = self._version_spans()
            delta.routed_experts = self._all_routed_experts(num_dropped=len(output.tokens) - len(delta.token_ids))
        return delta

    def _version_spans(self) -> list[WeightVersionSpan]:
        bounds = pairwise([*self._version_starts, self._num_tokens])
        return [WeightVersionSpan(self._version_starts[start], start, end) for start, end in bounds if start < end]

    def _all_routed_experts(self, num_dropped: int) -> np.ndarray | None:
        """Leaves out the entries of the last tokens, which came after a stop string."""
        if self._routing is None or not self._routed_experts:
            return None
        entries = np.frombuffer(self._routed_experts, self._routing.dtype).reshape(-1, *self._routing.shape)
        return entries[: len(entries) - num_dropped].copy()

    def _delta_for(self, output: Output) -> Delta:
        delta = Delta(self._index, "", output.tokens, output.logprobs, cached_tokens=output.cached_tokens)
        delta.prefill_seconds = output.prefill_seconds
        delta.prompt_logprobs = self.prompt_logprobs
        self.prompt_logprobs = None
        if self._wants_no_tokens and not output.error:  # the replica sampled one all the same
            return _finished_after(delta, 0, "length")
        replica_reason = None if output.error else output.finish_reason
        for count, token in enumerate(output.tokens, start=1):
            is_last = count == len(output.tokens)
            reason = self._add_token(token, replica_reason if is_last else None, delta)
            if reason:
                return _finished_after(delta, count, reason)
        if output.finish_reason == "abort":
            delta.finish_reason = "abort"
            delta.text = self._text_held_back()
        if output.error:
            delta.finish_reason = "error"
            delta.error = InvalidRequest(output.error) if output.invalid else EngineFailure(output.error)
        return delta

    def _text_held_back(self) -> str:
        text = self._detokenizer.flush() if self._detokenizer else ""
        return self._stops.feed(text, last=True) if self._stops else text

    def whole_text(self, tokenizer: Tokenizer) -> str:
        """The text that a grammar has seen: with special tokens, and without the stop token."""
        return b"".join(map(tokenizer.token_bytes, self._tokens)).decode(errors="replace")

    def _add_token(self, token: int, reason: FinishReason | None, delta: Delta) -> FinishReason | None:
        """Add a token's text to the delta. Takes the replica's reason to end here, and returns the final one."""
        self._num_tokens += 1
        is_stop_token = reason == "stop"
        if not is_stop_token:
            self._tokens.append(token)
        elif token in self._stop_ids:
            delta.stop_reason = token
        if self._repetition:
            repeats = self._repetition.feed(token)
            if repeats and self._num_tokens >= self._min_tokens and not reason:
                reason = "repetition"
                delta.stop_reason = "repetition_detected"
        if self._detokenizer is None:
            return reason

        text = "" if is_stop_token and not self._include_stop else self._detokenizer.step(token)
        if reason:
            text += self._detokenizer.flush()
        if self._stops and self._num_tokens > self._min_tokens:
            text = self._stops.feed(text, last=bool(reason))
            if self._stops.found is not None:
                reason = "stop"
                delta.stop_reason = self._stops.found
        delta.text += text
        return reason


def _finished_after(delta: Delta, num_tokens: int, reason: FinishReason) -> Delta:
    delta.token_ids = delta.token_ids[:num_tokens]
    if delta.logprobs:
        delta.logprobs = delta.logprobs[:num_tokens]
    delta.finish_reason = reason
    return delta
