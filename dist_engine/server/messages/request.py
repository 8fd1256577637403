"""Translates a Messages request into a chat request."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from dist_engine.chat.content import MEDIA_PARTS, content_text, result_text
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Chat, JsonSchema, ResponseFormat
from dist_engine.server.decoding import Json, read_tagged
from dist_engine.server.messages.body import InputMessage, Messages
from dist_engine.server.messages.signatures import thinking_in
from dist_engine.server.messages.tools import MessagesToolbox
from dist_engine.server.translation import as_chat, tool_call, tool_result

# Claude Code starts its system prompt with this line, which differs in each request and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n*")


class _TextBlock(Struct):
    text: str


class _ThinkingBlock(Struct):
    thinking: str
    signature: str | None = None


class _RedactedBlock(Struct):
    """Thinking that only Anthropic can read."""


class _ToolUseBlock(Struct):
    id: str
    name: str
    input: Json


class _ToolResultBlock(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None
    status: str | None = None


class _ToolAddition(Struct):
    tool: Json


class _ToolRemoval(Struct):
    tool: Json


class _ToolReference(Struct):
    name: str


class _ToolDefinition(Struct):
    definition: Json


class _RoleTurn(Struct):
    """The blocks of the messages in a row that have one role."""

    role: str
    blocks: list[Any]


_BLOCKS: dict[str, dict[str, type]] = {
    "system": {"text": _TextBlock, "tool_addition": _ToolAddition, "tool_removal": _ToolRemoval},
    "user": {"text": _TextBlock, "tool_result": _ToolResultBlock},
    "assistant": {
        "text": _TextBlock,
        "thinking": _ThinkingBlock,
        "redacted_thinking": _RedactedBlock,
        "tool_use": _ToolUseBlock,
    },
}
# The blocks of a user's message that `content_text` turns into text, or refuses as media.
_CONTENT_BLOCKS = (*MEDIA_PARTS, "search_result", "tool_reference")


def chat_of(body: Messages) -> Chat:
    """The chat request that means the same as a Messages request."""
    toolbox = MessagesToolbox(body.tools)
    messages = _conversation(body, toolbox)
    tool_choice = toolbox.choose(body.tool_choice)
    template_kwargs = body.chat_template_kwargs
    thinking_budget = None
    if body.thinking and body.thinking.is_on:
        template_kwargs = {"enable_thinking": True} | (template_kwargs or {})
        thinking_budget = body.thinking.budget_tokens
    output_format = body.output_config.format or body.output_format
    response_format = ResponseFormat("json_schema", JsonSchema(output_format.schema)) if output_format else None
    return as_chat(
        body,
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        stop=body.stop_sequences,
        tools=toolbox.functions() or None,
        tool_choice=tool_choice,
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        reasoning_effort=_effort(body),
        thinking_token_budget=thinking_budget,
        response_format=response_format,
        chat_template_kwargs=template_kwargs,
    )


def _effort(body: Messages) -> str | None:
    """The request's effort, or that of the last system message which changes it."""
    if body.thinking and not body.thinking.is_on:
        return "none"
    for message in reversed(body.messages):
        if message.output_config and message.output_config.effort:
            return message.output_config.effort
    return body.output_config.effort


def _conversation(body: Messages, toolbox: MessagesToolbox) -> list[Json]:
    """The chat messages for the system prompt and the messages."""
    last_user_index = max((index for index, message in enumerate(body.messages) if message.role == "user"), default=0)
    turns = [_RoleTurn("system", _blocks(InputMessage("system", body.system), "system", toolbox))]
    for index, message in enumerate(body.messages):
        blocks = _blocks(message, f"messages[{index}].content", toolbox)
        is_cleared = message.role == "system" and message.clear_at == "next_user_message" and index < last_user_index
        if is_cleared or not blocks:
            continue
        if message.role == turns[-1].role:
            turns[-1].blocks.extend(blocks)
        else:
            turns.append(_RoleTurn(message.role, blocks))

    messages: list[Json] = []
    for turn in turns:
        if turn.role == "assistant":
            messages += _assistant_turn(turn.blocks)
        else:
            messages += _other_turn(turn.role, turn.blocks)
    if not (body.messages and messages):
        raise InvalidRequest("messages needs at least one message with content.", "messages")
    return messages


def _blocks(message: InputMessage, where: str, toolbox: MessagesToolbox) -> list[Any]:
    """The blocks that the model reads. What they say about tools goes to the toolbox."""
    content = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    blocks: list[Any] = []
    for index, given in enumerate(content):
        place = f"{where}[{index}]"
        if message.role == "user" and given.get("type") in _CONTENT_BLOCKS:
            blocks.append(_TextBlock(content_text([given], place)))
            _load_references([given], toolbox)
            continue
        block = read_tagged(given, _BLOCKS[message.role], place)
        match block:
            case _ToolAddition() | _ToolRemoval():
                _change_tools(block, f"{place}.tool", toolbox)
                continue
            case _ToolUseBlock():
                toolbox.load(block.name)
            case _ToolResultBlock() if isinstance(block.content, list):
                _load_references(block.content, toolbox)
            case _TextBlock() if message.role == "system":
                block.text = _BILLING_LINE.sub("", block.text)
        if block != _TextBlock(""):
            blocks.append(block)
    if message.role == "user" and not blocks:  # still a turn, or the assistant's last message would be continued
        return [_TextBlock("")]
    return blocks


def _load_references(parts: list[Json], toolbox: MessagesToolbox) -> None:
    for part in parts:
        if part.get("type") == "tool_reference":
            toolbox.load(str(part.get("tool_name")))


def _change_tools(change: _ToolAddition | _ToolRemoval, where: str, toolbox: MessagesToolbox) -> None:
    if isinstance(change, _ToolRemoval):
        toolbox.remove(read_tagged(change.tool, {"tool_reference": _ToolReference}, where).name)
        return
    tool = read_tagged(change.tool, {"tool_reference": _ToolReference, "tool_definition": _ToolDefinition}, where)
    match tool:
        case _ToolReference():
            toolbox.restore(tool.name)
        case _ToolDefinition():
            name = toolbox.define(tool.definition, f"{where}.definition")
            toolbox.restore(name)


def _other_turn(role: str, blocks: list[_TextBlock | _ToolResultBlock]) -> Iterator[Json]:
    """The messages of a user's or the system's turn: one for each run of text, and one for each tool result."""
    for kind, group in itertools.groupby(blocks, key=type):
        run: list[Any] = list(group)
        if kind is _TextBlock:
            yield {"role": role, "content": "\n".join(block.text for block in run)}
        else:
            yield from map(_result_message, run)


def _result_message(result: _ToolResultBlock) -> Json:
    text = result_text(result.content, "tool_result.content")
    has_failed = result.is_error or result.status == "failed"
    return tool_result(result.tool_use_id, f"Error: {text}" if has_failed else text)


def _assistant_turn(blocks: list[Any]) -> list[Json]:
    """The one message of an assistant's turn, or none if that is empty."""
    thoughts = [block for block in blocks if isinstance(block, _ThinkingBlock)]
    fields = {
        "content": "\n".join(block.text for block in blocks if isinstance(block, _TextBlock)),
        "reasoning": "\n".join(block.thinking or thinking_in(block.signature or "") for block in thoughts),
        "tool_calls": [
            tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, _ToolUseBlock)
        ],
    }
    present = {name: value for name, value in fields.items() if value}
    return [{"role": "assistant", **present}] if present else []
