"""From each POST route's parsed body to its result, or to a `Reply` whose requests are yet to run.

The methods block, and are thread-safe. They use no engine, so they also work in a helper process.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dist_engine.config.server import ApiSettings
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.validation import check_token_ids
from dist_engine.errors import InvalidRequest
from dist_engine.media.reader import ReadImages
from dist_engine.server import bodies
from dist_engine.server.bodies import B
from dist_engine.server.chat import ChatReply, chat_request
from dist_engine.server.completions import CompletionReply
from dist_engine.server.decoding import Json
from dist_engine.server.errors import ApiError
from dist_engine.server.messages import Messages, MessagesReply, count_tokens
from dist_engine.server.render import render_chat, render_completion
from dist_engine.server.responses import Responses, ResponsesReply
from dist_engine.server.token_generation import Generate, GenerateReply

MAX_DETOKENIZED = 1 << 20  # token ids in one request


def unknown_model(name: str, known: Iterable[str]) -> ApiError:
    served = f"This server has {', '.join(known):.2000}; --served-model-name sets the names"
    return ApiError(404, f"The model {name!r:.200} does not exist. {served}.", "model", "model_not_found")


class Caller(NamedTuple):
    """What a handler needs beside a request's body."""

    key_digest: bytes = b""  # of the request's API key, if the server has keys
    adapter_names: Sequence[str] | None = None  # as they are now, if routes can change them


class Handlers:
    """One method for each POST route. Each takes the body's parsed JSON."""

    def __init__(
        self, input_processor: InputProcessor, settings: ApiSettings, adapter_names: Sequence[str] | None = None
    ) -> None:
        """`adapter_names` are by default those of --lora-modules."""
        self.input_processor = input_processor
        self._settings = settings
        self.names = settings.served_model_name or (input_processor.config.settings.model,)
        lora = input_processor.config.lora
        if adapter_names is None:
            adapter_names = [module.name for module in lora.modules] if lora else []
        self.adapter_names = adapter_names

    def for_caller(self, caller: Caller) -> "Handlers":
        """The handlers for one request. Each API key has its own caches."""
        return Handlers(self.input_processor.for_api_key(caller.key_digest), self._settings, caller.adapter_names)

    def with_images(self, images: ReadImages) -> "Handlers":
        """The handlers for the body that has these images' markers."""
        handlers = copy.copy(self)
        handlers.input_processor = self.input_processor.with_images(images)
        return handlers

    def completion(self, content: Any) -> CompletionReply:
        return CompletionReply(*self._read_with_model(content, bodies.Completion))

    def chat(self, content: Any) -> ChatReply:
        return ChatReply(*self._read_with_model(content, bodies.Chat), self._settings)

    def generate(self, content: Any) -> GenerateReply:
        return GenerateReply(*self._read_with_model(content, Generate))

    def render_completion(self, content: Any) -> list[Json]:
        return render_completion(*self._read_with_model(content, bodies.Completion))

    def render_chat(self, content: Any) -> Json:
        return render_chat(*self._read_with_model(content, bodies.Chat), self._settings)

    def responses(self, content: Any) -> ResponsesReply:
        return ResponsesReply(*self._read_with_model(content, Responses), self._settings)

    def messages(self, content: Any) -> MessagesReply:
        return MessagesReply(*self._read_with_model(content, Messages), self._settings)

    def count_tokens(self, content: Any) -> Json:
        return count_tokens(self._read(content, Messages), self.input_processor, self._settings)

    def tokenize(self, content: Any) -> Json:
        body = self._read(content, bodies.Tokenize)
        tokenizer = self.input_processor.require_tokenizer()
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        text = body.prompt
        if text is None:
            text = self.input_processor.chat.render(chat_request(body), self._settings)
            text = self.input_processor.spell_images(text)
        add_special_tokens = body.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = body.messages is None  # a template writes its own
        tokens = tokenizer.encode(text, add_special_tokens)  # with no cache, since this body has no `cache_salt`
        return {
            "count": len(tokens),
            "max_model_len": self.input_processor.config.max_model_len,
            "tokens": tokens,
            "token_strs": tokenizer.pretrained.convert_ids_to_tokens(tokens) if body.return_token_strs else None,
        }

    def detokenize(self, content: Any) -> Json:
        tokens = self._read(content, bodies.Detokenize).tokens
        if len(tokens) > MAX_DETOKENIZED:
            raise InvalidRequest(f"tokens holds {len(tokens)} ids, and the limit is {MAX_DETOKENIZED}.", "tokens")
        check_token_ids("tokens", tokens, self.input_processor.config.model.vocab_size)
        return {"prompt": self.input_processor.require_tokenizer().decode(tokens)}

    def _read_with_model(self, content: Any, kind: type[B]) -> tuple[B, InputProcessor, str]:
        """Return the body, the input processor of the model that it names, and that model's name for the reply."""
        body = self._read(content, kind)
        if body.model and body.model in self.adapter_names:
            return body, self.input_processor.for_adapter(body.model), body.model
        return body, self.input_processor, self.names[0]

    def _read(self, content: Any, kind: type[B]) -> B:
        body = bodies.read_body(content, kind)
        if body.model and body.model not in self.names and body.model not in self.adapter_names:
            raise unknown_model(body.model, [*self.names, *self.adapter_names])
        return body
