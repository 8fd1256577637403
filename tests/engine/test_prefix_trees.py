"""Whatever a request shares, and whoever overtakes, preempts or leaves beside it, it gets what transformers computes.

A case is seeded by its name. Requests arrive and are aborted after a count of results, and not after a time.
"""

import asyncio
import os
import random
from itertools import product

import pytest

from dist_engine import AsyncLLM
from tests.engine.test_speculation import DRAFTERS, target_and_config
from tests.support.checkpoints import FAMILIES
from tests.support.drafters import always_drafting
from tests.support.engines import assert_equal_to_reference, start
from tests.support.prefix_trees import assert_follows_its_settings, plan_requests, serve
from tests.support.sharing import share_short_prefixes

MAX_MODEL_LEN = 160
MAX_TREES = 8  # a case serves trees until it has had a cache hit and a preemption, which nearly always takes one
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


@pytest.mark.parametrize(("family", "method", "layout"), cases(), ids=str)
def test_every_request_equals_its_own_reference(tiny, tmp_path, monkeypatch, family, method, layout):
    share_short_prefixes(monkeypatch)
    rng = random.Random(repr((family, method, layout)))
    small_cache = 130 if family == "glm5_next" else 56  # its states are larger, and 56 blocks rarely keep a snapshot
    settings = {
        "scheduling_policy": "priority",
        "max_model_len": MAX_MODEL_LEN,
        "block_size": 4,
        "num_gpu_blocks_override": rng.choice([small_cache, 400]) // layout.get("dcp", 1),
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
