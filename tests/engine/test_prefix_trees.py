"""Whatever a request shares, and whoever overtakes, preempts or leaves beside it, it gets what transformers computes.

A case is seeded by its name. Requests arrive and are aborted after a count of results, and not after a time.
"""

import asyncio
import os
import random
import re
from dataclasses import dataclass
from itertools import product

import pytest

from dist_engine import AsyncLLM, SamplingParams, StructuredOutputsParams
from tests.engine.test_speculation import DRAFTERS, target_and_config
from tests.support.checkpoints import FAMILIES
from tests.support.drafters import always_drafting
from tests.support.engines import assert_equal_to_reference, start
from tests.support.sharing import share_short_prefixes

MAX_MODEL_LEN = 160
MAX_TREES = 8  # a case serves trees until it has had a cache hit and a preemption, which nearly always takes one
PATTERN = "[a-m]{2,6};(ab|cd){3}"
LAYOUTS = [{}, {"tp": 2}, {"tp": 2, "dcp": 2}, {"pp": 2}, {"dp": 2}, {"tp": 2, "dcp": 2, "pp": 2}]
EXPERT_PARALLEL = {"dp": 2, "ep": True}
CASES = [
    ("llama", None, {"tp": 2, "dcp": 2}),
    ("gpt_oss", None, {"pp": 2}),
    ("deepseek_v3", "mtp", {}),
    ("qwen3_5", "mtp", {"pp": 2}),
    ("qwen3_next", None, {}),
    ("mistral", "ngram", {}),
    ("qwen3_moe", None, EXPERT_PARALLEL),
]


def cases():
    if not os.environ.get("FULL_SWEEP"):
        return CASES
    models = [(family, None) for family in FAMILIES] + [(family, method) for method, family in DRAFTERS]
    wide = [(*model, layout) for model, layout in product(models, LAYOUTS)]
    with_experts = [("qwen3_moe", None), ("gpt_oss", None), ("deepseek_v3", "mtp"), ("qwen3_5_moe", "mtp")]
    return wide + [(*model, EXPERT_PARALLEL) for model in with_experts]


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


@pytest.mark.parametrize(("family", "method", "layout"), cases(), ids=str)
def test_every_request_equals_its_own_reference(tiny, tmp_path, monkeypatch, family, method, layout):
    share_short_prefixes(monkeypatch)
    rng = random.Random(repr((family, method, layout)))
    settings = {
        "scheduling_policy": "priority",
        "max_model_len": MAX_MODEL_LEN,
        "block_size": 4,
        "num_gpu_blocks_override": rng.choice([56, 400]) // layout.get("dcp", 1),
        "max_num_seqs": rng.choice([3, 5]) // layout.get("dp", 1),
        "max_num_batched_tokens": rng.choice([16, 48]),
        "long_prefill_token_threshold": rng.choice([0, 0, 7]),
    }
    if method:
        model, config = target_and_config(tmp_path, method, family, "partly right")
        settings["speculative_config"] = config | always_drafting(rng.randint(2, 4))
    else:
        model = tiny(family)
    has_hit = False
    with start(model, AsyncLLM, **settings, **layout) as llm:
        for _ in range(MAX_TREES):
            requests = plan_requests(rng)
            results = asyncio.run(serve(llm, requests))
            assert_equal_to_reference(model, results)
            for request, result in zip(requests, results, strict=True):
                assert_follows_its_settings(request, result)
            has_hit |= any(result.num_cached_tokens for result in results)
            has_preempted = any(replica["preemptions"] for replica in llm.status()["replicas"])
            if has_hit and has_preempted:
                break
    assert has_hit and has_preempted


def assert_follows_its_settings(request, result):
    choice = result.outputs[0]
    assert result.finished or request.aborted_after is not None
    if request.params.structured_outputs:
        assert not result.finished or re.fullmatch(PATTERN, choice.text)
        return
    assert not result.finished or len(choice.token_ids) == request.params.max_tokens
    if request.params.temperature == 0:
        assert all(table[token].rank == 1 for token, table in zip(choice.token_ids, choice.logprobs, strict=True))
