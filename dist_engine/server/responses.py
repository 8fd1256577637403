"""/v1/responses: OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from dist_engine.chat import events
from dist_engine.chat.messages import content_text
from dist_engine.config.server import ApiSettings
from dist_engine.engine.intake import Intake
from dist_engine.engine.outputs import Delta
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Body, Chat, Generation, Json, JsonSchema, ResponseFormat, read_tagged
from dist_engine.server.errors import ApiError
from dist_engine.server.parts import Part, PartsReply, as_chat, function_tool, tool_call


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class Responses(Generation, kw_only=True):
    lacking = (
        *Body.lacking,
        *("previous_response_id", "previous_input_messages", "conversation", "prompt", "background"),
        *("context_management", "enable_response_messages", "top_logprobs"),
    )
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include_reasoning: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    include: list[str] = field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = field(default_factory=dict)
    chat_template_kwargs: Json | None = None


# From a request to a chat request.


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _Call(Struct):
    call_id: str
    name: str
    arguments: str


class _CallOutput(Struct):
    call_id: str
    output: str | list[Json]


class _TextPart(Struct):
    text: str


class _Reasoning(Struct):
    content: list[_TextPart] | None = None
    summary: list[_TextPart] | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Json]


_ITEMS = {"message": _Message, "function_call": _Call, "function_call_output": _CallOutput, "reasoning": _Reasoning}


def _chat(body: Responses) -> Chat:
    if body.truncation == "auto":
        raise InvalidRequest('truncation "auto" is not supported. Shorten the input.', "truncation")
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequest("include: message.output_text.logprobs is not supported on this API.", "include")
    wanted = body.text.format
    if wanted and wanted.type == "json_schema" and wanted.schema is None:
        raise InvalidRequest("text.format needs a schema.", "text")
    return as_chat(
        body,
        messages=_messages(body),
        max_tokens=body.max_output_tokens,
        tools=_tools(body.tools, "tools") or None,
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        include_reasoning=body.include_reasoning,
        response_format=wanted and ResponseFormat(wanted.type, JsonSchema(wanted.schema, wanted.strict)),
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _messages(body: Responses) -> list[Json]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not items:
        raise InvalidRequest("input needs at least one item.", "input")
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []

    def assistant(*absent: str) -> Json:
        """A turn's reasoning, text and calls are items in a row, and one chat message. No field is set twice."""
        if not (messages and messages[-1]["role"] == "assistant") or any(name in messages[-1] for name in absent):
            messages.append({"role": "assistant"})
        return messages[-1]

    for n, given in enumerate(items):
        name = f"input[{n}]"
        match item := read_tagged(given, _ITEMS, name, default="message"):
            case _Reasoning():
                if text := "\n".join(part.text for part in item.content or item.summary or ()):
                    assistant("reasoning", "content", "tool_calls")["reasoning"] = text
            case _Message(role="assistant"):
                assistant("content")["content"] = content_text(item.content, f"{name}.content")
            case _Message():
                messages.append({"role": item.role, "content": content_text(item.content, f"{name}.content")})
            case _Call():
                assistant().setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
            case _CallOutput():
                output = content_text(item.output, f"{name}.output")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
    return messages


def _tools(tools: list[Json], name: str) -> list[Json]:
    functions = (read_tagged(tool, {"function": _Function}, f"{name}[{n}]") for n, tool in enumerate(tools))
    return [function_tool(**structs.asdict(function)) for function in functions]


def _tool_choice(given: str | Json) -> str | Json:
    if isinstance(given, str):
        return given
    choice = read_tagged(given, {"function": _Function, "allowed_tools": _AllowedTools}, "tool_choice")
    if isinstance(choice, _Function):
        return {"type": "function", "function": {"name": choice.name}}
    allowed = {"mode": choice.mode, "tools": _tools(choice.tools, "tool_choice.tools")}
    return {"type": "allowed_tools", "allowed_tools": allowed}


# From the chat events to the reply.

