"""The load that `bench` sends, and its timings."""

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


class Workload(msgspec.Struct, frozen=True):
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
class _Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def measure(workload: Workload, changes: Callable[[], dict[str, Any]] = dict) -> dict[str, Any]:
    """`changes` gives fields to replace in each request."""
    timings, seconds = uvloop.run(_send_all(workload, changes))
    done, errors = [each for each in timings if not each.error], [each.error for each in timings if each.error]
    counts = {
        "requests": len(done),
        "input_tokens": sum(each.usage.get("prompt_tokens", workload.input_len) for each in done),
        "output_tokens": sum(each.usage.get("completion_tokens", len(each.arrivals)) for each in done),
    }
    return {
        "completed": len(done),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "input_tokens": counts["input_tokens"],
        "output_tokens": counts["output_tokens"],
        "per_second": {name: count / seconds for name, count in counts.items()},
        "ttft_ms": _spread([each.arrivals[0] - each.sent for each in done]),
        "itl_ms": _spread([gap for each in done for gap in np.diff(each.arrivals).tolist()]),
        "e2e_ms": _spread([each.arrivals[-1] - each.sent for each in done]),
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {"mean": float(np.mean(seconds)) * 1e3} | {
        f"p{n}": float(np.percentile(seconds, n)) * 1e3 for n in (50, 90, 99)
    }


async def _send_all(workload: Workload, changes: Callable[[], dict[str, Any]]) -> tuple[list[_Timing], float]:
    rng, slots = random.Random(workload.seed), asyncio.Semaphore(workload.max_concurrency or workload.num_prompts)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {workload.key}"} if workload.key else {},
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600),
        read_bufsize=1 << 20,
    ) as session:
        model = workload.model or await _first_model(session, workload.url)
        bodies = [_body(workload, model, rng) | changes() for _ in range(workload.num_prompts)]

        async def send(body: dict[str, Any], due: float) -> _Timing:
            await asyncio.sleep(due)
            async with slots:
                return await _stream(session, workload.url + workload.endpoint, body)

        dues = np.cumsum([0.0] + [rng.expovariate(workload.request_rate) for _ in bodies[1:]])
        started = time.perf_counter()
        return await asyncio.gather(*map(send, bodies, dues.tolist())), time.perf_counter() - started


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            return (await response.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise Refusal(f"{url} lists no model. {quote(error)}", "Check --base-url and --api-key.") from None


def _body(workload: Workload, model: str, rng: random.Random) -> dict[str, Any]:
    text = " ".join(rng.choices(_WORDS, k=workload.input_len))
    body = {
        "model": model,
        "max_tokens": workload.output_len,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body |= {"messages": [{"role": "user", "content": text}]} if "chat" in workload.endpoint else {"prompt": text}
    return body | ({"ignore_eos": True} if workload.ignore_eos else {})


async def _stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> _Timing:
    timing = _Timing(time.perf_counter())
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                raise ValueError(f"status {response.status}: {await response.text():.300}")
            async for line in response.content:
                if line.startswith(b"data:") and b"{" in line:
                    _note(msgspec.json.decode(line[5:]), timing)
        if not timing.arrivals:
            raise ValueError("the reply held no tokens")
    except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
        timing.error = quote(error)
    return timing


def _note(chunk: dict[str, Any], timing: _Timing) -> None:
    if chunk.get("error"):
        raise ValueError(str(chunk["error"]))
    timing.usage = chunk.get("usage") or timing.usage
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        # Some servers send the role at once, before any token.
        if (
            "role" not in delta
            or any(value for name, value in delta.items() if name != "role")
            or choice.get("finish_reason")
        ):
            timing.arrivals.append(time.perf_counter())
