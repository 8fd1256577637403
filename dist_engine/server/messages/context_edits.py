"""`context_management`: clears old thinking and old tool results from a conversation before the model reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, field, structs

from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Chat
from dist_engine.server.decoding import Json, read_tagged
from dist_engine.server.translation import tool_call

CLEARED_RESULT = "[This result was cleared to save space.]"
_MAX_EDITS = 2  # one of each type, since each costs a count of the whole prompt
_Count = Annotated[int, Meta(ge=0)]


class _Amount(Struct):
    value: _Count


class _Trigger(Struct):
    type: Literal["input_tokens", "tool_uses"]
    value: _Count


class _ThinkingTurns(Struct):
    type: Literal["thinking_turns", "all"]
    value: Annotated[int, Meta(ge=1)] = 1


# The defaults are Anthropic's.
class _ClearThinking(Struct):
    type: str
    keep: Literal["all"] | _ThinkingTurns = field(default_factory=lambda: _ThinkingTurns("thinking_turns"))


class _ClearToolUses(Struct):
    type: str
    trigger: _Trigger = field(default_factory=lambda: _Trigger("input_tokens", 100_000))
    keep: _Amount = field(default_factory=lambda: _Amount(3))
    clear_at_least: _Amount | None = None  # tokens
    clear_tool_inputs: bool | list[str] | None = None
    exclude_tools: list[str] | None = None


_EDITS = {"clear_thinking_20251015": _ClearThinking, "clear_tool_uses_20250919": _ClearToolUses}


@dataclass
class CountedChat:
    """A chat request with the number of tokens in its prompt. They are counted only if that is needed."""

    chat: Chat
    count_tokens: Callable[[Chat], int]

    @cached_property
    def tokens(self) -> int:
        return self.count_tokens(self.chat)

    def with_messages(self, messages: list[Json]) -> "CountedChat":
        return CountedChat(structs.replace(self.chat, messages=messages), self.count_tokens)


def apply_edits(context: CountedChat, edits: list[Json]) -> tuple[CountedChat, list[Json]]:
    """Apply the edits in turn. Returns the edited request, and the reply's `applied_edits`."""
    if len(edits) > _MAX_EDITS:
        raise InvalidRequest(f"context_management has more than {_MAX_EDITS} edits.", "context_management")
    applied: list[Json] = []
    for index, given in enumerate(edits):
        edit = read_tagged(given, _EDITS, f"context_management.edits[{index}]")
        if isinstance(edit, _ClearThinking):
            edited, cleared = _clear_thinking(context, edit)
            count_name = "cleared_thinking_turns"
        else:
            edited, cleared = _clear_tool_uses(context, edit)
            count_name = "cleared_tool_uses"
        if cleared:
            cleared_tokens = context.tokens - edited.tokens
            applied.append({"type": edit.type, count_name: cleared, "cleared_input_tokens": cleared_tokens})
            context = edited
    return context, applied


def _clear_thinking(context: CountedChat, edit: _ClearThinking) -> tuple[CountedChat, int]:
    """Returns the context without its older thinking, and from how many turns that was cleared."""
    if edit.keep == "all" or edit.keep.type == "all":
        return context, 0
    messages = [dict(message) for message in context.chat.messages]
    turns: list[list[Json]] = [[]]  # the messages with thinking, in each turn of the assistant
    previous_role = None
    for message in messages:
        if message["role"] == "user" and previous_role != "tool":  # text beside results does not end a tool loop
            turns.append([])
        if "reasoning" in message:
            turns[-1].append(message)
        previous_role = message["role"]
    turns_with_thinking = [turn for turn in turns if turn]
    old_turns = turns_with_thinking[: -edit.keep.value]
    for turn in old_turns:
        for message in turn:
            del message["reasoning"]
    return context.with_messages(messages), len(old_turns)


def _clear_tool_uses(context: CountedChat, edit: _ClearToolUses) -> tuple[CountedChat, int]:
    """Returns the context without its older tool results, and how many were cleared."""
    calls = [call for message in context.chat.messages for call in message.get("tool_calls", ())]
    excluded = set(edit.exclude_tools or ())
    old_calls = calls[: max(len(calls) - edit.keep.value, 0)]
    # The tool's name for each call whose result is to be cleared, by the call's id.
    names = {call["id"]: call["function"]["name"] for call in old_calls if call["function"]["name"] not in excluded}
    if not names:
        return context, 0
    size = len(calls) if edit.trigger.type == "tool_uses" else context.tokens
    if size <= edit.trigger.value:
        return context, 0

    tools_losing_input = set(names.values()) if edit.clear_tool_inputs is True else set(edit.clear_tool_inputs or ())
    empty_calls = {
        call_id: tool_call(call_id, name, {}) for call_id, name in names.items() if name in tools_losing_input
    }
    messages = [dict(message) for message in context.chat.messages]
    for message in messages:
        if message.get("tool_call_id") in names:
            message["content"] = CLEARED_RESULT
        if "tool_calls" in message:
            message["tool_calls"] = [empty_calls.get(call["id"], call) for call in message["tool_calls"]]
    edited = context.with_messages(messages)
    if edit.clear_at_least and context.tokens - edited.tokens < edit.clear_at_least.value:
        return context, 0
    return edited, len(names)
