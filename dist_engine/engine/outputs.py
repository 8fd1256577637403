"""Results, with vLLM's field names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_engine.engine.tickets import Ticket
from dist_engine.errors import EngineError
from dist_engine.protocol import FinishReason, TokenLogprobs


@dataclass
class Logprob:
    """A token's log-probability at one position. The likeliest token there has rank 1."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class WeightVersionSpan:
    """A choice's tokens from `start` up to `end` were sampled with the weights of this version."""

    version: str
    start: int
    end: int


@dataclass
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[WeightVersionSpan] | None = None  # once it has finished
    routed_experts: np.ndarray | None = None  # also then: [the prompt and the output but its last token, layers, top k]

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its choices."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    kv_transfer_params: dict[str, Any] | None = None  # for a decode server, if the request asked for them


@dataclass(slots=True)
class Delta:
    """What one choice has gained. Every reply, streamed or not, is built from these."""

    index: int  # among the choices that were submitted together
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    # These three come with a choice's first delta only.
    prompt_logprobs: Iterable[TokenLogprobs] | None = None  # the same object for all choices of a request
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    error: EngineError | None = None  # with the finish reason "error"
    ticket: Ticket | None = None  # with the last delta of a prompt that `hands_over`
    # These two come with a choice's last delta only.
    weight_versions: list[WeightVersionSpan] | None = None
    routed_experts: np.ndarray | None = None


def join(deltas: list[Delta]) -> Delta:
    """Consecutive deltas of one choice, as one."""
    first = deltas[0]
    if len(deltas) == 1:
        return first
    last = deltas[-1]
    logprobs = None
    if first.logprobs is not None:
        logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    return Delta(
        index=first.index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=logprobs,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        prompt_logprobs=first.prompt_logprobs,
        cached_tokens=first.cached_tokens,
        prefill_seconds=first.prefill_seconds,
        error=last.error,
        ticket=last.ticket,
        weight_versions=last.weight_versions,
        routed_experts=last.routed_experts,
    )
