"""The one request validator. What passes it cannot harm the engine or another request."""

import math
import operator
from array import array
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from numbers import Real
from typing import Annotated, Any, cast

import msgspec
import numpy as np

from dist_engine.config.engine import EngineConfig
from dist_engine.engine.params import UNSUPPORTED, RepetitionDetectionParams, RequestOutputKind, SamplingParams
from dist_engine.errors import InvalidRequest, PromptTooLong
from dist_engine.protocol import Sampling, TokenIds

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_PATTERN_SIZE = 2048
_MAX_LOGIT_BIAS = 100.0
# Beyond these a value acts as its limit would, and within them no product overflows float32.
_GREEDY_BELOW = 1e-5
_EXTREME = 1e12


def _shown(value: Any) -> str:
    """A value for a message, in 60 characters at most."""
    text = "a huge number" if isinstance(value, int) and abs(value) > 10**30 else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _number(name: str, value: Any, low: float, high: float = math.inf, above: bool = False) -> float:
    """A finite number from `low` to `high`. With `above`, it cannot be `low` itself."""
    if isinstance(value, Real) and abs(cast(float, value)) < 2**1023:  # a larger integer is no float
        number = float(value)
        is_high_enough = number > low if above else number >= low
        if is_high_enough and number <= high:
            return number
    wanted = "a finite number"
    if low > -math.inf:
        wanted += f" above {low:g}" if above else f" at least {low:g}"
    if high < math.inf:
        wanted += f" and at most {high:g}"
    raise InvalidRequest(f"{name} must be {wanted}, but is {_shown(value)}.", name)


def _integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """An integer from `low` to `high`. NumPy's and torch's integers count too."""
    if hasattr(value, "__index__"):
        number = operator.index(value)
        if low <= number <= high:
            return number
    bounds = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
    raise InvalidRequest(f"{name} must be an integer {bounds}, but is {_shown(value)}.", name)


def _optional_integer(name: str, value: Any, low: int, high: float = math.inf) -> int | None:
    return None if value is None else _integer(name, value, low, high)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@cache
def _ids_type(vocab_size: int) -> Any:
    return list[Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]]


def check_token_ids(name: str, values: Iterable[Any], vocab_size: int) -> list[int]:
    """The values as a list of plain integers, all in the vocabulary."""
    with suppress(msgspec.ValidationError):  # ten times as fast as what follows, for a list of plain valid ids
        return msgspec.convert(values, _ids_type(vocab_size))
    try:
        ids = list(map(operator.index, values))
    except TypeError:
        raise InvalidRequest(f"{name} must be a list of integers.", name) from None
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise InvalidRequest(f"{name} holds token id {_shown(wrong)}, outside 0 to {vocab_size - 1}.", name)
    return ids


def check_prompt(ids: Iterable[Any], config: EngineConfig) -> TokenIds:
    """The ids, which stay an array if they are one."""
    if isinstance(ids, array) and ids.typecode == "i" and ids:
        unsigned = np.frombuffer(ids, dtype=np.uint32)  # in which a negative id is huge
        if unsigned.max() < config.model.vocab_size:
            return ids[:]
    prompt = check_token_ids("prompt", ids, config.model.vocab_size)
    if not prompt:
        raise InvalidRequest("The prompt is empty. It needs at least 1 token.", "prompt")
    return prompt


def check_characters(count: int, longest_token: int, config: EngineConfig) -> None:
    """Refuse, without the seconds that tokenizing takes, a text that cannot fit."""
    if count > config.max_model_len * longest_token:
        message = f"{_context_limit_text(config)}, and a prompt of {count} characters cannot fit in that."
        raise PromptTooLong(message, tokens=math.ceil(count / longest_token), maximum=config.max_model_len - 1)


def _context_limit_text(config: EngineConfig) -> str:
    return f"This model's maximum context length is {config.max_model_len} tokens (--max-model-len)"


