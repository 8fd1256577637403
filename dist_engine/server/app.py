"""The HTTP routes."""

import os
from functools import partial
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from dist_engine import __version__
from dist_engine.config.server import ServerSettings
from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.server import bodies
from dist_engine.server.adapters import add_adapter_routes
from dist_engine.server.api import Api
from dist_engine.server.asgi import error_response, json_response
from dist_engine.server.control import Control, ControlCaller
from dist_engine.server.decoding import Json
from dist_engine.server.endpoint import PostEndpoint
from dist_engine.server.errors import ApiError
from dist_engine.server.guards import Gate
from dist_engine.server.handlers import Handlers, unknown_model
from dist_engine.server.messages import Messages
from dist_engine.server.preparation import Handler
from dist_engine.server.response_counts import ResponseCounter
from dist_engine.server.responses import Responses
from dist_engine.server.rollouts import add_rollout_routes
from dist_engine.server.scaling import add_scaling_routes
from dist_engine.server.token_generation import Generate
from dist_engine.server.traffic import Traffic

# Each route's handler, and its body's type for /docs.
_POSTS: dict[str, tuple[Handler, type]] = {
    "/v1/completions": (Handlers.completion, bodies.Completion),
    "/v1/chat/completions": (Handlers.chat, bodies.Chat),
    "/v1/completions/render": (Handlers.render_completion, bodies.Completion),
    "/v1/chat/completions/render": (Handlers.render_chat, bodies.Chat),
    "/v1/responses": (Handlers.responses, Responses),
    "/v1/messages": (Handlers.messages, Messages),
    "/v1/messages/count_tokens": (Handlers.count_tokens, Messages),
    "/inference/v1/generate": (Handlers.generate, Generate),
    "/tokenize": (Handlers.tokenize, bodies.Tokenize),
    "/detokenize": (Handlers.detokenize, bodies.Detokenize),
}


def build_app(
    api: Api, endpoint: PostEndpoint, settings: ServerSettings, traffic: Traffic, control: ControlCaller
) -> ASGIApp:
    app = FastAPI(title="dist-engine", version=__version__, redoc_url=None, root_path=settings.root_path)
    app.add_middleware(Gate, settings=settings, traffic=traffic)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id"],
    )

    @app.exception_handler(EngineError)
    @app.exception_handler(HTTPException)
    async def answer_error(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            route = f"{request.method} {request.scope['path']!r:.200}"
            error = ApiError(error.status_code, f"{error.detail}: there is no route {route}. /docs lists the routes.")
        return error_response(request.scope, error)

    _add_posts(app, endpoint)
    _add_probes(app, traffic, control)
    _add_gets(app, api, control)
    lora = api.engine.config.lora
    if lora and lora.updates_at_run_time:
        add_adapter_routes(app, endpoint.bodies, control, api.names)
    if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":  # vLLM's guard, since any client could slow all the others
        _add_dev_routes(app, control)
        add_rollout_routes(app, endpoint.bodies, control, api.engine.config)
    if api.engine.config.elastic:
        add_scaling_routes(app, endpoint.bodies, control)
    return ResponseCounter(app, traffic)


def _add_posts(app: FastAPI, endpoint: PostEndpoint) -> None:
    # These are Starlette's routes. FastAPI's would resolve dependencies for each request, and there are none.
    routes = [Route(path, partial(endpoint.answer, handler), methods=["POST"]) for path, (handler, _) in _POSTS.items()]
    app.router.routes[:0] = routes  # so that they are tried first
    _describe_posts(app, {path: kind for path, (_, kind) in _POSTS.items()})


def _describe_posts(app: FastAPI, kinds: dict[str, type]) -> None:
    """Add the POST routes to the OpenAPI schema, which lists only FastAPI's own. `kinds` are their bodies' types."""
    schemas, components = msgspec.json.schema_components(kinds.values(), ref_template="#/components/schemas/{name}")
    describe = app.openapi
    paths = {}
    for path, schema in zip(kinds, schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": {"200": {"description": "The reply"}}}}

    def openapi() -> dict[str, Any]:
        others = describe()
        return others | {"paths": paths | others["paths"], "components": {"schemas": components}}

    app.openapi = openapi  # type: ignore[method-assign]


def _add_probes(app: FastAPI, traffic: Traffic, control: ControlCaller) -> None:
    @app.get("/live")
    async def live() -> Response:
        """200 until the engine fails, even while it waits for a host. For a liveness probe."""
        health = await control.call(Control.health)
        return Response(status_code=200 if health.is_alive else 503)

    @app.get("/health")
    @app.get("/ping")
    async def health() -> Response:
        """200 while a replica is ready or starting. For a gateway."""
        health = await control.call(Control.health)
        return Response(status_code=200 if health.is_available and not traffic.server.is_draining else 503)

    @app.get("/ready")
    async def ready() -> Response:
        """200 while a replica is ready now."""
        health = await control.call(Control.health)
        return Response(status_code=200 if health.is_ready and not traffic.server.is_draining else 503)

    @app.get("/load")
    async def load() -> Response:
        """The POST requests that have not been answered in full."""
        return json_response({"server_load": traffic.total("requests")})

    @app.get("/status")
    async def status() -> Response:
        return json_response(await control.call(Control.status))

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(await control.call(Control.metrics), media_type=CONTENT_TYPE_LATEST)


def _add_gets(app: FastAPI, api: Api, control: ControlCaller) -> None:
    async def list_models() -> list[Json]:
        served = api.models()
        adapters = await control.call(Control.adapter_cards) if api.engine.config.lora else []
        return served + [served[0] | adapter for adapter in adapters]

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": await list_models()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        cards = {card["id"]: card for card in await list_models()}
        if name not in cards:
            raise unknown_model(name, cards)
        return json_response(cards[name])

    @app.get("/v1/responses/{_:path}", include_in_schema=False)
    async def stored_response() -> Response:
        raise ApiError(404, "This server stores no responses. Keep a response's output, and send it back in input.")


def _add_dev_routes(app: FastAPI, control: ControlCaller) -> None:
    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        if request.query_params.get("reset_running_requests", "false").lower() not in ("false", "0"):
            raise InvalidRequest("reset_running_requests is not supported.", "reset_running_requests")
        await control.call(Control.reset_prefix_cache)
        return json_response({"success": True})

    @app.post("/reset_encoder_cache")
    async def reset_encoder_cache() -> Response:
        """Trainers post this after an update, which has emptied every cache already."""
        return Response()
