"""`bench --trace`: replays conversations, each turn after the reply to the one before."""

import asyncio
import math
import random
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop

from dist_engine.cli.bench_client import BenchClient, BenchTarget, RequestTiming, connect, poisson_arrivals, summarize
from dist_engine.cli.bench_prompts import PromptFormat, SymbolPool, TracePrompts, probe_format
from dist_engine.cli.bench_trace import Subagents, TraceConversation, TraceStep, TraceTurn, read_trace
from dist_engine.errors import Refusal, counted


@dataclass(frozen=True)
class TraceWorkload:
    """What to replay. The fields are `bench`'s flags."""

    trace: Path
    think_time_scale: float
    max_think_time: float
    num_conversations: int | None = None
    num_prompts: int | None = None
    max_context: int | None = None
    max_concurrency: int | None = None
    request_rate: float = math.inf
    seed: int | None = None

    def pause_before(self, turn: TraceTurn) -> float:
        return min(turn.think_seconds, self.max_think_time) * self.think_time_scale


@dataclass(frozen=True)
class _PlannedConversation:
    recorded: TraceConversation
    prompts: TracePrompts


def replay(target: BenchTarget, workload: TraceWorkload) -> dict[str, Any]:
    """Replay a trace, and return what `bench --json` prints."""
    conversations = read_trace(workload.trace)[: workload.num_conversations]
    return uvloop.run(_replay(target, workload, conversations))


async def _replay(target: BenchTarget, workload: TraceWorkload, recorded: list[TraceConversation]) -> dict[str, Any]:
    rng = random.Random(workload.seed)
    async with connect(target) as client:
        prompt_format = await probe_format(client)
        max_context = _max_context(workload.max_context, client.max_model_len)
        planned = _plan(
            recorded,
            count=workload.num_conversations or len(recorded),
            scales=_scales(recorded, _room(max_context, prompt_format)),
            pool=SymbolPool(prompt_format, seed=rng.getrandbits(64)),
        )
        print(_describe(planned, workload, max_context), file=sys.stderr)
        replayer = _Replayer(client, workload, len(planned))
        delays = poisson_arrivals(len(planned), workload.request_rate, rng)
        started = time.perf_counter()
        await asyncio.gather(*map(replayer.run_conversation, planned, delays))
        result = summarize(replayer.timings, time.perf_counter() - started)

    # Some servers leave the count out when it is 0, so it is unknown only if no reply has it.
    reported = [timing.cached_tokens for timing in replayer.timings if not timing.error]
    hits = [tokens for tokens in reported if tokens is not None]
    cached_tokens = sum(hits) if hits else None
    return result | {
        "conversations": len(replayer.started),
        "shrunk_conversations": sum(1 for prompts in replayer.started if prompts.scale < 1),
        "max_context": max_context,
        "prompt_format": prompt_format.alphabet.name,
        "cached_tokens": cached_tokens,
        "cache_hit_rate": _share(cached_tokens, result["input_tokens"]),
        "reusable_tokens": replayer.reusable_tokens,
        "reusable_rate": _share(replayer.reusable_tokens, result["input_tokens"]),
    }


def _share(part: int | None, whole: int) -> float | None:
    if part is None or whole == 0:
        return None
    return part / whole


def _max_context(wanted: int | None, max_model_len: int | None) -> int | None:
    """The most tokens in a prompt and its reply together, or None if nothing limits them."""
    if not max_model_len:
        return wanted
    servers_limit = max_model_len - 1  # not every server lets a request fill its context
    return min(wanted or servers_limit, servers_limit)


def _room(max_context: int | None, prompt_format: PromptFormat) -> float:
    """The tokens of a context that are left for what the trace holds."""
    if max_context is None:
        return math.inf
    room = int((max_context - prompt_format.added_tokens) * prompt_format.alphabet.context_share)
    if room < prompt_format.tokens_per_symbol + 1:
        raise Refusal(
            f"A context of {counted(max_context, 'token')} has no room for a prompt and a reply, "
            f"beside the {prompt_format.added_tokens} that the server adds.",
            "Raise --max-context.",
        )
    return room


def _scales(conversations: list[TraceConversation], room: float) -> list[float]:
    """For each conversation, the factor on its lengths that makes its longest request fit.

    Those with global ids get one factor, since a block must have the same length in all of them.
    """
    scales = []
    global_scale = 1.0
    for conversation in conversations:
        longest = max(turn.input_len + turn.output_len for turn in conversation.turns())
        scale = min(room / longest, 1.0)
        scales.append(scale)
        if conversation.has_global_ids:
            global_scale = min(global_scale, scale)
    for index, conversation in enumerate(conversations):
        if conversation.has_global_ids:
            scales[index] = global_scale
    return scales


