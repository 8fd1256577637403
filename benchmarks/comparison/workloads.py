"""The workloads, which make the same calls to either engine.

Prompts are random token ids, seeded by the workload's name. So both engines get the same ones, and no prompt is in
the prefix cache unless its workload shares a prefix.
"""

import asyncio
import importlib
import json
import random
import statistics
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import aiohttp

PROMPT_VOCABULARY = 40000  # every shape has at least these token ids
TOP_TOKENS = 20
SERVED_NAME = "m"

Length = int | tuple[int, int]  # in tokens: exact, or uniform between two bounds


def random_tokens(rng: random.Random, length: Length) -> list[int]:
    return rng.choices(range(PROMPT_VOCABULARY), k=_draw(rng, length))


def _draw(rng: random.Random, length: Length) -> int:
    return length if isinstance(length, int) else rng.randint(*length)


def adapter_folders(model: Path, options: dict[str, Any]) -> list[Path]:
    """One for each of the engine's slots."""
    return [model / "adapters" / str(number) for number in range(options.get("max_loras", 0))]


@dataclass(frozen=True)
class Generation:
    seconds: float
    completions: list[Any]  # the engine's `CompletionOutput`s


class Engine:
    """The `LLM` of the package `dist_engine` or `vllm`."""

    def __init__(self, package: str, model: str, options: dict[str, Any]) -> None:
        self._package = importlib.import_module(package)
        self.llm = self._package.LLM(model=model, skip_tokenizer_init=True, **options)
        self._adapters = []
        for number, folder in enumerate(adapter_folders(Path(model), options), start=1):
            request = importlib.import_module(f"{package}.lora.request").LoRARequest
            self._adapters.append(request(folder.name, number, str(folder)))

    def generate(
        self, prompts: list[list[int]], output_lengths: list[int], temperature: float = 0.0, logprobs: int | None = None
    ) -> Generation:
        params = [
            self._package.SamplingParams(max_tokens=length, ignore_eos=True, temperature=temperature, logprobs=logprobs)
            for length in output_lengths
        ]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        adapters = list(islice(cycle(self._adapters), len(prompts))) or None
        started = time.perf_counter()
        results = self.llm.generate(inputs, params, use_tqdm=False, lora_request=adapters)
        seconds = time.perf_counter() - started
        completions = [result.outputs[0] for result in results]
        for completion, length in zip(completions, output_lengths, strict=True):
            _check_length(len(completion.token_ids), length)
        return Generation(seconds, completions)


def _check_length(generated: int, wanted: int) -> None:
    if generated != wanted:
        raise RuntimeError(f"A request for {wanted} tokens got {generated}, so its time would mean nothing.")


@dataclass(frozen=True)
class Batch:
    """Independent requests, sent in one call. Its time is the median of the repeats, each with new prompts."""

    requests: int
    prompt: Length
    output: Length
    temperature: float = 0.0
    repeats: int = 1

    def run(self, engine: Engine, seed: str, logprobs: int | None = None) -> Generation:
        rng = random.Random(seed)
        prompts = [random_tokens(rng, self.prompt) for _ in range(self.requests)]
        output_lengths = [_draw(rng, self.output) for _ in prompts]
        return engine.generate(prompts, output_lengths, self.temperature, logprobs)

    def seconds(self, engine: Engine, seed: str) -> float:
        return statistics.median(self.run(engine, f"{seed}{repeat}").seconds for repeat in range(self.repeats))


@dataclass(frozen=True)
class Conversations:
    """Conversations whose context is already cached. Each turn sends the whole history, and the turns' times add up."""

    count: int
    shared_context: int
    own_context: int
    prompt: int  # new tokens in each turn
    output: int
    turns: int = 1

    def seconds(self, engine: Engine, seed: str) -> float:
        rng = random.Random(seed)
        shared = random_tokens(rng, self.shared_context)
        histories = [shared + random_tokens(rng, self.own_context) for _ in range(self.count)]
        engine.generate(histories, [1] * self.count)  # fills the cache, untimed

        total = 0.0
        for _ in range(self.turns):
            prompts = [history + random_tokens(rng, self.prompt) for history in histories]
            turn = engine.generate(prompts, [self.output] * self.count)
            total += turn.seconds
            histories = [[*prompt, *reply.token_ids] for prompt, reply in zip(prompts, turn.completions, strict=True)]
        return total


