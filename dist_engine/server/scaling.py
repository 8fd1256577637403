"""The routes that add and remove replicas."""

from typing import Annotated

from fastapi import FastAPI, Request, Response
from msgspec import Meta

from dist_engine.errors import ResizeInProgress
from dist_engine.server.admission import BodyReader
from dist_engine.server.asgi import json_response
from dist_engine.server.bodies import Body
from dist_engine.server.control import Control, ControlCaller
from dist_engine.server.errors import ApiError


class Scale(Body, kw_only=True):
    new_data_parallel_size: int
    drain_timeout: Annotated[float, Meta(ge=0, le=1e6)] = 120.0


def add_scaling_routes(app: FastAPI, bodies: BodyReader, control: ControlCaller) -> None:
    @app.post("/scale_elastic_ep")
    async def scale(request: Request) -> Response:
        """Resize to `new_data_parallel_size` replicas. Those that leave get `drain_timeout` seconds to finish."""
        body = await bodies.read_small(request, Scale)
        try:
            await control.call(Control.resize, body.new_data_parallel_size, body.drain_timeout)
        except ResizeInProgress as error:
            raise ApiError(409, str(error)) from None
        return json_response({"message": f"Scaled to {body.new_data_parallel_size} data parallel engines"})

    @app.post("/is_scaling_elastic_ep")
    async def is_scaling() -> Response:
        status = await control.call(Control.status)
        return json_response({"is_scaling_elastic_ep": status["resizing_to"] is not None})
