"""What two deaths cost 48 streams at -dp 2, on the CPU with random weights.

python benchmarks/failover.py
"""

import asyncio
import json
import logging
import os
import signal
import tempfile
import time
from pathlib import Path

from routing import CONFIG

from dist_engine import AsyncLLM, SamplingParams

STREAMS, TOKENS, ROUNDS = 48, 1000, 3


async def stream(llm: AsyncLLM, n: int) -> None:
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, seed=n)
    last = [result async for result in llm.generate([n] * 32, params)][-1]
    assert last.outputs[0].finish_reason == "length", last.outputs[0].stop_reason


def total(llm: AsyncLLM, field: str) -> int:
    return sum(replica[field] for replica in llm.status()["replicas"])


async def kill_both(llm: AsyncLLM) -> float:
    """Returns the seconds until one was back. The second is frozen first, so that half the streams are suspects."""
    begun = total(llm, "generation_tokens")
    while total(llm, "generation_tokens") < begun + STREAMS * TOKENS // 4:
        await asyncio.sleep(0.01)
    first, second = (replica["workers"][0]["pid"] for replica in llm.status()["replicas"])
    os.kill(second, signal.SIGSTOP)
    os.kill(first, signal.SIGKILL)
    killed = time.monotonic()
    await asyncio.sleep(0.4)
    os.kill(second, signal.SIGKILL)
    await asyncio.sleep(0.1)
    while not any(replica["state"] == "ready" for replica in llm.status()["replicas"]):
        await asyncio.sleep(0.01)
    return time.monotonic() - killed


async def measure(llm: AsyncLLM, disturb: bool) -> tuple[float, float]:
    """The seconds that the streams took while a replica was up, and those while none was."""
    while any(replica["state"] != "ready" for replica in llm.status()["replicas"]):
        await asyncio.sleep(0.1)
    started, streams = time.monotonic(), asyncio.gather(*(stream(llm, n) for n in range(STREAMS)))
    outage = await kill_both(llm) if disturb else 0.0
    await streams
    return time.monotonic() - started - outage, outage


async def main() -> None:
    logging.basicConfig(level=logging.ERROR)
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu", "data_parallel_size": 2}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with AsyncLLM(folder, enable_prefix_caching=False, **settings) as llm:
            for _ in range(ROUNDS):
                (calm, _), (hit, outage) = await measure(llm, disturb=False), await measure(llm, disturb=True)
                print(f"undisturbed {calm:.1f} s, two deaths {hit:.1f} s ({hit / calm:.2f}x), outage {outage:.1f} s")


if __name__ == "__main__":
    asyncio.run(main())
