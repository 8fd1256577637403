"""`bench`'s default workload: independent prompts of random words."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import uvloop

from dist_engine.cli.bench_client import BenchTarget, RequestTiming, connect, poisson_arrivals, summarize

# Short and common, so that most tokenizers make one token of each.
_WORDS = "time year way day man thing life world hand part place work week case point group fact air book city".split()


@dataclass(frozen=True)
class RandomWorkload:
    """What to send. The fields are `bench`'s flags."""

    num_prompts: int
    input_len: int
    output_len: int
    max_concurrency: int | None = None
    request_rate: float = math.inf
    seed: int | None = None


def measure(
    target: BenchTarget, workload: RandomWorkload, changes: Callable[[], dict[str, Any]] = dict
) -> dict[str, Any]:
    """Run a workload, and return what `bench --json` prints. `changes` gives fields to replace in each request."""
    return uvloop.run(_send_all(target, workload, changes))


async def _send_all(
    target: BenchTarget, workload: RandomWorkload, changes: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    rng = random.Random(workload.seed)
    slots = asyncio.Semaphore(workload.max_concurrency or workload.num_prompts)
    async with connect(target) as client:
        bodies = []
        for _ in range(workload.num_prompts):
            text = " ".join(rng.choices(_WORDS, k=workload.input_len))
            bodies.append(client.body(text, workload.output_len) | changes())

        async def send(body: dict[str, Any], delay: float) -> RequestTiming:
            await asyncio.sleep(delay)
            async with slots:
                return await client.send(body, workload.input_len)

        delays = poisson_arrivals(workload.num_prompts, workload.request_rate, rng)
        started = time.perf_counter()
        timings = await asyncio.gather(*map(send, bodies, delays))
        return summarize(timings, time.perf_counter() - started)
