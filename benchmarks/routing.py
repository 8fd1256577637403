"""Prefix hits and balance on conversations, and the cost of routing one request. Needs no GPU and no weights.

python benchmarks/routing.py
"""

import asyncio
import json
import logging
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.cache.keys import KeyMaker
from dist_engine.coordinator.router import RequestRouter
from dist_engine.protocol import Prompt

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 1000,
}
USERS = 32
CONVERSATIONS = 3  # for each user
TURNS = 6
TOTAL_BLOCKS = 2400  # of all replicas together


@contextmanager
def tiny_engine(replicas: int, **settings: object) -> Iterator[AsyncLLM]:
    """An engine on the CPU, with random weights."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with AsyncLLM(
            folder, load_format="dummy", skip_tokenizer_init=True, device="cpu", data_parallel_size=replicas, **settings
        ) as llm:
            yield llm


def per_replica(llm: AsyncLLM, field: str) -> list:
    return [replica[field] for replica in llm.status()["replicas"]]


async def converse(llm: AsyncLLM, user: int) -> None:
    """Three users in four have the same system prompt, which must not draw them all to one replica."""
    rng = random.Random(user)
    system_prompt_seed = user if user % 4 == 0 else -1
    for _ in range(CONVERSATIONS):
        history = random.Random(system_prompt_seed).choices(range(1000), k=160)
        for _ in range(TURNS):
            history += rng.choices(range(1000), k=rng.randint(40, 120))
            params = SamplingParams(max_tokens=rng.randint(4, 16), ignore_eos=True, seed=user)
            results = [result async for result in llm.generate(history, params)]
            history += results[-1].outputs[0].token_ids


def conversations(replicas: int, **settings: object) -> tuple[float, float]:
    """The share of prompt tokens that were cached, and the busiest replica's computed tokens over the mean."""

    async def everyone() -> None:
        await asyncio.gather(*(converse(llm, user) for user in range(USERS)))

    with tiny_engine(replicas, num_gpu_blocks_override=TOTAL_BLOCKS // replicas, **settings) as llm:
        asyncio.run(everyone())
        prompt = np.array(per_replica(llm, "prompt_tokens"))
        cached = np.array(per_replica(llm, "cached_tokens"))
        generated = np.array(per_replica(llm, "generation_tokens"))
    work = prompt - cached + generated
    return cached.sum() / prompt.sum(), work.max() / work.mean()


def routing_microseconds(replicas: int, requests: int = 5000) -> float:
    """The time to route a prompt of 1,024 tokens, of which the first half is common to all."""
    rng = random.Random(0)
    eligible = np.ones(replicas, dtype=bool)
    router = RequestRouter(replicas, 500_000, KeyMaker(b"", tokens_per_block=16))
    prompts = [Prompt.of([*range(512), *rng.choices(range(50000), k=512)]) for _ in range(requests)]
    started = time.perf_counter()
    for prompt in prompts:
        router.route(router.chunks(prompt), len(prompt), 256, eligible)
    return (time.perf_counter() - started) / requests * 1e6


def main() -> None:
    logging.basicConfig(level=logging.WARNING)
    results = {"one replica": conversations(1), "-dp 4": conversations(4)}
    turns = count()
    with mock.patch.object(RequestRouter, "route", lambda *_: (next(turns) % 4, 0)):
        results["-dp 4, round-robin"] = conversations(4)
    for name, (hits, busiest) in results.items():
        print(f"{name}: {hits:.1%} of prompt tokens cached, busiest replica at {busiest:.2f} of the mean")
    for replicas in (4, 64, 256):
        print(f"{replicas} replicas: {routing_microseconds(replicas):.0f} us to route a request")


if __name__ == "__main__":
    main()
