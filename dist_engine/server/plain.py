"""Recognizes a plain request, which is cheap to prepare whatever it holds.

Size alone does not show that: a few kilobytes of tools, template variables or an open call can take seconds. So this
lists what is known to be cheap. A request with any other field or shape goes to a helper process, and is as correct.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dist_engine.server.bodies import SAMPLING_FIELDS, split_prompts

MAX_PLAIN_BYTES = 32 << 10
_MAX_ITEMS = 64  # prompts or messages. Some templates go through all messages for each message.
_Few = Meta(max_length=_MAX_ITEMS)

# These reach neither the template nor the parser. A grammar is only copied here, and written in a later step.
_CHEAP_FIELDS = (
    *SAMPLING_FIELDS,
    *("model", "request_id", "cache_salt", "user", "metadata", "store", "stream", "stream_options", "echo", "best_of"),
    *("max_completion_tokens", "max_output_tokens", "stop_sequences", "logprobs", "top_logprobs", "add_special_tokens"),
    *("return_token_ids", "return_tokens_as_token_ids", "structured_outputs", "response_format", "tokens"),
    *("priority", "kv_transfer_params"),
)


class _PlainText(Struct, forbid_unknown_fields=True):
    type: Literal["text", "input_text", "output_text"]
    text: str


class _PlainMessage(Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_PlainText]


class _PlainPrompt(Struct, forbid_unknown_fields=True):
    prompt: str | list[int | str | list[int]] = ""
    messages: Annotated[list[_PlainMessage], _Few] = []
    input: str | Annotated[list[_PlainMessage], _Few] = ""
    system: str = ""
    instructions: str = ""
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool] | None = None


_PlainBody: Any = msgspec.defstruct("_PlainBody", [(name, Any, None) for name in _CHEAP_FIELDS], bases=(_PlainPrompt,))
_decoder = msgspec.json.Decoder(_PlainBody)


def is_plain(data: bytes | bytearray) -> bool:
    """Whether a body is small, and has only the fields and shapes that are known to be cheap."""
    if len(data) > MAX_PLAIN_BYTES:
        return False
    try:
        body: _PlainPrompt = _decoder.decode(data)
    except (ValueError, RecursionError):
        return False
    if body.messages and body.messages[-1].role == "assistant":  # the Messages API continues it
        return False
    return len(split_prompts(body.prompt)) <= _MAX_ITEMS
