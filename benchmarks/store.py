"""What the store costs and saves on one model's shape, with random weights. MODEL needs only a config.json.

python benchmarks/store.py MODEL --history 100000 --store-gib 32     # on a GPU
python benchmarks/store.py MODEL --history 4000 --store-gib 2        # on the CPU
"""

import argparse
import asyncio
import logging
import os
import random
import signal
import time
from itertools import pairwise

import torch

from dist_engine import LLM, AsyncLLM, SamplingParams

STREAMED_TOKENS = 2000


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 1000), k=length)


def time_without_hits(settings: dict, history: int) -> tuple[float, float]:
    """Return the seconds to start, and the least of three batches of new prompts."""
    started = time.monotonic()
    with LLM(**settings) as llm:
        startup = time.monotonic() - started
        batches = []
        for _ in range(3):
            prompts = [random_prompt(history // 32) for _ in range(32)]
            started = time.monotonic()
            llm.generate(prompts, SamplingParams(max_tokens=32, ignore_eos=True), use_tqdm=False)
            batches.append(time.monotonic() - started)
    return startup, min(batches)


async def time_failover(llm: AsyncLLM, history: int) -> tuple[float, float, int]:
    """Kill a stream's replica. Return its wait for the first token, its longest pause, and the bytes loaded for it."""
    started = time.monotonic()
    arrivals = []
    async for _ in llm.generate(random_prompt(history), SamplingParams(max_tokens=STREAMED_TOKENS, ignore_eos=True)):
        arrivals.append(time.monotonic())
        if len(arrivals) == 50:
            (busy,) = [replica for replica in llm.status()["replicas"] if replica["running"]]
            os.kill(busy["workers"][0]["pid"], signal.SIGKILL)
        if len(arrivals) == 100:
            break
    pause = max(later - earlier for earlier, later in pairwise(arrivals))
    loaded_bytes = sum(replica["store"]["loaded_bytes"] for replica in llm.status()["replicas"] if replica["store"])
    return arrivals[0] - started, pause, loaded_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--history", type=int, required=True, help="tokens")
    parser.add_argument("--store-gib", type=float, required=True)
    arguments = parser.parse_args()
    logging.getLogger("dist_engine").setLevel(logging.ERROR)
    history = arguments.history
    plain = {"model": arguments.model, "load_format": "dummy", "skip_tokenizer_init": True}
    plain["max_model_len"] = history + STREAMED_TOKENS
    stored = plain | {"kv_offloading_size": arguments.store_gib}

    for name, settings in {"No store": plain, "A store": stored}.items():
        startup, batch = time_without_hits(settings, history)
        print(f"{name}: ready in {startup:.1f} s, and a batch with no hits takes {batch:.3f} s", flush=True)

    one_card = {"device_ids": [0, 0], "gpu_memory_utilization": 0.45} if torch.cuda.is_available() else {}
    with AsyncLLM(**stored, **one_card, data_parallel_size=2) as llm:
        computed, pause, loaded_bytes = asyncio.run(time_failover(llm, history))
    print(f"The history is computed in {computed:.3f} s. After a kill, its stream pauses for {pause:.3f} s.")
    print(
        f"That pause includes a load of {loaded_bytes / 1e9:.2f} GB, so at least {loaded_bytes / pause / 1e9:.1f} GB/s"
    )


if __name__ == "__main__":
    main()
