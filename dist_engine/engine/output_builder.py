"""Builds the Python API's `RequestOutput` from deltas."""

from dataclasses import replace

from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.engine.outputs import CompletionOutput, Delta, Logprob, RequestOutput
from dist_engine.engine.params import RequestOutputKind
from dist_engine.engine.tickets import params_with
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.protocol import TokenLogprobs


class RequestOutputBuilder:
    """One request's result so far. `first_index` is the index that its first choice has in deltas."""

    def __init__(
        self, request_id: str, request: TokenizedRequest, tokenizer: Tokenizer | None, first_index: int = 0
    ) -> None:
        params = request.params
        self._tokenizer = tokenizer if params.detokenize else None
        self._first_index = first_index
        self._only_deltas = params.output_kind is RequestOutputKind.DELTA
        self._has_prompt_fields = False
        wants_logprobs = params.logprobs is not None
        self._result = RequestOutput(
            request_id=request_id,
            prompt=request.text,
            prompt_token_ids=request.prompt_list(),
            prompt_logprobs=None,
            outputs=[_empty_choice(index, wants_logprobs) for index in range(params.n)],
            finished=False,
        )

    def add(self, delta: Delta) -> None:
        index = delta.index - self._first_index
        if index == 0 and not self._has_prompt_fields:
            self._add_prompt_fields(delta)
        if index == 0 and delta.ticket:
            self._result.kv_transfer_params = params_with([delta.ticket])
        # A new object each time, so that earlier snapshots stay as they were.
        old = self._result.outputs[index]
        new = replace(
            old,
            text=old.text + delta.text,
            token_ids=old.token_ids + delta.token_ids,
            finish_reason=delta.finish_reason,
            stop_reason=str(delta.error) if delta.error else delta.stop_reason,
            weight_versions=delta.weight_versions,
            routed_experts=delta.routed_experts,
        )
        if delta.logprobs and old.logprobs is not None and old.cumulative_logprob is not None:
            new.logprobs = [*old.logprobs, *map(self._logprobs_by_token, delta.token_ids, delta.logprobs)]
            new.cumulative_logprob = sum((entry.logprob for entry in delta.logprobs), old.cumulative_logprob)
        self._result.outputs[index] = new

    def update(self, deltas: list[Delta]) -> RequestOutput:
        """Add the deltas. Returns everything so far, or only what they brought if `output_kind` says so."""
        for delta in deltas:
            self.add(delta)
        snapshot = self.snapshot()
        if self._only_deltas:
            indices = sorted(delta.index - self._first_index for delta in deltas)
            snapshot.outputs = [snapshot.outputs[index] for index in indices]
            self._forget(snapshot.outputs)
        return snapshot

    def snapshot(self) -> RequestOutput:
        """The result so far, which later deltas do not change."""
        outputs = self._result.outputs
        return replace(self._result, outputs=list(outputs), finished=all(output.finished() for output in outputs))

    def _add_prompt_fields(self, first: Delta) -> None:
        self._has_prompt_fields = True
        result = self._result
        result.num_cached_tokens = first.cached_tokens
        if first.prompt_logprobs is not None:  # nothing predicts the prompt's first token
            later_tokens = result.prompt_token_ids[1:]
            result.prompt_logprobs = [None, *map(self._logprobs_by_token, later_tokens, first.prompt_logprobs)]

    def _forget(self, reported: list[CompletionOutput]) -> None:
        """Drop what has been reported, so that the next snapshot holds only what is new."""
        self._result.prompt_logprobs = None
        for output in reported:
            logprobs: list[dict[int, Logprob]] | None = None if output.logprobs is None else []
            self._result.outputs[output.index] = replace(output, text="", token_ids=[], logprobs=logprobs)

    def _logprobs_by_token(self, token: int, entry: TokenLogprobs) -> dict[int, Logprob]:
        """One position in vLLM's form: its own token, and the likeliest ones."""
        by_token = {token: self._logprob(token, entry.logprob, entry.rank)}
        for rank, (top_id, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), start=1):
            by_token[top_id] = self._logprob(top_id, logprob, rank)
        return by_token

    def _logprob(self, token: int, logprob: float, rank: int) -> Logprob:
        text = self._tokenizer.token_text(token) if self._tokenizer else None
        return Logprob(logprob, rank, text)


def _empty_choice(index: int, wants_logprobs: bool) -> CompletionOutput:
    return CompletionOutput(
        index=index,
        text="",
        token_ids=[],
        cumulative_logprob=0.0 if wants_logprobs else None,
        logprobs=[] if wants_logprobs else None,
    )