def check_truncation(params: SamplingParams, config: EngineConfig) -> int | None:
    """How many of a prompt's tokens to keep, or None for all."""
    keep = params.truncate_prompt_tokens
    if params.truncation_side not in (None, "left", "right"):
        side = _shown(params.truncation_side)
        raise InvalidRequest(f'truncation_side must be "left" or "right", but is {side}.', "truncation_side")
    if keep is None:
        return None
    if keep != -1:
        return _integer("truncate_prompt_tokens", keep, 1, config.max_model_len)
    output_len = 1 if params.max_tokens is None else _integer("max_tokens", params.max_tokens, 0)
    return max(config.max_model_len - output_len, 1)


def check_length(prompt_len: int, max_tokens: int | None, config: EngineConfig, exact: bool) -> int:
    """How many tokens to generate. Unless `exact`, a `max_tokens` that does not fit is cut to what does."""
    limit = config.max_model_len
    wanted = limit if max_tokens is None else _integer("max_tokens", max_tokens, 0)
    context = _context_limit_text(config)
    longest_prompt = limit - 1 if wanted else limit
    if prompt_len > longest_prompt:
        message = f"{context}, and a prompt of {prompt_len} tokens leaves no room for output."
        raise PromptTooLong(message, tokens=prompt_len, maximum=longest_prompt)
    if exact and max_tokens is not None and prompt_len + wanted > limit:
        message = (
            f"{context}. After a prompt of {prompt_len} tokens, max_tokens can be {limit - prompt_len} at most, "
            f"but is {_shown(wanted)}."
        )
        raise PromptTooLong(message, tokens=prompt_len, maximum=max(limit - wanted, 0), param="max_tokens")
    return min(wanted, limit - prompt_len)


def check_output_settings(params: SamplingParams, has_tokenizer: bool) -> None:
    """Check the settings that the front process applies, which no replica sees."""
    if not isinstance(params.output_kind, RequestOutputKind):
        raise InvalidRequest("output_kind must be a RequestOutputKind.", "output_kind")
    if params.repetition_detection is not None:
        _check_repetition_detection(params.repetition_detection)
    _check_stop_strings(params, has_tokenizer)


def _check_repetition_detection(detection: Any) -> None:
    name = "repetition_detection"
    if not isinstance(detection, RepetitionDetectionParams):
        raise InvalidRequest(f"{name} must be a RepetitionDetectionParams.", name)
    longest = _integer(f"{name}.max_pattern_size", detection.max_pattern_size, 0, MAX_PATTERN_SIZE)
    _integer(f"{name}.min_pattern_size", detection.min_pattern_size, 0, longest)
    _integer(f"{name}.min_count", detection.min_count, 2 if longest else 0, 2**31)


def _check_stop_strings(params: SamplingParams, has_tokenizer: bool) -> None:
    if not isinstance(params.stop, str | list | tuple | None):
        raise InvalidRequest("stop must be a string or a list of strings.", "stop")
    stops = params.stop_strings
    if len(stops) > MAX_STOP_STRINGS:
        raise InvalidRequest(f"stop holds {len(stops)} strings, and the limit is {MAX_STOP_STRINGS}.", "stop")
    if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise InvalidRequest(f"Each stop string must have 1 to {MAX_STOP_LENGTH} characters.", "stop")
    if stops and not (has_tokenizer and params.detokenize):
        raise InvalidRequest("Stop strings need text, and there is no tokenizer or detokenize is off.", "stop")


