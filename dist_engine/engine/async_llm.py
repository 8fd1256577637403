"""Streaming generation for asyncio programs."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any

from dist_engine.coordinator.rollouts import PauseMode
from dist_engine.engine.base import BaseLLM
from dist_engine.engine.image_inputs import read_prompt
from dist_engine.engine.input_processor import PromptType, TokenizedRequest
from dist_engine.engine.output_builder import RequestOutputBuilder
from dist_engine.engine.outputs import RequestOutput
from dist_engine.engine.params import LoRARequest, RequestOutputKind, SamplingParams
from dist_engine.engine.rollouts import WeightSource
from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError, InvalidRequest


class _Aborted(EngineError):
    """Ends the stream of a request that `abort` named. Its reader never sees this."""


@dataclass
class _GenerateCall:
    """A call of `generate` that has not ended."""

    preparing: asyncio.Task[TokenizedRequest]
    stream: Stream | None = None  # None until it is prepared
    aborted: bool = False


class AsyncLLM(BaseLLM):
    """Takes the same arguments as `LLM`, and blocks while the engine starts."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._running: dict[str, _GenerateCall] = {}

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncIterator[RequestOutput]:
        """Yields results as `output_kind` asks: by default all so far, as it grows. Closing it aborts the request."""
        self._engine.check_serving()
        name = f"auto-{next(self._request_ids)}" if request_id is None else request_id
        if name in self._running:
            raise InvalidRequest(f"Request {name!r} is still running.", "request_id")
        params = sampling_params or self.get_default_sampling_params()
        running = _GenerateCall(asyncio.create_task(self._prepare(prompt, params, priority, lora_request)))
        self._running[name] = running  # before the first wait, so that `abort` finds it
        try:
            await asyncio.wait([running.preparing])
            if running.aborted:
                return
            request = running.preparing.result()
            builder = RequestOutputBuilder(name, request, self._engine.input_processor.tokenizer)
            running.stream = Stream(self._engine, [request])
            with running.stream, suppress(_Aborted):
                async for deltas in running.stream:
                    if any(delta.prompt_logprobs is not None for delta in deltas):  # can be millions of objects
                        result = await asyncio.to_thread(builder.update, deltas)
                    else:
                        result = builder.update(deltas)
                    if result.finished or params.output_kind is not RequestOutputKind.FINAL_ONLY:
                        yield result
        finally:
            running.preparing.cancel()
            del self._running[name]

    async def _prepare(
        self, prompt: PromptType, params: SamplingParams, priority: int, lora: LoRARequest | None
    ) -> TokenizedRequest:
        input_processor = self._engine.input_processor
        prompt, images = await read_prompt(input_processor, prompt)
        requests = await asyncio.to_thread(input_processor.with_images(images).prepare, [prompt], params)
        if lora is not None:
            requests = await asyncio.to_thread(self._with_adapters, requests, lora)
        requests = input_processor.with_priority(requests, priority)
        (request,) = await input_processor.add_grammar_async(requests)
        return request

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End a request, or several. Its iterator stops, with no error."""
        several = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        names: list[Any] = list(request_id) if several else [request_id]
        if not all(name in self._running for name in names):
            await asyncio.sleep(0)  # a task that was only just created has yet to begin its request
        for name in names:
            running = self._running.get(name)
            if running is None:
                continue
            running.aborted = True
            running.preparing.cancel()
            if running.stream:
                running.stream.fail(_Aborted("aborted"))

    async def reset_prefix_cache(self) -> bool:
        """No later request finds what is cached now. Running requests go on. Returns True."""
        await asyncio.to_thread(self._engine.reset_prefix_cache)
        return True

    async def update_weights(self, source: WeightSource, weight_version: str | None = None) -> str:
        """Replace every weight, from a folder or from named tensors. Returns the new version's name."""
        return await asyncio.to_thread(self._engine.rollouts.update_weights, source, weight_version)

    async def get_weight_version(self) -> str:
        return self._engine.rollouts.weight_version()

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Free the GPU's memory. Level 1 keeps the weights in host memory, and level 2 drops them."""
        await asyncio.to_thread(self._engine.rollouts.sleep, level, mode)

    async def wake_up(self, tags: list[str] | None = None) -> bool:
        """Take back the memory of "weights", of "kv_cache", or by default of both. Returns whether all is awake."""
        return await asyncio.to_thread(self._engine.rollouts.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._engine.rollouts.is_sleeping()

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """New requests wait until `resume_generation`. `mode` is what becomes of the others."""
        await asyncio.to_thread(self._engine.rollouts.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._engine.rollouts.resume)

    async def is_paused(self) -> bool:
        return self._engine.rollouts.is_paused()
