"""Streaming generation for asyncio programs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cached_property

from dist_engine.engine.intake import Prompt
from dist_engine.engine.llm import Client
from dist_engine.engine.outputs import RequestOutput
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.results import Results
from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError, InvalidRequest


class _Aborted(EngineError):
    pass


class AsyncLLM(Client):
    """Takes the same arguments as `LLM`, and blocks while the engine starts."""

    @cached_property
    def _streams(self) -> dict[str, Stream]:
        return {}

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncIterator[RequestOutput]:
        """Yields all that has been generated so far, each time that grows. Closing it aborts the request."""
        params = sampling_params or self.get_default_sampling_params()
        (request,) = await asyncio.to_thread(self._engine.intake.prepare, [prompt], params)
        name = f"auto-{next(self._request_ids)}" if request_id is None else request_id
        if name in self._streams:
            raise InvalidRequest(f"Request {name!r} is still running.", "request_id")
        results = Results(name, request, self._engine.intake.tokenizer)
        with Stream(self._engine, [request]) as stream, suppress(_Aborted):
            self._streams[name] = stream
            try:
                async for deltas in stream:
                    for delta in deltas:
                        results.add(delta)
                    yield results.snapshot()
            finally:
                del self._streams[name]

    async def abort(self, request_id: str) -> None:
        """End a request. Its iterator stops, with no error."""
        if stream := self._streams.get(request_id):
            stream.fail(_Aborted("aborted"))
