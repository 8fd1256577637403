"""Rewrites a conversation into one that a template renders whole, and changes only what that template needs."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

from dist_engine.chat.formats import HERMES, KIMI_K2, THINK, ReasoningFormat, ToolFormat, fill
from dist_engine.chat.messages import Message, ToolCall

# The content of a turn that is there only because the template insists on one. Some refuse an empty one.
FILLER = " "


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a template needs of a conversation. With none of these, it gets the messages as they are."""

    system_in_user: bool = False  # it has no system role
    one_system: bool = False  # it has one, at the start
    system_in_results: bool = False  # a system message among tool results would change or lose something else
    alternation: bool = False  # user and assistant take turns
    user_first: bool = False
    some_user: bool = False
    some_content: bool = False  # an assistant's message cannot be empty
    ids: Literal["any", "nine characters", "numbered"] = "any"
    text_arguments: bool = False
    null_content: bool = False  # beside calls
    calls_in_content: bool = False  # it does not know calls
    content_apart: bool = False  # a message has content or calls
    mixed_calls_in_content: bool = False  # a turn has content or calls, however it is split
    single_calls: bool = False
    results_in_user: bool = False  # it has no tool role
    results_follow_calls: bool = False
    named_results: bool = False  # a result has its function's `name`
    reasoning: Literal["reasoning_content", "thinking", "content"] = "reasoning_content"  # the field that it reads


