"""The routes that a trainer uses between its rollouts. They exist only under VLLM_SERVER_DEV_MODE=1, as in vLLM."""

import asyncio
import math
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Request, Response
from msgspec import Meta, Struct

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.rollouts import PauseMode
from dist_engine.engine.rollouts import RolloutControl
from dist_engine.errors import InvalidRequest
from dist_engine.server.admission import BodyReader
from dist_engine.server.asgi import json_response
from dist_engine.server.control import Control, ControlCaller
from dist_engine.server.decoding import Json, convert, read_object
from dist_engine.weight_commands import TensorSpec, TrainerGroup

T = TypeVar("T")
_MAX_TENSOR_ELEMENTS = 1 << 40
_Shape = Annotated[list[Annotated[int, Meta(ge=0, le=_MAX_TENSOR_ELEMENTS)]], Meta(max_length=8)]


class _PauseQuery(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class _SleepQuery(Struct):
    level: int = 1
    mode: PauseMode = "abort"


class _WorldSizeQuery(Struct):
    include_dp: bool = True


class _InitBody(Struct):
    init_info: TrainerGroup


class _UpdateInfo(Struct):
    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[_Shape] = []
    src: int = 0

    def specs(self) -> list[TensorSpec]:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise InvalidRequest("names, dtype_names and shapes must have one length.", "update_info")
        if any(math.prod(filter(None, shape)) > _MAX_TENSOR_ELEMENTS for shape in self.shapes):
            raise InvalidRequest(f"A tensor can have at most {_MAX_TENSOR_ELEMENTS} elements.", "update_info")
        return list(map(TensorSpec, self.names, self.dtype_names, self.shapes))


class _UpdateBody(Struct):
    weight_dir: str | None = None
    update_info: _UpdateInfo | None = None
    weight_version: str | None = None


class _FinishBody(Struct):
    weight_version: str | None = None


class _RenameBody(Struct):
    new_version: str


def add_rollout_routes(app: FastAPI, bodies: BodyReader, control: ControlCaller, config: EngineConfig) -> None:
    async def call(method: Callable[..., T], *arguments: Any) -> T:
        return await control.call(Control.rollouts, method, *arguments)

    async def read(request: Request, kind: type[T]) -> T:
        async with bodies.admit(request) as data:
            content = bytes(data) or b"{}"
        return await asyncio.to_thread(lambda: convert(read_object(content), kind))

    def query(request: Request, kind: type[T]) -> T:
        return convert(dict(request.query_params), kind)

    @app.post("/pause")
    async def pause(request: Request) -> Response:
        """New requests wait until /resume. `mode` is what becomes of the others: abort, wait or keep."""
        options = query(request, _PauseQuery)
        await call(RolloutControl.pause, options.mode, options.clear_cache)
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        await call(RolloutControl.resume)
        return json_response({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await call(RolloutControl.is_paused)})

    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        """Free the GPU's memory. `level` 1 keeps the weights in host memory, and 2 drops them."""
        options = query(request, _SleepQuery)
        await call(RolloutControl.sleep, options.level, options.mode)
        return json_response({"status": "sleeping", "level": options.level})

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        tags = request.query_params.getlist("tags") or None
        is_awake = await call(RolloutControl.wake_up, tags)
        return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await call(RolloutControl.is_sleeping)})

    @app.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        """Load the folder `weight_dir`, or receive the tensors of `update_info` from the trainer."""
        body = await read(request, _UpdateBody)
        if body.weight_dir is not None and body.update_info is None:
            name = await call(RolloutControl.update_weights, body.weight_dir, body.weight_version)
            return json_response({"message": "Weights updated", "weight_version": name})
        if body.update_info is None or body.weight_dir is not None:
            raise InvalidRequest("Give either weight_dir or update_info.", "weight_dir")
        await call(RolloutControl.receive_broadcast, body.update_info.specs(), body.update_info.src)
        return json_response({"message": "Weights updated"})

    @app.post("/init_weight_transfer_engine")
    async def join_trainer(request: Request) -> Response:
        body = await read(request, _InitBody)
        await call(RolloutControl.join_trainer, body.init_info)
        return json_response({"message": "Weight transfer initialized"})

    @app.post("/shutdown_weight_transfer_engine")
    async def leave_trainer() -> Response:
        await call(RolloutControl.join_trainer, None)
        return json_response({"message": "Weight transfer shut down"})

    @app.post("/start_weight_update")
    async def start_update() -> Response:
        await call(RolloutControl.start_update)
        return json_response({"message": "Weight update started"})

    @app.post("/finish_weight_update")
    async def finish_update(request: Request) -> Response:
        body = await read(request, _FinishBody)
        name = await call(RolloutControl.finish_update, body.weight_version)
        return json_response({"message": "Weight update finished", "weight_version": name})

    @app.post("/update_weight_version")
    async def rename_version(request: Request) -> Response:
        body = await read(request, _RenameBody)
        await call(RolloutControl.rename_version, body.new_version)
        return json_response({"success": True, "new_version": body.new_version})

    @app.get("/weight_info")
    async def weight_info() -> Response:
        return json_response({"weight_version": await call(RolloutControl.weight_version)})

    @app.get("/get_world_size")
    async def world_size(request: Request) -> Response:
        status = await control.call(Control.status)
        num_replicas = status["layout"]["dp"] if query(request, _WorldSizeQuery).include_dp else 1
        return json_response({"world_size": num_replicas * config.settings.replica_size})

    @app.get("/server_info")
    async def server_info(request: Request) -> Response:
        """The settings that trainers ask for, under vLLM's names. With `config_format=json` they are an object."""
        status = await control.call(Control.status)
        described = _describe(config, status["layout"]["dp"])
        as_json = request.query_params.get("config_format") == "json"
        return json_response({"vllm_config": described if as_json else str(described)})


def _describe(config: EngineConfig, num_replicas: int) -> Json:
    settings = config.settings
    lora = config.lora
    quantization = config.model.quantization
    return {
        "model_config": {
            "model": settings.model,
            "dtype": f"torch.{config.dtype}",
            "max_model_len": config.max_model_len,
            "max_logprobs": settings.max_logprobs,
            "logprobs_mode": settings.logprobs_mode,
            "quantization": quantization.method if quantization and quantization.formats else None,
            "return_sampling_mask": False,
            "enable_return_routed_experts": settings.enable_return_routed_experts,
            "enable_sleep_mode": settings.enable_sleep_mode,
        },
        "parallel_config": {
            "tensor_parallel_size": config.tp,
            "pipeline_parallel_size": config.pp,
            "data_parallel_size": num_replicas,
            "decode_context_parallel_size": config.dcp,
            "enable_expert_parallel": settings.enable_expert_parallel,
            "world_size": settings.replica_size,
        },
        "cache_config": {"block_size": settings.block_size, "enable_prefix_caching": settings.enable_prefix_caching},
        "scheduler_config": {
            "max_num_seqs": config.max_num_seqs,
            "max_num_batched_tokens": config.max_num_batched_tokens,
        },
        "lora_config": lora and {"max_loras": lora.max_loras, "max_lora_rank": lora.max_lora_rank},
        "weight_transfer_config": settings.weight_transfer_config,
    }
