"""What two deaths cost 48 streams at -dp 2, on the CPU with random weights.

python benchmarks/failover.py
"""

import asyncio
import logging
import os
import signal
import time

from routing import per_replica, tiny_engine

from dist_engine import AsyncLLM, SamplingParams

STREAMS = 48
TOKENS = 1000
ROUNDS = 3


async def stream(llm: AsyncLLM, index: int) -> None:
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, seed=index)
    results = [result async for result in llm.generate([index] * 32, params)]
    choice = results[-1].outputs[0]
    assert choice.finish_reason == "length", choice.stop_reason


def generated_tokens(llm: AsyncLLM) -> int:
    return sum(per_replica(llm, "generation_tokens"))


async def kill_both(llm: AsyncLLM) -> float:
    """Kill both replicas mid-stream, and return the seconds until one is back.

    The second is frozen first, so that half the streams become suspects.
    """
    begun = generated_tokens(llm)
    while generated_tokens(llm) < begun + STREAMS * TOKENS // 4:
        await asyncio.sleep(0.01)
    first, second = (workers[0]["pid"] for workers in per_replica(llm, "workers"))
    os.kill(second, signal.SIGSTOP)
    os.kill(first, signal.SIGKILL)
    killed = time.monotonic()
    await asyncio.sleep(0.4)
    os.kill(second, signal.SIGKILL)
    await asyncio.sleep(0.1)
    while "ready" not in per_replica(llm, "state"):
        await asyncio.sleep(0.01)
    return time.monotonic() - killed


async def measure(llm: AsyncLLM, disturb: bool) -> tuple[float, float]:
    """The seconds that the streams took while a replica was up, and those while none was."""
    while set(per_replica(llm, "state")) != {"ready"}:
        await asyncio.sleep(0.1)
    started = time.monotonic()
    streams = asyncio.gather(*(stream(llm, index) for index in range(STREAMS)))
    outage = await kill_both(llm) if disturb else 0.0
    await streams
    return time.monotonic() - started - outage, outage


async def main() -> None:
    logging.basicConfig(level=logging.ERROR)
    with tiny_engine(2, enable_prefix_caching=False) as llm:
        for _ in range(ROUNDS):
            calm, _ = await measure(llm, disturb=False)
            hit, outage = await measure(llm, disturb=True)
            print(f"undisturbed {calm:.1f} s, two deaths {hit:.1f} s ({hit / calm:.2f}x), outage {outage:.1f} s")


if __name__ == "__main__":
    asyncio.run(main())