def check_sampling(params: SamplingParams, config: EngineConfig, end_tokens: frozenset[int]) -> Sampling:
    """Check the settings that a replica applies. A request's choices share them, but for the seed and the length."""
    vocab_size = config.model.vocab_size
    for name, harmless in UNSUPPORTED.items():
        value = getattr(params, name)
        if value is not None and value not in harmless:
            raise InvalidRequest(f"{name} is not supported.", name)
    _integer("n", params.n, 1, MAX_CHOICES)
    _optional_integer("seed", params.seed, -(2**63), 2**64 - 1)
    _optional_integer("thinking_token_budget", params.thinking_token_budget, -1)
    temperature = _number("temperature", params.temperature, 0)
    top_k = _integer("top_k", params.top_k, -1)
    repetition_penalty = _number("repetition_penalty", params.repetition_penalty, 0, above=True)
    stop_ids = frozenset(check_token_ids("stop_token_ids", params.stop_token_ids or (), vocab_size))
    if not params.ignore_eos:
        stop_ids |= end_tokens
    logprobs = _optional_integer("logprobs", params.logprobs, 0, config.settings.max_logprobs)
    prompt_logprobs = _optional_integer("prompt_logprobs", params.prompt_logprobs, 0, config.settings.max_logprobs)

    max_tokens = config.max_model_len if params.max_tokens is None else _integer("max_tokens", params.max_tokens, 0)
    min_tokens = _integer("min_tokens", params.min_tokens, 0, min(max_tokens, config.max_model_len))
    forbidden_at_first = stop_ids if min_tokens else frozenset()
    if len(forbidden_at_first) >= vocab_size:
        raise InvalidRequest("Every token is a stop token, so min_tokens leaves none to sample.", "stop_token_ids")
    routed_start = _integer("routed_experts_prompt_start", params.routed_experts_prompt_start, 0, 2**31 - 1)
    return Sampling(
        min_tokens=min_tokens,
        logit_bias=_logit_bias(params.logit_bias or {}, vocab_size),
        allowed_ids=_allowed_ids(params.allowed_token_ids, forbidden_at_first, vocab_size),
        temperature=0.0 if temperature < _GREEDY_BELOW else min(temperature, _EXTREME),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=_number("top_p", params.top_p, 0, 1, above=True),
        min_p=_number("min_p", params.min_p, 0, 1),
        repetition_penalty=_clamp(repetition_penalty, 1 / _EXTREME, _EXTREME),
        presence_penalty=_number("presence_penalty", params.presence_penalty, -2, 2),
        frequency_penalty=_number("frequency_penalty", params.frequency_penalty, -2, 2),
        stop_ids=stop_ids,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        routed_experts_start=routed_start if config.settings.enable_return_routed_experts else None,
    )


def _logit_bias(bias: Any, vocab_size: int) -> dict[int, float]:
    try:
        ids = [int(key) if isinstance(key, str) else key for key in bias.keys()]  # noqa: SIM118 - a list must fail
    except (AttributeError, ValueError):
        raise InvalidRequest("logit_bias must map token ids to numbers.", "logit_bias") from None
    checked = {}
    for token, value in zip(check_token_ids("logit_bias", ids, vocab_size), bias.values(), strict=True):
        checked[token] = _clamp(_number("logit_bias", value, -math.inf), -_MAX_LOGIT_BIAS, _MAX_LOGIT_BIAS)
    return checked


def _allowed_ids(ids: Any, forbidden_at_first: frozenset[int], vocab_size: int) -> list[int]:
    if ids is None:
        return []
    allowed = set(check_token_ids("allowed_token_ids", ids, vocab_size))
    if allowed <= forbidden_at_first:
        cause = "holds only stop tokens, which min_tokens forbids" if allowed else "is empty"
        raise InvalidRequest(f"allowed_token_ids {cause}.", "allowed_token_ids")
    return sorted(allowed)


def check_priority(priority: Any, config: EngineConfig) -> int:
    """Any integer of 64 bits, as in vLLM. One that the scheduling policy would not obey is refused."""
    number = _integer("priority", priority, -(2**63), 2**63 - 1)
    if number != 0 and config.settings.scheduling_policy != "priority":
        raise InvalidRequest(f"priority is {number}, but all except 0 need --scheduling-policy priority.", "priority")
    return number