@dataclass(frozen=True)
class _StreamTimes:
    first_token: float
    per_later_token: float


@dataclass(frozen=True)
class Streams:
    """Clients of a server, each of which streams completions one after another."""

    clients: int
    requests_per_client: int
    prompt: int
    output: int
    warm_up_clients: int

    async def seconds(self, url: str) -> dict[str, float]:
        """The time for all streams, and the medians of the time to the first token and for each later one."""
        rng = random.Random(0)
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def client() -> list[_StreamTimes]:
                return [await self._stream(session, rng) for _ in range(self.requests_per_client)]

            await asyncio.gather(*(self._stream(session, rng) for _ in range(self.warm_up_clients)))
            started = time.perf_counter()
            by_client = await asyncio.gather(*(client() for _ in range(self.clients)))
            total = time.perf_counter() - started
        streams = [stream for streams in by_client for stream in streams]
        return {
            "online": total,
            "ttft": statistics.median(stream.first_token for stream in streams),
            "per_tok": statistics.median(stream.per_later_token for stream in streams),
        }

    async def _stream(self, session: aiohttp.ClientSession, rng: random.Random) -> _StreamTimes:
        body = {
            "model": SERVED_NAME,
            "prompt": random_tokens(rng, self.prompt),
            "max_tokens": self.output,
            "ignore_eos": True,
            "temperature": 0.6,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals = []
        sent = time.perf_counter()
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    arrivals.append(time.perf_counter())
                    last_event = line
        usage = json.loads(last_event.removeprefix(b"data: "))["usage"]
        _check_length(usage["completion_tokens"], self.output)
        return _StreamTimes(
            first_token=arrivals[0] - sent, per_later_token=(arrivals[-1] - arrivals[0]) / (self.output - 1)
        )


FIRST_TOKEN = Batch(requests=1, prompt=8, output=1)
AGREEMENT = Batch(requests=16, prompt=(20, 600), output=2)
WARM_UP = Batch(requests=64, prompt=(100, 1024), output=16, temperature=0.6)

WORKLOADS: dict[str, Batch | Conversations] = {
    "single": Batch(requests=1, prompt=128, output=256, repeats=3),
    "batch32": Batch(requests=32, prompt=128, output=256, repeats=3),
    "mixed": Batch(requests=256, prompt=(100, 1024), output=(100, 1024), temperature=0.6),
    "prefill": Batch(requests=8, prompt=8192, output=1, repeats=3),
    "long": Batch(requests=4, prompt=30000, output=512),
    "deep": Conversations(count=16, shared_context=0, own_context=28000, prompt=64, output=384),
    "fanout": Conversations(count=128, shared_context=16000, own_context=100, prompt=64, output=192),
    "agents": Conversations(count=24, shared_context=2000, own_context=12000, prompt=500, output=128, turns=3),
    # These two need a `max_model_len` of 131,072.
    "turn": Conversations(count=1, shared_context=0, own_context=110000, prompt=200, output=1, turns=8),
    "history": Conversations(count=8, shared_context=20000, own_context=90000, prompt=800, output=200, turns=3),
}
STREAMS = Streams(clients=128, requests_per_client=4, prompt=512, output=256, warm_up_clients=32)


def top_logprobs(engine: Engine) -> list[dict[int, float]]:
    """The likeliest first tokens after fixed prompts, which show whether two engines compute the same model."""
    completions = AGREEMENT.run(engine, "agree", logprobs=TOP_TOKENS).completions
    return [{token: entry.logprob for token, entry in reply.logprobs[0].items()} for reply in completions]
