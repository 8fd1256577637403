"""One choice of a request in the front process: turns its tokens into text, and finds its stop strings."""

from dist_engine.engine.outputs import Delta
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.tokenizer import TextStream
from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.protocol import Output


class StopStrings:
    """Passes text on, but holds back an ending that could grow into a stop string."""

    def __init__(self, stops: list[str], include: bool) -> None:
        self._stops, self._include, self._held = stops, include, ""
        self.found: str | None = None

    def feed(self, text: str, last: bool) -> str:
        text = self._held + text
        # The match that ends first wins, so that the result does not depend on where the tokens are cut.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start, self.found = min(matches)
            return text[: end if self._include else start]
        cut = len(text) if last else min(start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]


def start_of_overlap(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


class Choice:
    def __init__(self, index: int, params: SamplingParams, stream: TextStream | None) -> None:
        self._index, self._stream = index, stream
        self._include_stop, self._stop_ids = params.include_stop_str_in_output, params.stop_token_ids or ()
        self._stops = StopStrings(params.stop_strings, self._include_stop) if params.stop else None
        self._wants_no_tokens = params.max_tokens == 0
        self._until_stops = params.min_tokens

    def advance(self, output: Output) -> Delta:
        delta = Delta(self._index, "", output.tokens, output.logprobs, output.finish_reason)
        delta.prompt_logprobs, delta.cached_tokens = output.prompt_logprobs, output.cached_tokens
        if output.error:
            delta.error = (InvalidRequest if output.invalid else EngineFailure)(output.error)
            return delta
        if self._wants_no_tokens:  # the replica drew one all the same
            delta.token_ids, delta.logprobs, delta.finish_reason = [], output.logprobs and [], "length"
            return delta
        tokens = output.tokens
        if output.finish_reason == "stop":
            delta.stop_reason = tokens[-1] if tokens[-1] in self._stop_ids else None
            tokens = tokens if self._include_stop else tokens[:-1]
        if self._stream is not None:
            delta.text = "".join(map(self._stream.step, tokens))
            if output.finish_reason:
                delta.text += self._stream.flush()
        self._until_stops -= len(output.tokens)
        if self._stops is not None and self._until_stops < 0:
            delta.text = self._stops.feed(delta.text, last=bool(output.finish_reason))
            if self._stops.found is not None:
                delta.finish_reason, delta.stop_reason = "stop", self._stops.found
        return delta
