"""/v1/chat/completions. The other chat APIs translate their requests into this one's."""

from dataclasses import fields
from functools import cached_property

from msgspec import structs

from dist_engine.chat.content import content_text
from dist_engine.chat.events import Arguments, CallStart, Event, Reasoning, Text
from dist_engine.chat.parsing.parser import ReplyParser
from dist_engine.chat.request import ChatRequest, Turn
from dist_engine.config.server import ApiSettings
from dist_engine.engine.input_processor import InputProcessor, TokenizedRequest
from dist_engine.engine.outputs import Delta
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Chat, Tokenize
from dist_engine.server.choices import ChoicesReply
from dist_engine.server.decoding import Json

_REQUEST_FIELDS = [field.name for field in fields(ChatRequest)]


def chat_request(body: Chat | Tokenize, structured: bool = False) -> ChatRequest:
    """The fields of a body that decide its prompt and its turn."""
    given = {name: getattr(body, name) for name in _REQUEST_FIELDS if name in body.__struct_fields__}
    return ChatRequest(**given, structured=structured)


def prepare_turn(
    body: Chat, input_processor: InputProcessor, settings: ApiSettings
) -> tuple[Turn, list[TokenizedRequest]]:
    """Render and tokenize a chat request.

    An output limit that does not fit the context is cut, since agents ask for the most that any model could write.
    """
    params = body.sampling({"max_tokens": None} | input_processor.generation_config.defaults)
    if body.max_completion_tokens is not None:
        params.max_tokens = body.max_completion_tokens
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    params.logprobs = body.top_logprobs if body.logprobs else None
    turn = input_processor.chat.prepare(chat_request(body, params.structured_outputs is not None), settings)
    prompt = {"prompt": turn.prompt, "cache_salt": body.cache_salt}
    requests = input_processor.prepare(
        [prompt],
        params,
        add_special_tokens=body.add_special_tokens,
        turn=turn,
        new_text=not body.continue_final_message,
    )
    return turn, input_processor.with_priority(requests, body.priority)


class ChatReply(ChoicesReply):
    """The reply to a chat completion request. Each choice's text is parsed into content, reasoning and calls."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Chat, input_processor: InputProcessor, model: str, settings: ApiSettings) -> None:
        self._turn, requests = prepare_turn(body, input_processor, settings)
        super().__init__(body, requests, model, input_processor.tokenizer)
        # The conversation is large, and not needed again.
        self._body = structs.replace(body, messages=[], tools=None, documents=None)
        self._role = settings.response_role
        self._echo = ""
        if body.echo and body.messages[-1]["role"] == self._role:
            self._echo = content_text(body.messages[-1].get("content"), "messages")
        self._latest_events: list[list[Event]] = [[]] * self.num_choices  # parsed from each choice's latest delta

    @cached_property
    def _parsers(self) -> list[ReplyParser]:
        """Each choice's parser. They are made on first use, since a parser cannot be pickled."""
        return [self._turn.parser() for _ in range(self.num_choices)]

    def _record(self, delta: Delta) -> None:
        super()._record(delta)
        parser = self._parsers[delta.index]
        self._latest_events[delta.index] = parser.feed(delta.text, delta.token_ids, last=bool(delta.finish_reason))

    def _choice(self, delta: Delta, first: bool) -> Json:
        logprobs = None
        if delta.logprobs is not None:
            logprobs = self._logprobs[delta.index].for_chat(delta.token_ids, delta.logprobs)
        return {
            "index": delta.index,
            "delta" if self.streamed else "message": self._message(self._latest_events[delta.index], first),
            "logprobs": logprobs,
            "finish_reason": self._finish_reason(delta),
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self._body.return_token_ids else None,
        }

    def _finish_reason(self, delta: Delta) -> str | None:
        """The engine's reason, or "tool_calls". As at OpenAI, a call that `tool_choice` named ends with "stop"."""
        chose_to_call = self._parsers[delta.index].calls and not self._turn.named_call
        return "tool_calls" if delta.finish_reason == "stop" and chose_to_call else delta.finish_reason

    def _message(self, events: list[Event], first: bool) -> Json:
        """The `delta` of a chunk, or the `message` of a reply that is not streamed."""
        content = self._echo if first else ""
        reasoning = ""
        calls: list[Json] = []
        for event in events:
            match event:
                case Text():
                    content += event.text
                case Reasoning() if self._body.include_reasoning:
                    reasoning += event.text
                case CallStart():
                    index = {"index": event.index} if self.streamed else {}
                    function = {"name": event.name, "arguments": ""}
                    calls.append({**index, "id": event.id, "type": "function", "function": function})
                case Arguments() if calls:
                    calls[-1]["function"]["arguments"] += event.text
                case Arguments():  # of a call that began in an earlier chunk
                    calls.append({"index": event.index, "function": {"arguments": event.text}})

        # vLLM has used both `reasoning` and `reasoning_content`, so clients get both.
        if not self.streamed:
            only_other_parts = not content and (calls or reasoning)
            return {
                "role": self._role,
                "content": None if only_other_parts else content,
                "refusal": None,
                "reasoning": reasoning or None,
                "reasoning_content": reasoning or None,
                "tool_calls": calls or None,
            }
        message: Json = {"role": self._role, "content": content} if first else {"content": content}
        if reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _prompt_fields(self, first: Delta) -> Json:
        request = self.requests[0]
        logprobs = None
        if first.prompt_logprobs is not None:
            logprobs = self._logprobs[first.index].for_prompt(request.prompt_list(), first.prompt_logprobs)
        return {
            "prompt_token_ids": request.prompt_list() if self._body.return_token_ids else None,
            "prompt_logprobs": logprobs,
            "prompt_text": self._turn.prompt if self._body.return_prompt_text else None,
        }

    def _usage(self) -> Json:
        reasoning = sum(parser.reasoning_tokens for parser in self._parsers)
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning}}
