"""The routes that load and unload adapters."""

from typing import Annotated

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta

from dist_engine.errors import InvalidRequest
from dist_engine.server.admission import BodyReader
from dist_engine.server.bodies import Body
from dist_engine.server.control import Control, ControlCaller
from dist_engine.server.errors import ApiError

_Text = Annotated[str, Meta(min_length=1)]


class LoadAdapter(Body, kw_only=True):
    lora_name: _Text
    lora_path: _Text
    load_inplace: bool = False


class UnloadAdapter(Body, kw_only=True):
    lora_name: _Text
    lora_int_id: int | None = None  # which vLLM takes too


def add_adapter_routes(app: FastAPI, bodies: BodyReader, control: ControlCaller, model_names: tuple[str, ...]) -> None:
    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        """Read the adapter in `lora_path`. From then on, a request's `model` can be `lora_name`."""
        body = await bodies.read_small(request, LoadAdapter)
        if body.lora_name in model_names:
            raise InvalidRequest(f"{body.lora_name!r} is the base model's name. Choose another.", "lora_name")
        await control.call(Control.load_adapter, body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        """Forget an adapter. The requests that have started with it finish with it."""
        body = await bodies.read_small(request, UnloadAdapter)
        was_loaded = await control.call(Control.unload_adapter, body.lora_name)
        if not was_loaded:
            raise ApiError(404, f"The adapter {body.lora_name!r} cannot be found.", "lora_name")
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
