"""Limits on what one request can grow into, over all its choices."""

from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.errors import InvalidRequest

MAX_CHOICES = 8192
MAX_SIZE = 1 << 24  # prompt tokens, listed ids and characters of grammar
MAX_LOGPROBS = 1 << 22


def check_request_size(requests: list[TokenizedRequest], n: int) -> None:
    """Refuse a request that is too large once each of its prompts has `n` choices.

    Each choice has its own copy of the prompt, the settings and the log-probabilities, so a small body can become huge.
    """
    choices = len(requests) * n
    if choices > MAX_CHOICES:
        raise InvalidRequest(f"The prompts times n make {choices} choices; the limit is {MAX_CHOICES}.", "n")

    sampling = requests[0].sampling
    prompt_tokens = n * sum(len(request.prompt) for request in requests)
    settings = (sampling.grammar or "", sampling.logit_bias, sampling.allowed_ids, sampling.stop_ids)
    size = prompt_tokens + choices * sum(map(len, settings))
    if size > MAX_SIZE:
        raise InvalidRequest(
            f"Over all its choices, this request holds {size} prompt tokens, listed ids and characters of grammar. "
            f"The limit is {MAX_SIZE}: send several requests.",
            "n",
        )

    logprobs = count_logprobs(prompt_tokens, sampling.prompt_logprobs)
    if logprobs > MAX_LOGPROBS:
        raise InvalidRequest(
            f"Over all its choices, this request asks for {logprobs} log-probabilities of prompt tokens. "
            f"The limit is {MAX_LOGPROBS}: ask for fewer, or send several requests.",
            "prompt_logprobs",
        )


def count_logprobs(tokens: int, top: int | None) -> int:
    """How many log-probabilities some tokens have, with `top` alternatives for each. None asks for none at all."""
    return 0 if top is None else tokens * (1 + top)
