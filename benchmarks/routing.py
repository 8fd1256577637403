"""Prefix hits and balance on conversations, and the cost of routing one request. Needs no GPU and no weights.

python benchmarks/routing.py
"""

import asyncio
import json
import logging
import random
import tempfile
import time
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.cache.keys import KeyMaker
from dist_engine.coordinator.router import RequestRouter
from dist_engine.protocol import Prompt

CONFIG = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2, "vocab_size": 1000}
USERS, CONVERSATIONS, TURNS, TOTAL_BLOCKS = 32, 3, 6, 2400


async def converse(llm: AsyncLLM, user: int) -> None:
    """Three users in four have the same system prompt, which must not draw them all to one replica."""
    rng = random.Random(user)
    for _ in range(CONVERSATIONS):
        history = random.Random(-1 if user % 4 else user).choices(range(1000), k=160)
        for _ in range(TURNS):
            history += rng.choices(range(1000), k=rng.randint(40, 120))
            params = SamplingParams(max_tokens=rng.randint(4, 16), ignore_eos=True, seed=user)
            history += [result async for result in llm.generate(history, params)][-1].outputs[0].token_ids


def conversations(replicas: int) -> tuple[float, float]:
    """The share of prompt tokens that were cached, and the busiest replica's computed tokens over the mean."""

    async def everyone() -> None:
        await asyncio.gather(*(converse(llm, user) for user in range(USERS)))

    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu", "data_parallel_size": replicas}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with AsyncLLM(folder, num_gpu_blocks_override=TOTAL_BLOCKS // replicas, **settings) as llm:
            asyncio.run(everyone())
            names = ("prompt_tokens", "cached_tokens", "generation_tokens")
            prompt, cached, generated = np.array([[each[name] for each in llm.status()["replicas"]] for name in names])
    work = prompt - cached + generated
    return cached.sum() / prompt.sum(), work.max() / work.mean()


def routing_microseconds(replicas: int, requests: int = 5000) -> float:
    """For prompts of 1,024 tokens, of which the first half is common to all."""
    rng, eligible = random.Random(0), np.ones(replicas, dtype=bool)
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
