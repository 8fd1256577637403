"""The HTTP routes."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from dist_engine import __version__
from dist_engine.config.server import ServerSettings
from dist_engine.engine.console import log
from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.server import bodies
from dist_engine.server.api import Api
from dist_engine.server.errors import ApiError
from dist_engine.server.guards import Gate, Traffic, queue_is_full, read_limited
from dist_engine.server.messages import Messages
from dist_engine.server.metrics import Metrics
from dist_engine.server.reply import Reply
from dist_engine.server.responses import Responses
from dist_engine.server.sending import REQUEST_ID, ReplyResponse, error_response, json_response

# Larger bodies get threads of their own, so that no everyday request waits behind their template or tokenizing.
_LARGE_BYTES, _LARGE_OBJECTS = 256 << 10, 1000
_REPLICA_HEADER = "X-data-parallel-rank"


def build_app(api: Api, settings: ServerSettings, traffic: Traffic) -> FastAPI:
    app = FastAPI(title="dist-engine", version=__version__, redoc_url=None, root_path=settings.root_path)
    app.add_middleware(Gate, keys=settings.keys, traffic=traffic, most_active=settings.max_queued_requests)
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

    _add_posts(app, api, settings)
    _add_gets(app, api, traffic)
    if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":  # vLLM's guard, since any client could slow all the others
        _add_dev_routes(app, api)
    return app


def _add_posts(app: FastAPI, api: Api, settings: ServerSettings) -> None:
    engine, small_pool, large_pool = api.engine, ThreadPoolExecutor(4), ThreadPoolExecutor(2)
    routes: dict[str, tuple[Callable[[Any], Any], type]] = {
        "/v1/completions": (api.completion, bodies.Completion),
        "/v1/chat/completions": (api.chat, bodies.Chat),
        "/v1/responses": (api.responses, Responses),
        "/v1/messages": (api.messages, Messages),
        "/v1/messages/count_tokens": (api.count_tokens, Messages),
        "/tokenize": (api.tokenize, bodies.Tokenize),
        "/detokenize": (api.detokenize, bodies.Detokenize),
    }

    def endpoint_for(handler: Callable[[Any], Any]) -> Callable[[Request], Any]:
        async def endpoint(request: Request) -> Response:
            data, loop = await read_limited(request), asyncio.get_running_loop()
            pool = large_pool if len(data) > _LARGE_BYTES or data.count(b"{") > _LARGE_OBJECTS else small_pool
            result = await loop.run_in_executor(pool, lambda: handler(bodies.read_object(data)))
            if not isinstance(result, Reply):
                return json_response(result)
            if engine.open_choices + result.choices > settings.max_queued_requests:
                raise queue_is_full(settings.max_queued_requests)
            if request.headers.get("x-request-id"):  # which wins over the body's, as in vLLM
                result.request_id = request.scope[REQUEST_ID]
            request.scope[REQUEST_ID] = result.request_id
            if settings.enable_log_requests:
                await loop.run_in_executor(pool, _log_request, result)
            return ReplyResponse(result, Stream(engine, result.requests, _wanted_replica(request, engine.config.dp)))

        return endpoint

    # Plain routes, tried first: FastAPI's own would solve dependencies for each request, and these have none.
    app.router.routes[:0] = [Route(path, endpoint_for(each), methods=["POST"]) for path, (each, _) in routes.items()]
    _describe_posts(app, {path: kind for path, (_, kind) in routes.items()})


def _describe_posts(app: FastAPI, kinds: dict[str, type]) -> None:
    schemas, components = msgspec.json.schema_components(kinds.values(), ref_template="#/components/schemas/{name}")
    describe, paths = app.openapi, {}
    for path, schema in zip(kinds, schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": {"200": {"description": "The reply"}}}}

    def openapi() -> dict[str, Any]:
        others = describe()
        return others | {"paths": paths | others["paths"], "components": {"schemas": components}}

    app.openapi = openapi  # type: ignore[method-assign]


def _log_request(reply: Reply) -> None:
    params = f"{reply.requests[0].params!r:.2000}"
    for request in reply.requests:
        log.info("Request %r: %.1000r, %s", reply.id, (request.text or request.prompt)[:1000], params)


def _wanted_replica(request: Request, replicas: int) -> int | None:
    value = request.headers.get(_REPLICA_HEADER)
    if value is not None and value not in map(str, range(replicas)):
        raise InvalidRequest(f"{_REPLICA_HEADER} must be from 0 to {replicas - 1}.", _REPLICA_HEADER)
    return None if value is None else int(value)


def _add_gets(app: FastAPI, api: Api, traffic: Traffic) -> None:
    engine, metrics = api.engine, Metrics(api.engine, api.names[0])

    @app.get("/health")
    @app.get("/ping")
    async def health() -> Response:
        """200 while a request would be served, even if it must wait for a restart."""
        return Response(status_code=503 if engine.failure or traffic.draining else 200)

    @app.get("/ready")
    async def ready() -> Response:
        """200 while a replica is ready now."""
        return Response(status_code=200 if engine.is_ready and not traffic.draining else 503)

    @app.get("/status")
    async def status() -> Response:
        return json_response(engine.status())

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": api.models()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        api.require_model(name)
        return json_response(api.models()[api.names.index(name)])

    @app.get("/v1/responses/{_:path}", include_in_schema=False)
    async def stored_response() -> Response:
        raise ApiError(404, "This server stores no responses. Keep a response's output, and send it back in input.")


def _add_dev_routes(app: FastAPI, api: Api) -> None:
    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        if request.query_params.get("reset_running_requests", "false").lower() not in ("false", "0"):
            raise InvalidRequest("reset_running_requests is not supported.", "reset_running_requests")
        await asyncio.to_thread(api.engine.reset_prefix_cache)
        return json_response({"success": True})
