"""The pieces of a chat request, for the APIs that translate their own requests into one."""

from typing import Any

from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Chat, Generation
from dist_engine.server.decoding import Json, without_nulls


def as_chat(body: Generation, **translated: Any) -> Chat:
    """The chat request for another API's body: its sampling fields, and over them each of `translated` but None."""
    if body.n not in (None, 1):
        raise InvalidRequest("This API gives one answer. For n, use /v1/chat/completions.", "n")
    if body.prompt_logprobs is not None:
        raise InvalidRequest("This API has no place for prompt_logprobs. Use /v1/chat/completions.", "prompt_logprobs")
    shared = {name: getattr(body, name) for name in Generation.__struct_fields__}
    return Chat(**(shared | without_nulls(translated)))


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool as chat completions write it, which is what chat templates expect."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": without_nulls(function)}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": text}
