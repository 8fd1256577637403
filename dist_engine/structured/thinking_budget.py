"""Describes a request's reasoning to the replica, which closes it at `thinking_token_budget`."""

from dist_engine.chat.formats import HARMONY_REASONING, REASONING_FORMATS, THINK, ReasoningFormat
from dist_engine.chat.reasoning import ends_with
from dist_engine.chat.request import Turn
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Sampling, ThinkingBudget, TokenIds
from dist_engine.structured.vocabulary import TokenSource

_PARAM = "thinking_token_budget"
_PROMPT_TAIL = 32  # tokens, which hold any opening tag and the white space after it


def thinking_budget(
    budget: int | None, sampling: Sampling, prompt: TokenIds, tokenizer: TokenSource | None, turn: Turn | None
) -> ThinkingBudget | None:
    """The `Sampling.thinking` for a validated `thinking_token_budget`. None if there is nothing to limit."""
    if budget is None or budget == -1 or budget >= sampling.max_tokens:
        return None
    if tokenizer is None:
        raise InvalidRequest(f"{_PARAM} needs a tokenizer, and --skip-tokenizer-init is set.", _PARAM)

    if turn and turn.reply.reasoning:
        form = turn.reply.reasoning
        is_open = turn.is_reasoning
    else:
        form = _format_in_vocabulary(tokenizer)
        tail = b"".join(map(tokenizer.token_bytes, prompt[-_PROMPT_TAIL:]))
        is_open = ends_with(tail.decode(errors="replace"), form.openings)

    closing_ids = tokenizer.encode(form.closings[0], add_special_tokens=False)
    if sampling.allowed_ids and not set(closing_ids).issubset(sampling.allowed_ids):
        raise InvalidRequest(f"{_PARAM} needs allowed_token_ids to hold {closing_ids}, which end reasoning.", _PARAM)
    reopening_ids = []
    if form == HARMONY_REASONING:  # in which one message of reasoning can follow another
        reopening_ids = tokenizer.encode(form.openings[0], add_special_tokens=False)[:2]
    return ThinkingBudget(
        max_tokens=int(budget),
        is_open=is_open,
        openings=[tag.encode() for tag in form.openings],
        closings=[tag.encode() for tag in form.closings],
        closing_ids=closing_ids,
        reopening_ids=reopening_ids,
    )


def _format_in_vocabulary(tokenizer: TokenSource) -> ReasoningFormat:
    """Guess the format, where no reasoning parser names it: the first whose tags are added tokens, or `<think>`."""
    added = tuple(tokenizer.token_text(token) for token in tokenizer.added_ids)
    for form in REASONING_FORMATS.values():
        if form.openings[0].startswith(added) and form.closings[0].startswith(added):
            return form
    return THINK
