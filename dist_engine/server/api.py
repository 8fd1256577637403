"""The API apart from HTTP, so that a batch file gets the same answers. Its methods block, and are thread-safe."""

import time
from typing import Any

from dist_engine.config.server import ApiSettings
from dist_engine.engine.client import EngineClient
from dist_engine.engine.image_inputs import run_on_own_thread
from dist_engine.errors import Refusal
from dist_engine.media.parts import with_notes
from dist_engine.server.decoding import Json
from dist_engine.server.handlers import Handlers
from dist_engine.server.images import split_images
from dist_engine.server.reply import Reply


class Api:
    """The engine, with the handlers that prepare requests for it."""

    def __init__(self, engine: EngineClient, settings: ApiSettings, created: int | None = None) -> None:
        """`created` is the time that /v1/models gives, by default now."""
        self.engine = engine
        self.settings = settings
        self.handlers = Handlers(engine.input_processor, settings)
        self.names = self.handlers.names
        shared_names = set(self.names) & set(self.handlers.adapter_names)
        if shared_names:
            raise Refusal(f"--lora-modules has an adapter with the model's own name, {min(shared_names)!r}. Rename it.")
        self.created = created or int(time.time())

    def completion(self, content: Any) -> Reply:
        return self._with_grammar(self.handlers.completion(content))

    def chat(self, content: Any) -> Reply:
        with_images = split_images(content, self.engine.input_processor)
        images = run_on_own_thread(with_images.read(self.engine.input_processor)) if with_images else {}
        return self._with_grammar(self.handlers.with_images(images).chat(with_notes(content, images)))

    def _with_grammar(self, reply: Reply) -> Reply:
        reply.set_requests(self.engine.input_processor.add_grammar(reply.requests))
        return reply

    def models(self) -> list[Json]:
        """The entries of /v1/models, one for each served name."""
        config = self.engine.config
        shared = {
            "object": "model",
            "created": self.created,
            "owned_by": "dist-engine",
            "parent": None,
            "root": config.settings.model,
            "max_model_len": config.max_model_len,
        }
        return [{"id": name, **shared} for name in self.names]
