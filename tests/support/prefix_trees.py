"""Requests whose prompts form a tree, and which overtake, preempt and leave beside each other."""

import asyncio
import re
from dataclasses import dataclass

from dist_engine import SamplingParams, StructuredOutputsParams

PATTERN = "[a-m]{2,6};(ab|cd){3}"


@dataclass
class PlannedRequest:
    prompt: list[int]
    params: SamplingParams
    priority: int
    arrives_after: int  # so many results of all requests
    aborted_after: int | None  # so many of its own, beyond the first


def prefix_tree(rng, size):
    """Prompts that each continue an earlier one, from its end or from anywhere in it, or repeat it."""
    prompts = [rng.choices(range(256), k=70)]
    while len(prompts) < size:
        parent = rng.choice(prompts)
        shared = parent[: rng.choice([len(parent), rng.randint(1, len(parent))])]
        prompts.append((shared + rng.choices(range(256), k=rng.choice([0, 1, 5, 12, 40])))[:120])
    return prompts


def plan_requests(rng):
    """The first requests fill the rows, and are less urgent than most that follow."""
    requests = []
    for number, prompt in enumerate(prefix_tree(rng, size=14)):
        params = SamplingParams(temperature=0, max_tokens=rng.choice([1, 4, 12, 24]), ignore_eos=True, logprobs=3)
        request = PlannedRequest(prompt, params, priority=1, arrives_after=0, aborted_after=None)
        requests.append(request)
        if number < 6:
            params.max_tokens = 24
            continue
        request.priority = rng.choice([-1, 0, 0, 1])
        request.arrives_after = rng.randint(1, 6)  # each of the first requests has a result
        request.aborted_after = rng.choice([None, None, 0, 3])
        match rng.choice(["greedy", "sampled", "scored", "grammar"]):
            case "sampled":
                params.temperature = 0.8
                params.seed = number
            case "scored":
                params.prompt_logprobs = 1
            case "grammar":
                params.max_tokens = 24
                params.structured_outputs = StructuredOutputsParams(regex=PATTERN)
    return requests


async def serve(llm, requests):
    """Return each request's last result."""
    progress = asyncio.Condition()
    num_results = 0

    async def run(name, request):
        nonlocal num_results
        async with progress:
            await progress.wait_for(lambda: num_results >= request.arrives_after)
        results = []
        async for result in llm.generate(request.prompt, request.params, name, priority=request.priority):
            if len(results) == request.aborted_after:
                await llm.abort(name)
            results.append(result)
            num_results += 1
            async with progress:
                progress.notify_all()
        return results[-1]

    return await asyncio.gather(*(run(str(number), request) for number, request in enumerate(requests)))


def assert_follows_its_settings(request, result):
    choice = result.outputs[0]
    assert result.finished or request.aborted_after is not None
    if request.params.structured_outputs:
        assert not result.finished or re.fullmatch(PATTERN, choice.text)
        return
    assert not result.finished or len(choice.token_ids) == request.params.max_tokens
    if request.params.temperature == 0:
        assert all(table[token].rank == 1 for token, table in zip(choice.token_ids, choice.logprobs, strict=True))