def _plan(
    recorded: list[TraceConversation], count: int, scales: list[float], pool: SymbolPool
) -> list[_PlannedConversation]:
    """`count` conversations. Past the end of the trace it starts again, with prompts that share nothing earlier."""
    planned = []
    for number in range(count):
        repetition, index = divmod(number, len(recorded))
        conversation = recorded[index]
        id_scope = (repetition, conversation.block_size) if conversation.has_global_ids else (number,)
        prompts = TracePrompts(
            pool=pool, block_size=conversation.block_size, scale=scales[index], root_key=hash(id_scope), number=number
        )
        planned.append(_PlannedConversation(conversation, prompts))
    return planned


def _describe(planned: list[_PlannedConversation], workload: TraceWorkload, max_context: int | None) -> str:
    """What is about to run, since a replay can take hours."""
    num_requests = sum(len(conversation.recorded.turns()) for conversation in planned)
    sentences = [f"Replaying {counted(len(planned), 'conversation')} with {counted(num_requests, 'request')}."]
    num_shrunk = sum(1 for conversation in planned if conversation.prompts.scale < 1)
    if max_context is None:
        sentences.append("The server lists no context length: if it refuses long prompts, give --max-context.")
    elif num_shrunk:
        sentences.append(f"Shrunk to fit {max_context:,} tokens: {num_shrunk}.")
    if workload.num_prompts and workload.num_prompts < num_requests:
        sentences.append(f"Stopping after {counted(workload.num_prompts, 'request')}.")
    else:
        pauses = max(_total_pause(conversation.recorded.steps, workload) for conversation in planned)
        sentences.append(f"Think time alone takes {pauses:,.0f} s.")
    return " ".join(sentences)


def _total_pause(steps: list[TraceStep], workload: TraceWorkload) -> float:
    """How long an agent would take against a server that answers at once."""
    seconds = 0.0
    for step in steps:
        if isinstance(step, Subagents):
            seconds += max(_total_pause(agent, workload) for agent in step.agents)
        else:
            seconds += workload.pause_before(step)
    return seconds


class _Replayer:
    """Sends the turns of a run's conversations, and counts what a cache with no limit could have reused."""

    def __init__(self, client: BenchClient, workload: TraceWorkload, num_conversations: int) -> None:
        self.timings: list[RequestTiming] = []
        self.started: list[TracePrompts] = []
        self.reusable_tokens = 0
        self._client = client
        self._workload = workload
        self._slots = asyncio.Semaphore(workload.max_concurrency or num_conversations)
        self._num_sent = 0
        self._all_sent = asyncio.Event()  # set once --num-prompts is reached
        self._served_keys: set[int] = set()

    async def run_conversation(self, conversation: _PlannedConversation, delay: float) -> None:
        await self._pause(delay)
        async with self._slots:
            if not self._all_sent.is_set():
                self.started.append(conversation.prompts)
                await self._run_agent(conversation.recorded.steps, conversation.prompts)

    async def _run_agent(self, steps: list[TraceStep], prompts: TracePrompts) -> None:
        """Go on after a request that fails, since no prompt depends on a reply."""
        for step in steps:
            if isinstance(step, Subagents):
                await asyncio.gather(*(self._run_agent(agent, prompts) for agent in step.agents))
                continue
            await self._pause(self._workload.pause_before(step))
            if self._all_sent.is_set():
                return
            await self._send(step, prompts)

    async def _pause(self, seconds: float) -> None:
        """Sleep, unless the run's last request is sent meanwhile."""
        if seconds > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._all_sent.wait(), seconds)

    async def _send(self, turn: TraceTurn, prompts: TracePrompts) -> None:
        self._num_sent += 1
        if self._num_sent == self._workload.num_prompts:
            self._all_sent.set()
        block_keys = prompts.block_keys(turn)
        body = self._client.body(prompts.prompt(turn, block_keys), max_tokens=max(prompts.scaled(turn.output_len), 1))
        timing = await self._client.send(body, input_len=max(prompts.scaled(turn.input_len), 1))
        self.timings.append(timing)
        if not timing.error:
            # A key stands for its whole prefix, so the keys that were served before are the prompt's first.
            shared_blocks = len(self._served_keys.intersection(block_keys))
            self.reusable_tokens += prompts.scaled(shared_blocks * prompts.block_size)
            self._served_keys.update(block_keys[shared_blocks:])
