"""Builds the Python API's results from deltas."""

from dataclasses import replace

from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.engine.outputs import CompletionOutput, Delta, Logprob, RequestOutput
from dist_engine.engine.params import RequestOutputKind
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.protocol import TokenLogprobs


class Results:
    """One request's result so far. `first_index` is the index that its first choice has in deltas."""

    def __init__(
        self, request_id: str, request: TokenizedRequest, tokenizer: Tokenizer | None, first_index: int = 0
    ) -> None:
        self._text_of = tokenizer.token_text if tokenizer and request.params.detokenize else lambda _: None
        total, tables = (None, None) if request.params.logprobs is None else (0.0, list[dict[int, Logprob]]())
        outputs = [CompletionOutput(index, "", [], total, tables) for index in range(request.params.n)]
        self._result = RequestOutput(request_id, request.text, request.prompt, None, outputs, False)
        self._first, self._begun = first_index, False
        self._only_deltas = request.params.output_kind is RequestOutputKind.DELTA

    def _table(self, token: int, entry: TokenLogprobs) -> dict[int, Logprob]:
        found = {token: Logprob(entry.logprob, entry.rank, self._text_of(token))}
        for rank, (other, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), start=1):
            found[other] = Logprob(logprob, rank, self._text_of(other))
        return found

    def add(self, delta: Delta) -> None:
        result, index = self._result, delta.index - self._first
        if index == 0 and not self._begun:
            self._begun, result.num_cached_tokens = True, delta.cached_tokens
            if delta.prompt_logprobs is not None:
                result.prompt_logprobs = [None, *map(self._table, result.prompt_token_ids[1:], delta.prompt_logprobs)]
        # A new object each time, so that earlier snapshots stay as they were.
        old = result.outputs[index]
        new = result.outputs[index] = replace(
            old, text=old.text + delta.text, token_ids=old.token_ids + delta.token_ids
        )
        new.finish_reason, new.stop_reason = delta.finish_reason, str(delta.error) if delta.error else delta.stop_reason
        if delta.logprobs and old.logprobs is not None and old.cumulative_logprob is not None:
            new.logprobs = [*old.logprobs, *map(self._table, delta.token_ids, delta.logprobs)]
            new.cumulative_logprob = sum((entry.logprob for entry in delta.logprobs), old.cumulative_logprob)

    def update(self, deltas: list[Delta]) -> RequestOutput:
        """Add the deltas. Returns everything so far, or only what they brought if `output_kind` says so."""
        for delta in deltas:
            self.add(delta)
        snapshot = self.snapshot()
        if self._only_deltas:
            indices = sorted(delta.index - self._first for delta in deltas)
            snapshot.outputs = [snapshot.outputs[index] for index in indices]
            self._result.prompt_logprobs = None
            for output in snapshot.outputs:
                emptied = replace(output, text="", token_ids=[], logprobs=output.logprobs and [])
                self._result.outputs[output.index] = emptied
        return snapshot

    def snapshot(self) -> RequestOutput:
        outputs = self._result.outputs
        return replace(self._result, outputs=list(outputs), finished=all(output.finished() for output in outputs))
