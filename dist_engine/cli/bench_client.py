"""Sends `bench`'s requests, and times their replies."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np
import uvloop

from dist_engine.errors import Refusal, quote

# Short and common, so that most tokenizers make one token of each.
_WORDS = "time year way day man thing life world hand part place work week case point group fact air book city".split()


class BenchWorkload(msgspec.Struct, frozen=True):
    """What to send, and where. The fields are `bench`'s flags."""

    url: str
    num_prompts: int
    input_len: int
    output_len: int
    max_concurrency: int | None = None
    request_rate: float = math.inf
    key: str | None = None
    endpoint: str = "/v1/completions"
    model: str | None = None
    ignore_eos: bool = True
    seed: int | None = None


@dataclass
class _RequestTiming:
    """When one request was sent, and when each chunk of its reply came."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def measure(workload: BenchWorkload, changes: Callable[[], dict[str, Any]] = dict) -> dict[str, Any]:
    """Run a workload, and return what `bench --json` prints. `changes` gives fields to replace in each request."""
    timings, seconds = uvloop.run(_send_all(workload, changes))
    done = [timing for timing in timings if not timing.error]
    errors = [timing.error for timing in timings if timing.error]
    counts = {
        "requests": len(done),
        "input_tokens": sum(timing.usage.get("prompt_tokens", workload.input_len) for timing in done),
        "output_tokens": sum(timing.usage.get("completion_tokens", len(timing.arrivals)) for timing in done),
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


async def _send_all(
    workload: BenchWorkload, changes: Callable[[], dict[str, Any]]
) -> tuple[list[_RequestTiming], float]:
    """Each request's timing, and the seconds that all of them took."""
    rng = random.Random(workload.seed)
    slots = asyncio.Semaphore(workload.max_concurrency or workload.num_prompts)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {workload.key}"} if workload.key else {},
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600),
        read_bufsize=1 << 20,
    ) as session:
        model = workload.model or await _first_model(session, workload.url)
        bodies = [_body(workload, model, rng) | changes() for _ in range(workload.num_prompts)]

        async def send(body: dict[str, Any], delay: float) -> _RequestTiming:
            await asyncio.sleep(delay)
            async with slots:
                return await _stream(session, workload.url + workload.endpoint, body)

        gaps = [rng.expovariate(workload.request_rate) for _ in bodies[1:]]
        delays = np.cumsum([0.0, *gaps]).tolist()
        started = time.perf_counter()
        timings = await asyncio.gather(*map(send, bodies, delays))
        return timings, time.perf_counter() - started


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            return (await response.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise Refusal(f"{url} lists no model. {quote(error)}", "Check --base-url and --api-key.") from None


def _body(workload: BenchWorkload, model: str, rng: random.Random) -> dict[str, Any]:
    text = " ".join(rng.choices(_WORDS, k=workload.input_len))
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": workload.output_len,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if "chat" in workload.endpoint:
        body["messages"] = [{"role": "user", "content": text}]
    else:
        body["prompt"] = text
    if workload.ignore_eos:
        body["ignore_eos"] = True
    return body


async def _stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> _RequestTiming:
    timing = _RequestTiming(time.perf_counter())
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                raise ValueError(f"status {response.status}: {await response.text():.300}")
            async for line in response.content:
                if line.startswith(b"data:") and b"{" in line:
                    _record_chunk(msgspec.json.decode(line.removeprefix(b"data:")), timing)
        if not timing.arrivals:
            raise ValueError("the reply held no tokens")
    except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
        timing.error = quote(error)
    return timing


def _record_chunk(chunk: dict[str, Any], timing: _RequestTiming) -> None:
    if chunk.get("error"):
        raise ValueError(str(chunk["error"]))
    timing.usage = chunk.get("usage") or timing.usage
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        has_content = any(value for name, value in delta.items() if name != "role")
        # Some servers send the role at once, before any token.
        is_role_only = "role" in delta and not has_content and not choice.get("finish_reason")
        if not is_role_only:
            timing.arrivals.append(time.perf_counter())