_ECHOED = (
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("reasoning", "truncation", "metadata"),
)


class ResponsesReply(PartsReply):
    id_prefix = "resp_"

    def __init__(self, body: Responses, intake: Intake, model: str, settings: ApiSettings) -> None:
        super().__init__(_chat(body), intake, model, settings)
        self._body, self._numbers = body, itertools.count()
        self._output: list[Json] = []
        self._item_id = ""  # of the open part

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _part_event(self, kind: str, part: Part, /, **fields: Any) -> Json:
        if not isinstance(part.start, events.CallStart):
            fields["content_index"] = 0
        return self._event(f"response.{kind}", item_id=self._item_id, output_index=part.index, **fields)

    def _item(self, part: Part, status: str, content: list[Json]) -> Json:
        item = {"id": self._item_id, "status": status}
        match start := part.start:
            case events.CallStart():
                return item | {"type": "function_call", "call_id": start.id, "name": start.name, "arguments": part.text}
            case events.Reasoning():
                return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    @staticmethod
    def _content(part: Part) -> Json:
        if isinstance(part.start, events.Reasoning):
            return {"type": "reasoning_text", "text": part.text}
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}

    def _open(self, part: Part) -> Iterator[Json]:
        prefix = {events.CallStart: "fc", events.Reasoning: "rs", events.Text: "msg"}[type(part.start)]
        self._item_id = f"{prefix}_{uuid.uuid4().hex}"
        item = self._item(part, "in_progress", [])
        yield self._event("response.output_item.added", output_index=part.index, item=item)
        if not isinstance(part.start, events.CallStart):
            yield self._part_event("content_part.added", part, part=self._content(part))

    def _add(self, part: Part, text: str) -> Iterator[Json]:
        match part.start:
            case events.CallStart():
                yield self._part_event("function_call_arguments.delta", part, delta=text)
            case events.Reasoning():
                yield self._part_event("reasoning_text.delta", part, delta=text)
            case events.Text():
                yield self._part_event("output_text.delta", part, delta=text, logprobs=[])

    def _close(self, part: Part, cut_off: bool) -> Iterator[Json]:
        content = self._content(part)
        match start := part.start:
            case events.CallStart():
                yield self._part_event("function_call_arguments.done", part, name=start.name, arguments=part.text)
            case events.Reasoning():
                yield self._part_event("reasoning_text.done", part, text=part.text)
            case events.Text():
                yield self._part_event("output_text.done", part, text=part.text, logprobs=[])
        if not isinstance(start, events.CallStart):
            yield self._part_event("content_part.done", part, part=content)
        self._output.append(self._item(part, "incomplete" if cut_off else "completed", [content]))
        yield self._event("response.output_item.done", output_index=part.index, item=self._output[-1])

    def first_events(self) -> Iterable[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("response.created", "response.in_progress")]

    def _events(self, delta: Delta) -> Iterator[Json]:
        yield from super()._events(delta)
        if delta.finish_reason:
            response = self._result(delta)
            yield self._event(f"response.{response['status']}", response=response)

    def error_events(self, error: ApiError) -> Iterable[Json]:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return [
            self._event("error", **cause, param=error.param),
            self._event("response.failed", response=self._response("failed") | {"error": cause}),
        ]

    def _result(self, last: Delta) -> Json:
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached, "cache_write_tokens": 0},
            "output_tokens": self._generated,
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._generated,
        }
        if last.finish_reason == "stop":
            return self._response("completed") | {"usage": usage, "completed_at": int(time.time())}
        reason = "max_output_tokens" if last.finish_reason == "length" else None
        return self._response("incomplete") | {"usage": usage, "incomplete_details": {"reason": reason}}

    def _response(self, status: str) -> Json:
        body, params = self._body, self.requests[0].params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(("usage", "error", "incomplete_details", "completed_at", "previous_response_id")),
            **{name: getattr(body, name) for name in _ECHOED},
            "text": {"format": body.text.format or {"type": "text"}},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            "background": False,
        }
