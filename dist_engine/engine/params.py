"""What a caller asks of one request. `validation` checks it when the request is made."""

import copy
from dataclasses import dataclass
from enum import Enum
from os import PathLike
from typing import Any, Literal, NotRequired, Self, TypedDict

from dist_engine.structured.params import StructuredOutputsParams

# Fields of `SamplingParams` that mean nothing in an HTTP request.
PYTHON_ONLY = frozenset({"detokenize", "output_kind", "flat_logprobs", "skip_clone", "output_text_buffer_length"})
# Fields that exist only to be refused by name. None is accepted, and so are the listed values, which ask for nothing.
UNSUPPORTED: dict[str, list[Any]] = {
    "bad_words": [[]],
    "extra_args": [{}],  # but for its `kv_transfer_params`
    "logprob_token_ids": [[]],
    "prompt_logprob_start": [0],
    "prompt_logprob_token_ids": [],
    "trace_decode_token_ids": [],
    "watermarking": [False],
}


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


class RequestOutputKind(Enum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # everything, once


@dataclass
class RepetitionDetectionParams:
    """Ends a choice whose last tokens are one pattern, `min_count` times in a row."""

    max_pattern_size: int = 0  # in tokens; 0 is off
    min_pattern_size: int = 0
    min_count: int = 0


@dataclass(kw_only=True)
class SamplingParams:
    """The arguments mean what vLLM's do."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16  # None is as many as fit
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    truncate_prompt_tokens: int | None = None  # keep so many; -1 is as many as fit
    structured_outputs: StructuredOutputsParams | None = None
    truncation_side: Literal["left", "right"] | None = None  # the side that is cut off; None is the left
    repetition_detection: RepetitionDetectionParams | None = None
    skip_reading_prefix_cache: bool | None = None
    thinking_token_budget: int | None = None  # reasoning is closed after so many tokens; -1 is no limit
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    # These change no result here.
    flat_logprobs: bool = False
    output_text_buffer_length: int = 0
    routed_experts_prompt_start: int = 0
    skip_clone: bool = False
    spaces_between_special_tokens: bool = True
    stream_interval: int | None = None

    # See `UNSUPPORTED`.
    bad_words: list[str] | None = None
    extra_args: dict[str, Any] | None = None
    logprob_token_ids: list[int] | None = None
    prompt_logprob_start: int | None = None
    prompt_logprob_token_ids: list[list[int]] | None = None
    trace_decode_token_ids: list[int] | None = None
    watermarking: bool | None = None

    def clone(self) -> Self:
        """A copy that shares nothing with this one."""
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


@dataclass(frozen=True)
class LoRARequest:
    """Names the adapter of a request. Its files are read once for each id and path, or again with `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False
