"""/v1/messages: Anthropic's Messages API."""

import base64
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from dist_engine.chat import events
from dist_engine.chat.messages import content_text
from dist_engine.config.server import ApiSettings
from dist_engine.engine.intake import Intake
from dist_engine.engine.outputs import Delta
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Body, Chat, Generation, Json, JsonSchema, ResponseFormat, read_tagged
from dist_engine.server.errors import ApiError
from dist_engine.server.parts import Part, PartsReply, as_chat, function_tool, tool_call

# Claude Code starts its system prompt with this block, which differs in each request and would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header"
# A signature proves nothing here. Where the thinking is omitted, it carries that to the next turn, after this mark.
_SIGNATURE = "dist-engine:"


class InputMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    """`budget_tokens` is only a target in this API, and open models have no way to be told of one."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class Messages(Generation, kw_only=True):
    lacking = (*Body.lacking, "container", "mcp_servers", "compaction", "thread")
    messages: list[InputMessage]
    system: str | list[Json] = ""
    stop_sequences: list[str] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json | None = None


# From a request to a chat request.


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str
    signature: str | None = None


class _Redacted(Struct):
    """Thinking that only Anthropic can read."""


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


_BLOCKS: dict[str, dict[str, type]] = {
    "system": {"text": _Text},
    "user": {"text": _Text, "tool_result": _ToolResult},
    "assistant": {"text": _Text, "thinking": _Thinking, "redacted_thinking": _Redacted, "tool_use": _ToolUse},
}


def chat_of(body: Messages) -> Chat:
    messages, effort, variables = _conversation(body), body.output_config.effort, body.chat_template_kwargs
    if body.thinking and body.thinking.type in ("enabled", "adaptive"):
        variables = {"enable_thinking": True} | (variables or {})
    elif body.thinking:
        effort = "none"
    tools = (read_tagged(tool, {"custom": _Tool}, f"tools[{n}]", default="custom") for n, tool in enumerate(body.tools))
    wanted = body.output_config.format or body.output_format
    return as_chat(
        body,
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        stop=body.stop_sequences,
        tools=[function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools] or None,
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        reasoning_effort=effort,
        response_format=wanted and ResponseFormat("json_schema", JsonSchema(wanted.schema)),
        chat_template_kwargs=variables,
    )


def _tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise InvalidRequest('A tool_choice of type "tool" needs a name.', "tool_choice")
    return {"type": "function", "function": {"name": choice.name}}


def _conversation(body: Messages) -> list[Json]:
    turns = [(InputMessage("system", body.system), "system")]
    turns += [(message, f"messages[{n}].content") for n, message in enumerate(body.messages)]
    messages: list[Json] = []
    # Messages in a row with one role are one turn.
    for role, group in itertools.groupby(turns, key=lambda turn: turn[0].role):
        blocks = [block for message, name in group for block in _blocks(message, name)]
        messages += _assistant_turn(blocks) if role == "assistant" else _other_turn(role, blocks)
    if not (body.messages and messages):
        raise InvalidRequest("messages needs at least one message with content.", "messages")
    return messages


def _blocks(message: InputMessage, name: str) -> list[Any]:
    if isinstance(message.content, str):
        return [_Text(message.content)] if message.content or message.role == "user" else []
    blocks = [read_tagged(block, _BLOCKS[message.role], f"{name}[{n}]") for n, block in enumerate(message.content)]
    return [block for block in blocks if not (message.role == "system" and block.text.startswith(_BILLING_BLOCK))]


def _other_turn(role: str, blocks: list[_Text | _ToolResult]) -> Iterator[Json]:
    for kind, group in itertools.groupby(blocks, key=type):
        run: list[Any] = list(group)
        if kind is _Text:
            yield {"role": role, "content": "\n".join(block.text for block in run)}
            continue
        for result in run:
            content = ("Error: " if result.is_error else "") + content_text(result.content, "tool_result.content")
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _assistant_turn(blocks: list[Any]) -> list[Json]:
    fields = {
        "content": "\n".join(block.text for block in blocks if isinstance(block, _Text)),
        "reasoning": "\n".join(_thinking_text(block) for block in blocks if isinstance(block, _Thinking)),
        "tool_calls": [tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, _ToolUse)],
    }
    present = {name: value for name, value in fields.items() if value}
    return [{"role": "assistant", **present}] if present else []


def _thinking_text(block: _Thinking) -> str:
    if block.thinking or not (block.signature and block.signature.startswith(_SIGNATURE)):
        return block.thinking
    try:
        return base64.b64decode(block.signature.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise InvalidRequest("A thinking block's signature is damaged. Send it back unchanged.", "messages") from None


# From the chat events to the reply.


class MessagesReply(PartsReply):
    id_prefix = "msg_"

    def __init__(self, body: Messages, intake: Intake, model: str, settings: ApiSettings) -> None:
        if body.max_tokens is None:
            raise InvalidRequest("max_tokens is required.", "max_tokens")
        super().__init__(chat_of(body), intake, model, settings)
        self._max_tokens, self._begun = body.max_tokens, False
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"

    def _signature(self, part: Part) -> str:
        return _SIGNATURE + (base64.b64encode(part.text.encode()).decode() if self._omits_thinking else "")

    def _block(self, part: Part) -> Json:
        match start := part.start:
            case events.CallStart():
                return {"type": "tool_use", "id": start.id, "name": start.name, "input": _input(part.text)}
            case events.Reasoning():
                thinking = "" if self._omits_thinking else part.text
                return {
                    "type": "thinking",
                    "thinking": thinking,
                    "signature": self._signature(part) if part.text else "",
                }
        return {"type": "text", "text": part.text}

    def _open(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": self._block(part)}

    def _add(self, part: Part, text: str) -> Iterator[Json]:
        match part.start:
            case events.CallStart():
                yield _block_delta(part, type="input_json_delta", partial_json=text)
            case events.Reasoning() if not self._omits_thinking:
                yield _block_delta(part, type="thinking_delta", thinking=text)
            case events.Text():
                yield _block_delta(part, type="text_delta", text=text)

    def _close(self, part: Part, cut_off: bool) -> Iterator[Json]:
        if isinstance(part.start, events.Reasoning):
            yield _block_delta(part, type="signature_delta", signature=self._signature(part))
        yield {"type": "content_block_stop", "index": part.index}

    def _events(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:  # only the first delta says how much of the prompt was cached
            self._begun = True
            yield {"type": "message_start", "message": self._message()}
        yield from super()._events(delta)
        if delta.finish_reason:
            yield {"type": "message_delta", "delta": self._stop(delta), "usage": self._usage()}
            yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> Iterable[Json]:
        return [error.anthropic_body(self.request_id)]

    def _result(self, last: Delta) -> Json:
        return self._message() | self._stop(last)

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(self._block, self._parts)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self, last: Delta) -> Json:
        if last.finish_reason == "length":
            reason = "max_tokens" if self._generated >= self._max_tokens else "model_context_window_exceeded"
        elif last.finish_reason != "stop":  # cut short in another way, for which the API has no word
            reason = "max_tokens"
        elif isinstance(last.stop_reason, str):
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._parser.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens - self._cached,  # here the three kinds of input add up to the prompt
            "cache_read_input_tokens": self._cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._generated,
            "output_tokens_details": {"thinking_tokens": self._parser.reasoning_tokens},
        }


def _block_delta(part: Part, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


def _input(arguments: str) -> Json:
    """The values stay as the model wrote them. Arguments that were cut off make no object."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {}
