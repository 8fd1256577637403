"""Sends `bench`'s requests to a server, and times their replies."""

import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np

from dist_engine.errors import Refusal, quote

# Below servers' own limits, or a request after a pause could take a connection that the server is just closing.
_KEEP_ALIVE_SECONDS = 1


@dataclass(frozen=True)
class BenchTarget:
    """The server to measure, and how to ask it."""

    url: str
    key: str | None = None
    endpoint: str = "/v1/completions"
    model: str | None = None  # None for the first that the server lists
    ignore_eos: bool = True

    @property
    def is_chat(self) -> bool:
        return "chat" in self.endpoint


@dataclass
class RequestTiming:
    """When one request was sent, when each chunk of its reply came, and the server's counts if it gave them."""

    sent: float
    input_len: int  # the client's estimate of `prompt_tokens`
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None


class _ListedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _StreamUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _StreamChoice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    finish_reason: Any = None


class _StreamChunk(msgspec.Struct):
    choices: list[_StreamChoice] | None = None
    usage: _StreamUsage | None = None
    error: Any = None


@dataclass
class BenchClient:
    """Streams completions from one model of a server. `connect` makes one."""

    target: BenchTarget
    session: aiohttp.ClientSession
    model: str
    max_model_len: int | None  # None if the server does not list it

    def body(self, prompt: str | msgspec.Raw, max_tokens: int) -> dict[str, Any]:
        """A request for a prompt, which is text or JSON that is already encoded."""
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.target.is_chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        if self.target.ignore_eos:
            body["ignore_eos"] = True
        return body

    async def send(self, body: dict[str, Any], input_len: int) -> RequestTiming:
        """Send a request and read its whole reply. A failure is recorded, and not raised."""
        url = self.target.url + self.target.endpoint
        data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        timing = RequestTiming(sent=time.perf_counter(), input_len=input_len)
        try:
            async with self.session.post(url, data=data) as response:
                if response.status != 200:
                    raise ValueError(f"status {response.status}: {await response.text():.300}")
                async for line in response.content:
                    if line.startswith(b"data:") and b"{" in line:
                        _record_chunk(msgspec.json.decode(line.removeprefix(b"data:"), type=_StreamChunk), timing)
            if not timing.arrivals:
                raise ValueError("the reply held no tokens")
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            timing.error = quote(error)
        return timing


@asynccontextmanager
async def connect(target: BenchTarget) -> AsyncIterator[BenchClient]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        headers={"Authorization": f"Bearer {target.key}"} if target.key else {},
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600),
        read_bufsize=1 << 20,
    ) as session:
        model = await _find_model(session, target)
        yield BenchClient(target=target, session=session, model=model.id, max_model_len=model.max_model_len)


async def _find_model(session: aiohttp.ClientSession, target: BenchTarget) -> _ListedModel:
    """The target's entry in /v1/models. A model that the user names need not be listed."""
    try:
        async with session.get(f"{target.url}/v1/models", raise_for_status=True) as response:
            models = msgspec.json.decode(await response.read(), type=_ModelList, strict=False).data
        if not target.model:
            return models[0]
    except (aiohttp.ClientError, TimeoutError, ValueError, IndexError, msgspec.DecodeError) as error:
        if not target.model:
            raise Refusal(f"{target.url} lists no model. {quote(error)}", "Check --base-url and --api-key.") from None
        models = []
    by_name = {model.id: model for model in models}
    return by_name.get(target.model, _ListedModel(id=target.model))


def _record_chunk(chunk: _StreamChunk, timing: RequestTiming) -> None:
    if chunk.error:
        raise ValueError(str(chunk.error))
    if chunk.usage:
        timing.prompt_tokens = chunk.usage.prompt_tokens
        timing.completion_tokens = chunk.usage.completion_tokens
        if chunk.usage.prompt_tokens_details:
            timing.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens
    for choice in chunk.choices or ():
        delta = choice.delta or {}
        has_content = any(value for name, value in delta.items() if name != "role")
        # Some servers send the role at once, before any token.
        is_role_only = "role" in delta and not has_content and not choice.finish_reason
        if not is_role_only:
            timing.arrivals.append(time.perf_counter())


def poisson_arrivals(count: int, rate: float, rng: random.Random) -> list[float]:
    """The seconds from the first of `count` arrivals to each. All are 0 at an infinite rate."""
    gaps = [rng.expovariate(rate) for _ in range(count - 1)]
    return np.cumsum([0.0, *gaps]).tolist()


def summarize(timings: list[RequestTiming], seconds: float) -> dict[str, Any]:
    """What `bench --json` prints for any workload. Tokens and times are those of the requests that succeeded."""
    done = [timing for timing in timings if not timing.error]
    errors = [timing.error for timing in timings if timing.error]
    counts = {
        "requests": len(done),
        "input_tokens": sum(timing.prompt_tokens or timing.input_len for timing in done),
        "output_tokens": sum(timing.completion_tokens or len(timing.arrivals) for timing in done),
    }
    return {
        "completed": len(done),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "input_tokens": counts["input_tokens"],
        "output_tokens": counts["output_tokens"],
        "per_second": {name: count / seconds for name, count in counts.items()},
        "ttft_ms": _statistics_ms([timing.arrivals[0] - timing.sent for timing in done]),
        "itl_ms": _statistics_ms([gap for timing in done for gap in np.diff(timing.arrivals).tolist()]),
        "e2e_ms": _statistics_ms([timing.arrivals[-1] - timing.sent for timing in done]),
    }


def _statistics_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    statistics = {"mean": float(np.mean(seconds)) * 1e3}
    for percentile in (50, 90, 99):
        statistics[f"p{percentile}"] = float(np.percentile(seconds, percentile)) * 1e3
    return statistics