def fit(
    messages: list[Message], needs: Needs, calls: ToolFormat = HERMES, reasoning: ReasoningFormat = THINK
) -> list[dict[str, Any]]:
    """The formats are for what the template cannot write itself."""
    if needs.reasoning == "content":
        messages = _with_reasoning_in_content(messages, reasoning)
    messages = _fit_system(_fit_ids(messages, needs), needs)
    if needs.single_calls:
        messages = list(_one_call_each(messages))
    if needs.mixed_calls_in_content:
        messages = [
            _with_calls_in_content(message, calls) if message.content.strip() else message for message in messages
        ]
    messages = _fit_results(messages, needs)
    if needs.calls_in_content:
        messages = [_with_calls_in_content(message, calls) for message in messages]
    if needs.alternation:
        messages = _merged(messages, ("user", "assistant"))
    if needs.content_apart:
        messages = list(_content_apart(messages, needs))
    return [_as_dict(message, needs) for message in _with_missing_turns(messages, needs)]


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merged(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    """Neighbours that have the same one of these roles become one message."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role in roles and len(run) > 1:
            content = _join(*(x.content for x in run))
            reasoning = _join(*(x.reasoning for x in run))
            calls = tuple(call for message in run for call in message.calls)
            run = [replace(run[-1], content=content, reasoning=reasoning, calls=calls)]
        result += run
    return result


def _fit_ids(messages: list[Message], needs: Needs) -> list[Message]:
    """Give each call an id of its own that the template takes, and each result that of its call.

    Templates look up a result's function by the id, and clients repeat ids. A new id depends only on earlier messages,
    so that a longer conversation keeps its prefix.
    """
    fitted = []
    taken: set[str] = set()
    unanswered: defaultdict[str, deque[ToolCall]] = defaultdict(deque)  # by the client's id
    for message in messages:
        if message.calls:
            unanswered.clear()
            calls = []
            for call in message.calls:
                calls.append(replace(call, id=_new_id(call.id, call.name, taken, needs)))
                taken.add(calls[-1].id)
                unanswered[call.id].append(calls[-1])
            message = replace(message, calls=tuple(calls))
        elif message.role == "tool":
            message = _as_result(message, unanswered[message.call_id], taken, needs)
        fitted.append(message)
    return fitted


def _as_result(message: Message, calls: deque[ToolCall], taken: set[str], needs: Needs) -> Message:
    """`calls` are those that had the result's id. The last of them takes any further results."""
    if calls:
        call = calls.popleft() if len(calls) > 1 else calls[0]
        call_id = call.id
        name = call.name
    else:
        name = "unknown"
        call_id = message.call_id if needs.ids == "any" else _new_id(message.call_id, name, taken, needs)
    extra = {"name": name, **message.extra} if needs.named_results else message.extra
    return replace(message, call_id=call_id, extra=extra)


def _new_id(old: str, name: str, taken: set[str], needs: Needs) -> str:
    index = len(taken)
    if needs.ids == "numbered":
        return fill(KIMI_K2.name, name=name, index=str(index))
    has_nine_characters = len(old) == 9 and old.isascii() and old.isalnum()
    if old not in taken and (needs.ids == "any" or has_nine_characters):
        return old
    if f"call{index:05}" not in taken:
        return f"call{index:05}"
    return hashlib.sha256(f"{index}{name}".encode(errors="surrogatepass")).hexdigest()[:9]


def _fit_system(messages: list[Message], needs: Needs) -> list[Message]:
    """A later instruction stays where it was given."""
    has_one_place = needs.one_system or needs.system_in_user
    if not (has_one_place or needs.system_in_results):
        return messages
    if not needs.results_in_user:
        messages = _with_system_in_results(messages)
    if not has_one_place:
        return messages
    first, *rest = _merged(messages, ("system",))
    rest = [replace(message, role="user") if message.role == "system" else message for message in rest]
    if first.role == "system" and needs.system_in_user:
        return [*_merged([replace(first, role="user"), *rest[:1]], ("user",)), *rest[1:]]
    return [first, *rest]


def _with_system_in_results(messages: list[Message]) -> list[Message]:
    """Append a system message to the tool result before it. As a user's, it would end the turn and its reasoning."""
    fitted: list[Message] = []
    for is_system, group in groupby(messages, lambda message: message.role == "system"):
        if is_system and fitted and fitted[-1].role == "tool":
            content = _join(fitted[-1].content, *(message.content for message in group))
            fitted[-1] = replace(fitted[-1], content=content)
        else:
            fitted += group
    return fitted


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each further call becomes a message after the result of the one before."""
    waiting: list[ToolCall] = []  # in reverse
    for message in messages:
        if message.role != "tool" or any(call.id == message.call_id for call in waiting[-1:]):
            count = len(waiting) if message.role != "tool" else 1
            yield from (Message("assistant", calls=(waiting.pop(),)) for _ in range(count))
        if message.calls:
            waiting = list(message.calls[:0:-1])
        yield replace(message, calls=message.calls[:1])
    yield from (Message("assistant", calls=(call,)) for call in reversed(waiting))


def _fit_results(messages: list[Message], needs: Needs) -> list[Message]:
    """A result that the template has no place for is given by the user."""
    result = []
    open_calls = set[str]()
    for message in messages:
        if message.role != "tool":
            open_calls = {call.id for call in message.calls}
        elif needs.results_in_user or (needs.results_follow_calls and message.call_id not in open_calls):
            message, open_calls = Message("user", f"<tool_response>\n{message.content}\n</tool_response>"), set()
        result.append(message)
    return result


def _with_calls_in_content(message: Message, form: ToolFormat) -> Message:
    if not message.calls:
        return message
    written = form.write([(call.name, call.arguments) for call in message.calls])
    return replace(message, content=_join(message.content, written), calls=())


def _with_reasoning_in_content(messages: list[Message], form: ReasoningFormat) -> list[Message]:
    """Only since the user last spoke: models are trained without the reasoning of turns that are over."""
    start = max((n for n, message in enumerate(messages) if message.role == "user"), default=0)
    return [
        replace(message, content=form.openings[0] + message.reasoning + form.closings[0] + message.content)
        if message.reasoning and n >= start
        else message
        for n, message in enumerate(messages)
    ]


def _content_apart(messages: list[Message], needs: Needs) -> Iterator[Message]:
    answered = max((n for n, x in enumerate(messages) if x.role == "assistant" and not x.calls), default=-1)
    for n, message in enumerate(messages):
        if message.calls and message.content.strip():
            # To gpt-oss a message without calls is the answer, and ends the turn's reasoning, so that must wait.
            if needs.reasoning == "thinking" and n > answered:
                message = replace(message, reasoning=_join(message.reasoning, message.content))
            else:
                yield replace(message, calls=(), reasoning="")
        yield replace(message, content="") if message.calls else message


def _with_missing_turns(messages: list[Message], needs: Needs) -> list[Message]:
    start = next((n for n, message in enumerate(messages) if message.role != "system"), len(messages))
    head = messages[:start]
    rest = messages[start:]
    lacks_first = needs.user_first and rest and rest[0].role != "user"
    if lacks_first or (needs.some_user and not any(message.role == "user" for message in rest)):
        rest = [Message("user", FILLER), *rest]
    if not needs.alternation:
        return head + rest
    # Calls and their results do not count as turns: the assistant's turn ends with its answer.
    turn = "user"
    for message in rest:
        if message.role in ("user", "assistant"):
            if message.role != turn:
                head.append(Message(turn, FILLER))
            turn = "assistant" if message.role == "user" or message.calls else "user"
        head.append(message)
    return head


def _as_dict(message: Message, needs: Needs) -> dict[str, Any]:
    result: dict[str, Any] = {**message.extra, "role": message.role, "content": message.content}
    if message.reasoning and needs.reasoning != "content":
        result |= dict.fromkeys(("reasoning", needs.reasoning), message.reasoning)
    if message.call_id:
        result["tool_call_id"] = message.call_id
    if message.calls:
        result["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.text if needs.text_arguments else call.arguments},
            }
            for call in message.calls
        ]
        if needs.null_content and not message.content:
            result["content"] = None
    elif needs.some_content and message.role == "assistant" and not message.content:
        result["content"] = FILLER
    return result
