"""The HTTP routes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from dist_engine import __version__
from dist_engine.config.server import ServerSettings
from dist_engine.engine.console import log
from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.server import bodies
from dist_engine.server.api import Api
from dist_engine.server.errors import ApiError
from dist_engine.server.guards import Gate, Traffic, queue_is_full, read_limited
from dist_engine.server.metrics import Metrics
from dist_engine.server.reply import Reply
from dist_engine.server.sending import ReplyResponse, error_response, json_response

# Larger bodies get threads of their own, so that no everyday request waits behind their tokenizing.
_LARGE_BODY = 256 << 10
_REPLICA_HEADER = "X-data-parallel-rank"


def build_app(api: Api, settings: ServerSettings, traffic: Traffic) -> FastAPI:
    app = FastAPI(title="dist-engine", version=__version__, redoc_url=None, root_path=settings.root_path)
    app.add_middleware(Gate, keys=settings.keys, traffic=traffic, most_active=settings.max_queued_requests)
    app.add_middleware(CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(EngineError)
    @app.exception_handler(HTTPException)
    async def answer_error(_: Request, error: Any) -> Response:
        return error_response(error if isinstance(error, EngineError) else ApiError(error.status_code, error.detail))

    _add_posts(app, api, settings)
    _add_gets(app, api, traffic)
    return app


def _add_posts(app: FastAPI, api: Api, settings: ServerSettings) -> None:
    engine, pools = api.engine, (ThreadPoolExecutor(4), ThreadPoolExecutor(2))
    routes: dict[str, tuple[Callable[[Any], Any], type]] = {
        "/v1/completions": (api.completion, bodies.Completion),
        "/v1/chat/completions": (api.chat, bodies.Chat),
        "/tokenize": (api.tokenize, bodies.Tokenize),
        "/detokenize": (api.detokenize, bodies.Detokenize),
    }

    def endpoint_for(handler: Callable[[Any], Any]) -> Callable[[Request], Any]:
        async def endpoint(request: Request) -> Response:
            data, loop = await read_limited(request), asyncio.get_running_loop()
            result = await loop.run_in_executor(
                pools[len(data) > _LARGE_BODY], lambda: handler(bodies.read_object(data))
            )
            if not isinstance(result, Reply):
                return json_response(result)
            if engine.open_choices + result.choices > settings.max_queued_requests:
                raise queue_is_full(settings.max_queued_requests)
            for each in result.requests if settings.enable_log_requests else ():
                log.info("Request %s: %.1000r, %.2000r", result.head["id"], each.text or each.prompt, each.params)
            return ReplyResponse(result, Stream(engine, result.requests, _wanted_replica(request, engine.config.dp)))

        return endpoint

    kinds = [kind for _, kind in routes.values()]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    for (path, (handler, _)), schema in zip(routes.items(), schemas, strict=True):
        described = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        app.post(path, name=handler.__name__, openapi_extra=described)(endpoint_for(handler))
    describe = app.openapi
    app.openapi = lambda: describe() | {"components": {"schemas": components}}  # type: ignore[method-assign]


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
