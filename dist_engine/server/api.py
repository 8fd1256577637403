"""The API apart from HTTP, so that a batch file gets the same answers. Its methods block, and are thread-safe."""

import time
from typing import Any

from dist_engine.config.server import ApiSettings
from dist_engine.engine.core import Engine
from dist_engine.engine.validation import check_token_ids
from dist_engine.errors import InvalidRequest
from dist_engine.server import bodies
from dist_engine.server.bodies import B, Json
from dist_engine.server.chat import ChatReply, chat_request
from dist_engine.server.completions import CompletionReply
from dist_engine.server.errors import ApiError
from dist_engine.server.messages import Messages, MessagesReply, chat_of
from dist_engine.server.responses import Responses, ResponsesReply

MAX_DETOKENIZED = 1 << 20


class Api:
    def __init__(self, engine: Engine, settings: ApiSettings) -> None:
        self.engine, self._intake, self._settings = engine, engine.intake, settings
        self.names, self._created = settings.served_model_name or (engine.config.settings.model,), int(time.time())

    def _read(self, content: Any, kind: type[B]) -> B:
        body = bodies.read_body(content, kind)
        if body.model:
            self.require_model(body.model)
        return body

    def require_model(self, name: str) -> None:
        if name not in self.names:
            served = f"This server has {', '.join(self.names)}; --served-model-name sets the names"
            raise ApiError(404, f"The model {name!r:.200} does not exist. {served}.", "model", "model_not_found")

    def completion(self, content: Any) -> CompletionReply:
        return CompletionReply(self._read(content, bodies.Completion), self._intake, self.names[0])

    def chat(self, content: Any) -> ChatReply:
        return ChatReply(self._read(content, bodies.Chat), self._intake, self.names[0], self._settings)

    def responses(self, content: Any) -> ResponsesReply:
        return ResponsesReply(self._read(content, Responses), self._intake, self.names[0], self._settings)

    def messages(self, content: Any) -> MessagesReply:
        return MessagesReply(self._read(content, Messages), self._intake, self.names[0], self._settings)

    def count_tokens(self, content: Any) -> Json:
        prompt = self._render(chat_of(self._read(content, Messages)))
        return {"input_tokens": len(self._intake.require_tokenizer().encode(prompt, add_special_tokens=False))}

    def _render(self, body: bodies.Chat | bodies.Tokenize) -> str:
        return self._intake.chat.render(chat_request(body), self._settings)

    def tokenize(self, content: Any) -> Json:
        body, tokenizer = self._read(content, bodies.Tokenize), self._intake.require_tokenizer()
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        text = self._render(body) if body.prompt is None else body.prompt
        special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        tokens = tokenizer.encode(text, special)
        return {
            "count": len(tokens),
            "max_model_len": self.engine.config.max_model_len,
            "tokens": tokens,
            "token_strs": tokenizer.pretrained.convert_ids_to_tokens(tokens) if body.return_token_strs else None,
        }

    def detokenize(self, content: Any) -> Json:
        tokens = self._read(content, bodies.Detokenize).tokens
        if len(tokens) > MAX_DETOKENIZED:
            raise InvalidRequest(f"tokens holds {len(tokens)} ids, and the limit is {MAX_DETOKENIZED}.", "tokens")
        check_token_ids("tokens", tokens, self.engine.config.model.vocab_size)
        return {"prompt": self._intake.require_tokenizer().decode(tokens)}

    def models(self) -> list[Json]:
        config = self.engine.config
        shared = {"object": "model", "created": self._created, "owned_by": "dist-engine", "parent": None}
        shared |= {"root": config.settings.model, "max_model_len": config.max_model_len}
        return [{"id": name, **shared} for name in self.names]
