"""Rewrites a conversation into one that a template renders whole, and changes only what that template needs."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, Literal

from dist_engine.chat.formats import HERMES, KIMI_K2, THINK, ReasoningFormat, ToolFormat, fill
from dist_engine.chat.messages import Message, ToolCall

# The content of a turn that is there only because the template insists on one. Some refuse an empty one.
FILLER = " "


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a template needs of a conversation. With none of these, it gets the messages as they are."""

    system_in_user: bool = False  # it has no system role
    one_system: bool = False  # it takes one system message, at the start
    system_in_results: bool = False  # a system message among tool results would change or lose something else
    alternation: bool = False  # user and assistant take turns
    user_first: bool = False  # the user speaks before the assistant
    some_user: bool = False  # there is a user's message
    some_content: bool = False  # an assistant's message cannot be empty
    ids: Literal["any", "nine characters", "numbered"] = "any"  # the form of a call's id
    text_arguments: bool = False  # a call's arguments are JSON text, and not an object
    null_content: bool = False  # empty content beside calls is None
    calls_in_content: bool = False  # it does not know calls
    content_apart: bool = False  # a message has content or calls, and not both
    mixed_calls_in_content: bool = False  # a turn has content or calls, however it is split
    single_calls: bool = False  # a message has at most one call
    results_in_user: bool = False  # it has no tool role
    results_follow_calls: bool = False  # a result stands only after its call
    named_results: bool = False  # a result has its function's `name`
    reasoning: Literal["reasoning_content", "thinking", "content"] = "reasoning_content"  # the field that it reads


def fit(
    messages: list[Message], needs: Needs, calls: ToolFormat = HERMES, reasoning: ReasoningFormat = THINK
) -> list[dict[str, Any]]:
    """Rewrite messages to meet a template's needs, and return them as the template takes them.

    `calls` and `reasoning` are the formats in which to write what the template cannot write itself.
    """
    if needs.reasoning == "content":
        messages = _with_reasoning_in_content(messages, reasoning)
    messages = _fit_ids(messages, needs)
    messages = _fit_system(messages, needs)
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
    messages = _with_missing_turns(messages, needs)
    return [_as_dict(message, needs) for message in messages]


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merged(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    """Join neighbours that have the same role into one message, for these roles."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role in roles and len(run) > 1:
            content = _join(*(message.content for message in run))
            reasoning = _join(*(message.reasoning for message in run))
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
                renamed = replace(call, id=_new_id(call.id, call.name, taken, needs))
                calls.append(renamed)
                taken.add(renamed.id)
                unanswered[call.id].append(renamed)
            message = replace(message, calls=tuple(calls))
        elif message.role == "tool":
            message = _link_result(message, unanswered[message.call_id], taken, needs)
        fitted.append(message)
    return fitted


def _link_result(message: Message, calls: deque[ToolCall], taken: set[str], needs: Needs) -> Message:
    """Give a result the new id and the name of its call.

    `calls` are those that had the result's id. They are answered in turn, and the last takes any further results.
    """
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
    """An id that is not taken and that the template accepts: the old one if possible."""
    index = len(taken)
    if needs.ids == "numbered":
        return fill(KIMI_K2.name, name=name, index=str(index))
    has_nine_characters = len(old) == 9 and old.isascii() and old.isalnum()
    if old not in taken and (needs.ids == "any" or has_nine_characters):
        return old
    counted_id = f"call{index:05}"
    if counted_id not in taken:
        return counted_id
    return hashlib.sha256(f"{index}{name}".encode(errors="surrogatepass")).hexdigest()[:9]


def _fit_system(messages: list[Message], needs: Needs) -> list[Message]:
    """Give system messages a role that the template takes. A later one stays at its place in the conversation."""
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
        first_two = _merged([replace(first, role="user"), *rest[:1]], ("user",))
        return first_two + rest[1:]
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
    """Leave each message its first call. A further call becomes a message of its own, just before its result."""
    postponed: deque[ToolCall] = deque()
    for message in messages:
        if message.role != "tool":  # no more results come
            while postponed:
                yield Message("assistant", calls=(postponed.popleft(),))
        elif postponed and postponed[0].id == message.call_id:
            yield Message("assistant", calls=(postponed.popleft(),))
        postponed.extend(message.calls[1:])
        yield replace(message, calls=message.calls[:1])
    for call in postponed:
        yield Message("assistant", calls=(call,))


def _fit_results(messages: list[Message], needs: Needs) -> list[Message]:
    """Turn each result that the template has no place for into a user's message."""
    result = []
    open_calls = set[str]()
    for message in messages:
        if message.role != "tool":
            open_calls = {call.id for call in message.calls}
        elif needs.results_in_user or (needs.results_follow_calls and message.call_id not in open_calls):
            message = Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
            open_calls = set()
        result.append(message)
    return result


def _with_calls_in_content(message: Message, form: ToolFormat) -> Message:
    if not message.calls:
        return message
    written = form.write([(call.name, call.arguments) for call in message.calls])
    return replace(message, content=_join(message.content, written), calls=())


def _with_reasoning_in_content(messages: list[Message], form: ReasoningFormat) -> list[Message]:
    """Write the reasoning since the user last spoke into the content. Models are trained without any from before."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    fitted = messages[:last_user]
    for message in messages[last_user:]:
        if message.reasoning:
            reasoning = form.openings[0] + message.reasoning + form.closings[0]
            message = replace(message, content=reasoning + message.content)
        fitted.append(message)
    return fitted


def _content_apart(messages: list[Message], needs: Needs) -> Iterator[Message]:
    """Split each message that has both content and calls into two."""
    answers = [index for index, message in enumerate(messages) if message.role == "assistant" and not message.calls]
    last_answer = max(answers, default=-1)
    for index, message in enumerate(messages):
        if not message.calls:
            yield message
            continue
        if message.content.strip():
            # To gpt-oss, a message without calls is the answer, and ends the turn's reasoning. So in a turn that is not
            # over, the content joins the reasoning instead.
            if needs.reasoning == "thinking" and index > last_answer:
                message = replace(message, reasoning=_join(message.reasoning, message.content))
            else:
                yield replace(message, calls=(), reasoning="")
        yield replace(message, content="")


def _with_missing_turns(messages: list[Message], needs: Needs) -> list[Message]:
    """Insert filler messages where the template insists on a turn."""
    system = list(takewhile(lambda message: message.role == "system", messages))
    dialogue = messages[len(system) :]
    lacks_first_user = needs.user_first and dialogue and dialogue[0].role != "user"
    lacks_any_user = needs.some_user and not any(message.role == "user" for message in dialogue)
    if lacks_first_user or lacks_any_user:
        dialogue = [Message("user", FILLER), *dialogue]
    if needs.alternation:
        dialogue = list(_alternating(dialogue))
    return system + dialogue


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Make user and assistant take turns. The assistant's turn ends with its answer, and not with a call."""
    expected_role = "user"
    for message in messages:
        if message.role in ("user", "assistant"):
            if message.role != expected_role:
                yield Message(expected_role, FILLER)
            expected_role = "assistant" if message.role == "user" or message.calls else "user"
        yield message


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
