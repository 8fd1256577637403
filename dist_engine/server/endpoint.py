"""The path of a POST request: read its body, prepare it, check for room, and hand it to the engine."""

import asyncio
import time
from typing import TYPE_CHECKING

from fastapi import Request, Response

from dist_engine.config.server import ServerSettings
from dist_engine.console import log
from dist_engine.engine.streams import Stream
from dist_engine.errors import InvalidRequest
from dist_engine.server.admission import BodyReader
from dist_engine.server.api import Api
from dist_engine.server.asgi import REQUEST_ID
from dist_engine.server.bodies import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES
from dist_engine.server.control import Control, ControlCaller
from dist_engine.server.errors import ApiError
from dist_engine.server.guards import KEY_DIGEST
from dist_engine.server.handlers import Caller
from dist_engine.server.preparation import Handler, Preparer
from dist_engine.server.reply import Reply
from dist_engine.server.sending import ReplyResponse
from dist_engine.server.traffic import Traffic

if TYPE_CHECKING:
    from dist_engine.server.tracing.tracer import Tracer

MAX_QUEUED_PIXEL_BYTES = 4 << 30  # in each API process
_REPLICA_HEADER = "X-data-parallel-rank"
_PRIORITY_HEADER = "X-Vllm-Priority"


class PostEndpoint:
    """Serves every POST route. The routes differ only in their handler."""

    def __init__(
        self,
        api: Api,
        preparer: Preparer,
        settings: ServerSettings,
        traffic: Traffic,
        control: ControlCaller,
        tracer: "Tracer | None",
    ) -> None:
        self._engine = api.engine
        self._max_log_len = api.settings.max_log_len
        self._preparer = preparer
        self._settings = settings
        self._traffic = traffic
        self.bodies = BodyReader(traffic, MAX_BODY_BYTES_WITH_IMAGES if api.engine.config.vision else MAX_BODY_BYTES)
        self._control = control
        self._tracer = tracer

    async def answer(self, handler: Handler, request: Request) -> Response:
        arrival_time = time.monotonic()
        async with self.bodies.admit(request) as data:
            # Replies are limited as well as choices, since a reply outlasts its choices if its client reads slowly.
            num_replies = self._traffic.total("requests") - self._traffic.total("preparing")
            self._check_queue(num_replies + 1)
            reply = await self._preparer.prepare(handler, data, await self._caller(request))
        if not isinstance(reply, Reply):  # the route generates nothing, and this is its JSON
            return Response(reply, media_type="application/json")

        if reply.requests[0].packed_prompt.images and self._engine.open_pixel_bytes > MAX_QUEUED_PIXEL_BYTES:
            raise ApiError(429, f"Queued images fill {MAX_QUEUED_PIXEL_BYTES >> 30} GiB. Try again later.")
        self._claim_room(reply.num_choices)
        if request.headers.get("x-request-id"):  # which wins over the body's, as in vLLM
            reply.request_id = request.scope[REQUEST_ID]
        request.scope[REQUEST_ID] = reply.request_id
        if self._settings.enable_log_requests:
            await asyncio.to_thread(_log_request, reply, self._max_log_len)

        requests = reply.requests
        # Gateways send the header to any server, and count on it to win over the client's own field.
        if _PRIORITY_HEADER in request.headers and self._engine.config.settings.scheduling_policy == "priority":
            requests = self._engine.input_processor.with_priority(requests, _header_priority(request))
        replica = _wanted_replica(request, self._engine.config.max_dp)
        if self._tracer is None:
            return ReplyResponse(reply, Stream(self._engine, requests, replica))
        stream = self._tracer.stream(
            requests, replica, headers=request.headers, reply_id=reply.id, arrival_time=arrival_time
        )
        return ReplyResponse(reply, stream)

    async def _caller(self, request: Request) -> Caller:
        lora = self._engine.config.lora
        adapter_names = None
        if lora and lora.updates_at_run_time:  # perhaps through another API process
            adapter_names = await self._control.call(Control.adapter_names)
        return Caller(request.scope.get(KEY_DIGEST, b""), adapter_names)

    def _claim_room(self, num_choices: int) -> None:
        """The claim comes before the check, so that two API processes cannot both take the queue's last place."""
        self._traffic.local.choices = self._engine.open_choices + num_choices
        try:
            self._check_queue(self._traffic.total("choices"))
        except ApiError:
            self._traffic.local.choices = self._engine.open_choices
            raise

    def _check_queue(self, length: int) -> None:
        """Refuse the request if it would make the queue longer than its limit."""
        limit = self._settings.max_queued_requests
        if length > limit:
            raise ApiError(
                429, f"The queue has no room for this request (--max-queued-requests {limit}). Try again later."
            )


def _log_request(reply: Reply, max_length: int) -> None:
    params = f"{reply.requests[0].params!r:.2000}"
    for request in reply.requests:
        prompt = request.text or request.prompt_list()
        log.info("Request %r: %r, %s", reply.id, prompt[:max_length], params)


def _header_priority(request: Request) -> int:
    try:
        return int(request.headers[_PRIORITY_HEADER])
    except ValueError:
        raise InvalidRequest(f"{_PRIORITY_HEADER} must be an integer.", _PRIORITY_HEADER) from None


def _wanted_replica(request: Request, num_replicas: int) -> int | None:
    """The replica that the request's header asks for, if it does."""
    value = request.headers.get(_REPLICA_HEADER)
    if value is None:
        return None
    if value not in map(str, range(num_replicas)):
        raise InvalidRequest(f"{_REPLICA_HEADER} must be from 0 to {num_replicas - 1}.", _REPLICA_HEADER)
    return int(value)
