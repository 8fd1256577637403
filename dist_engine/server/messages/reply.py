"""Writes the reply to a Messages request, whole or as events."""

from collections.abc import Iterable, Iterator

from dist_engine.chat import events
from dist_engine.config.server import ApiSettings
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Chat
from dist_engine.server.chat import chat_request
from dist_engine.server.decoding import Json
from dist_engine.server.errors import ApiError
from dist_engine.server.messages.body import Messages
from dist_engine.server.messages.context_edits import CountedChat, apply_edits
from dist_engine.server.messages.request import chat_of
from dist_engine.server.messages.signatures import sign
from dist_engine.server.parts import PartsReply, ReplyPart, arguments_object


def count_tokens(body: Messages, input_processor: InputProcessor, settings: ApiSettings) -> Json:
    """The reply of /v1/messages/count_tokens."""
    original = _counted_chat(body, input_processor, settings)
    if body.context_management is None:
        return {"input_tokens": original.tokens}
    edited, _ = apply_edits(original, body.context_management.edits)
    return {"input_tokens": edited.tokens, "context_management": {"original_input_tokens": original.tokens}}


def _counted_chat(body: Messages, input_processor: InputProcessor, settings: ApiSettings) -> CountedChat:
    def count(chat: Chat) -> int:
        prompt = input_processor.chat.render(chat_request(chat), settings)
        return input_processor.count_tokens(prompt, body.cache_salt)

    return CountedChat(chat_of(body), count)


class MessagesReply(PartsReply):
    """The reply to a Messages request. Each part is a content block."""

    id_prefix = "msg_"

    def __init__(self, body: Messages, input_processor: InputProcessor, model: str, settings: ApiSettings) -> None:
        if body.max_tokens is None:
            raise InvalidRequest("max_tokens is required.", "max_tokens")
        context = _counted_chat(body, input_processor, settings)
        self._edit_report: Json = {}
        if body.context_management is not None:
            context, applied = apply_edits(context, body.context_management.edits)
            self._edit_report = {"context_management": {"applied_edits": applied}}
        super().__init__(context.chat, input_processor, model, settings)
        self._max_tokens = body.max_tokens
        self._has_begun = False
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"

    def _signature(self, part: ReplyPart) -> str:
        return sign(part.text if self._omits_thinking else "")

    def _block(self, part: ReplyPart) -> Json:
        start = part.start
        match start:
            case events.CallStart():
                return {"type": "tool_use", "id": start.id, "name": start.name, "input": arguments_object(part)}
            case events.Reasoning():
                thinking = "" if self._omits_thinking else part.text
                signature = self._signature(part) if part.text else ""
                return {"type": "thinking", "thinking": thinking, "signature": signature}
        return {"type": "text", "text": part.text}

    def _open(self, part: ReplyPart) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": self._block(part)}

    def _add(self, part: ReplyPart, text: str) -> Iterator[Json]:
        match part.start:
            case events.CallStart():
                yield _block_delta(part, type="input_json_delta", partial_json=text)
            case events.Reasoning() if not self._omits_thinking:
                yield _block_delta(part, type="thinking_delta", thinking=text)
            case events.Text():
                yield _block_delta(part, type="text_delta", text=text)

    def _close(self, part: ReplyPart) -> Iterator[Json]:
        if isinstance(part.start, events.Reasoning):
            yield _block_delta(part, type="signature_delta", signature=self._signature(part))
        yield {"type": "content_block_stop", "index": part.index}

    def _events(self, delta: Delta) -> Iterator[Json]:
        if not self._has_begun:  # only the first delta says how much of the prompt was cached
            self._has_begun = True
            yield {"type": "message_start", "message": self._message()}
        yield from super()._events(delta)
        if delta.finish_reason:
            yield {"type": "message_delta", "delta": self._stop(delta), "usage": self._usage(), **self._edit_report}
            yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> Iterable[Json]:
        return [error.anthropic_body(self.request_id)]

    def _result(self, last: Delta) -> Json:
        return self._message() | self._stop(last) | self._edit_report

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
        """The fields that say why the reply ended."""
        if last.finish_reason == "length":
            reason = "max_tokens" if self._output_tokens >= self._max_tokens else "model_context_window_exceeded"
        elif last.finish_reason != "stop":  # cut short in another way, for which the API has no word
            reason = "max_tokens"
        elif isinstance(last.stop_reason, str):
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._parser.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens
            - self._cached_tokens,  # here the three kinds of input add up to the prompt
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": self._parser.reasoning_tokens},
        }


def _block_delta(part: ReplyPart, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}
