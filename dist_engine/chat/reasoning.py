"""Where a prompt leaves the reply's reasoning. A template can open it or close it, and so can a continued message."""

from dataclasses import dataclass

from dist_engine.chat.formats import HARMONY_ANSWERS, HARMONY_REASONING, THINK, ReasoningFormat
from dist_engine.chat.messages import Message


@dataclass(frozen=True, kw_only=True)
class ReplyStart:
    """The state in which the prompt leaves a reply."""

    reasoning: ReasoningFormat | None = None  # None if no reasoning can come
    prefill: str = ""  # the reply so far
    may_reason: bool = False  # the reasoning is not over
    is_reasoning: bool = False  # the reasoning is open


def start_of_reply(form: ReasoningFormat | None, prompt: str, prefill: str) -> ReplyStart:
    """Work out where the reply starts. `prefill` is what a continued message has written of it."""
    if form is None:
        return ReplyStart(prefill=prefill)
    if _is_reasoning(form, prefill):
        return ReplyStart(reasoning=form, prefill=prefill, may_reason=True, is_reasoning=True)
    if form == HARMONY_REASONING:
        if prefill:
            return ReplyStart(reasoning=form, prefill=HARMONY_ANSWERS[0] + prefill)
        return ReplyStart(reasoning=form, may_reason=not _has_closed(prompt, form))
    if prefill:
        return ReplyStart(prefill=prefill.rpartition(form.closings[0])[2])
    if _has_closed(prompt, form):
        return ReplyStart(reasoning=form if form.anywhere else None)
    # A model that always reasons needs no tag of its own.
    if form.implied or ends_with(prompt, form.openings):
        return ReplyStart(reasoning=form, prefill=form.openings[0], may_reason=True, is_reasoning=True)
    return ReplyStart(reasoning=form, may_reason=True)


def ends_with(prompt: str, tags: tuple[str, ...]) -> bool:
    """Whether a prompt ends with one of the tags, apart from white space."""
    return prompt.rstrip().endswith(tuple(tag.rstrip() for tag in tags))


def _has_closed(prompt: str, form: ReasoningFormat) -> bool:
    """Whether a prompt ends after the reply's reasoning.

    Every Harmony message ends with the closing tag, so there only empty reasoning counts.
    """
    return ends_with(prompt, (form.empty,) if form is HARMONY_REASONING else form.closings)


def without_reasoning(prompt: str, form: ReasoningFormat | None, has_switch: bool) -> str:
    """The prompt with the reply's reasoning closed, for a request that wants none.

    Some models reason whatever the template is told, unless their reasoning is over already. `has_switch` says
    whether the template can turn reasoning off itself.
    """
    tags = form or THINK
    if ends_with(prompt, tags.openings):
        return prompt + tags.closings[0]
    if form and not has_switch and not _has_closed(prompt, form):
        return prompt + form.empty
    return prompt


def _is_reasoning(form: ReasoningFormat, prefill: str) -> bool:
    return prefill.lstrip().startswith(form.openings) and not any(tag in prefill for tag in form.closings)


def unfinished_reasoning(messages: list[Message], form: ReasoningFormat) -> str | None:
    """The final message's reasoning, if it has got no further than that."""
    last = messages[-1]
    if last.role != "assistant" or last.calls or len(messages) == 1:
        return None
    if _is_reasoning(form, last.content):
        content = last.content.lstrip()
        opening = next(tag for tag in form.openings if content.startswith(tag))
        return content.removeprefix(opening)
    return last.reasoning if last.reasoning and not last.content else None
