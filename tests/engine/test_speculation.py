"""Speculative decoding changes no token, whatever the drafter, the layout and the sampling."""

import os
import random
from itertools import cycle, product

import pytest

from dist_engine import SamplingParams, StructuredOutputsParams
from dist_engine.scheduler.speculation import Acceptance
from tests.support.drafters import QUALITIES, always_drafting, save_pair
from tests.support.engines import generate, start, tokens_of
from tests.support.top_k_ties import TopKTies

DRAFTERS = [
    ("mtp", "qwen3_5"),
    ("mtp", "deepseek_v3"),
    ("eagle3", "llama"),
    ("draft_model", "mistral"),
    ("ngram", "qwen3_next"),
    ("mtp", "qwen3_5_moe"),
    ("mtp", "glm4_moe"),
    ("eagle3", "gpt_oss"),
    ("draft_model", "qwen3_5"),
    ("draft_model", "qwen3_moe"),
    ("ngram", "gemma4_text"),
    ("mtp", "glm_moe_dsa"),
    ("mtp", "nemotron_h"),
    ("mtp", "glm5_next"),
    ("mtp", "qwen4_exp"),
]
LAYOUTS = [{}, {"tp": 2, "dcp": 2}, {"pp": 2}, {"tp": 3}, {"tp": 2, "dcp": 2, "pp": 2}, {}, {"pp": 2}, {}]
EXPERT_PARALLEL = [("mtp", "qwen3_5_moe", {}), ("mtp", "deepseek_v3", {"pp": 2}), ("draft_model", "qwen3_moe", {})]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    {"temperature": 0.5, "min_p": 0.1, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"temperature": 0, "min_tokens": 9, "stop_token_ids": list(range(0, 300, 5)), "logit_bias": {7: 2.0, 8: -3.0}},
    {"temperature": 0.3, "stop": list("aeiou"), "ignore_eos": True},
    # As with reasoning, free text turns into a strict form, which here can happen inside a draft.
    {"temperature": 0.3, "structured_outputs": StructuredOutputsParams(regex="[^;]{2,9};(ab|cd){9}[0-9]{3}")},
]
SMALL = {"block_size": 4, "max_num_batched_tokens": 32, "max_model_len": 128}


def cases():
    if os.environ.get("FULL_SWEEP"):
        plain = [(*drafter, *rest) for drafter, *rest in product(DRAFTERS, QUALITIES, LAYOUTS[:5])]
    else:
        qualities = cycle(["partly right", "perfect", "partly right", "useless"])
        plain = [(*drafter, *rest) for drafter, *rest in zip(DRAFTERS, qualities, cycle(LAYOUTS), strict=False)]
    return plain + [(*drafter, "partly right", more | {"dp": 2, "ep": True}) for *drafter, more in EXPERT_PARALLEL]


def target_and_config(folder, method, family, quality):
    if method == "ngram":  # a target whose next token follows from its last soon repeats itself
        target = save_pair(folder, "eagle3", family, quality).target
        return target, {"method": method, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    pair = save_pair(folder, method, family, quality)
    return pair.target, pair.speculative_config


@pytest.fixture
def verified(monkeypatch):
    """How many tokens each verification had, and how many of them were accepted."""
    seen, record = [], Acceptance.record
    monkeypatch.setattr(Acceptance, "record", lambda self, *counts: (seen.append(counts), record(self, *counts)))
    return seen


def workload(rng):
    """Two rounds of requests with a common prefix."""
    prefix, rounds = rng.choices(range(256), k=37), []
    for _ in range(2):
        prompts = [prefix[: rng.choice([0, 20, 37])] + rng.choices(range(256), k=rng.randint(1, 9)) for _ in SETTINGS]
        lengths = [rng.choice([2, 3, 25, 40, 60]) + 9 * ("min_tokens" in each) for each in SETTINGS]
        params = [
            SamplingParams(seed=rng.randrange(999), max_tokens=length, logprobs=2, **each)
            for each, length in zip(SETTINGS, lengths, strict=True)
        ]
        rounds.append(([{"prompt_token_ids": ids} for ids in prompts], params))
    return rounds


def assert_same(results, wanted):
    for ours, theirs in ((a.outputs[0], b.outputs[0]) for a, b in zip(results, wanted, strict=True)):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        for token, own, other in zip(ours.token_ids, ours.logprobs, theirs.logprobs, strict=True):
            assert own[token].logprob == pytest.approx(other[token].logprob, abs=1e-3)


@pytest.mark.parametrize(("method", "family", "quality", "layout"), cases(), ids=str)
def test_a_drafter_changes_no_token(tmp_path, monkeypatch, verified, method, family, quality, layout):
    rng = random.Random(repr((method, family, quality, layout)))
    (target, config), rounds = target_and_config(tmp_path, method, family, quality), workload(rng)
    ties = TopKTies(monkeypatch, target, SMALL["max_model_len"])
    with start(target, **SMALL) as llm:
        wanted = [result for each in rounds for result in llm.generate(*each, use_tqdm=False)]
    blocks = rng.choice([48, 400]) // layout.get("dcp", 1)  # with the fewer, requests are preempted
    settings = SMALL | layout | {"speculative_config": config | always_drafting(rng.randint(2, 4))}
    with start(target, num_gpu_blocks_override=blocks, **settings) as llm:
        results = [result for each in rounds for result in llm.generate(*each, use_tqdm=False)]
    ties.assert_only_ties_were_replaced()
    assert_same(results, wanted)
    assert quality == "perfect" or any(accepted < drafted for drafted, accepted in verified)
    assert quality == "useless" or any(accepted for _, accepted in verified)


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2, "pp": 2}], ids=str)
def test_a_copy_of_the_target_is_always_right_since_it_samples_with_the_same_noise(tmp_path, verified, layout):
    pair = save_pair(tmp_path, "draft_model", "llama", "perfect")
    # With more than two requests it drafts nothing, so it has to catch up afterwards.
    config = {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": [[1, 2, 3], [3, 9, 0]]}
    params = [
        SamplingParams(seed=1, max_tokens=n, ignore_eos=True, top_k=50, repetition_penalty=1.2) for n in (6, 40, 61)
    ]
    with start(pair.target, speculative_config=pair.speculative_config | config, **SMALL | layout) as llm:
        for _ in range(2):  # the second time from the prefix cache
            llm.generate([{"prompt_token_ids": ids} for ids in pair.target.prompts(3, 9, 14)], params, use_tqdm=False)
    assert len(verified) > 30 and all(accepted == drafted for drafted, accepted in verified)


@pytest.mark.parametrize(
    ("method", "layout"), [("mtp", {}), ("eagle3", {"pp": 2}), ("mtp", {"tp": 2, "dcp": 2})], ids=str
)
def test_a_head_drafts_what_its_reference_does(tmp_path, verified, method, layout):
    """A miswired head would still give the right tokens, but other drafts would be accepted."""
    pair, length = save_pair(tmp_path, method, "glm4_moe", "partly right"), 3
    (prompt,) = pair.target.prompts(45)
    with start(
        pair.target, speculative_config=pair.speculative_config | always_drafting(length), **SMALL | layout
    ) as llm:
        tokens = prompt + tokens_of(generate(llm, [prompt], max_tokens=60))[0]
    known = len(prompt) + 1
    for drafted, accepted in verified:
        drafts = []
        for _ in range(drafted):
            drafts.append(int(pair.draft_logits(tokens[:known], drafts)[-1].argmax()))
        assert accepted == next((n for n, draft in enumerate(drafts) if draft != tokens[known + n]), drafted)
        known += accepted + 1
    assert known > 100 and len({accepted for _, accepted in verified}) > 2


def test_a_hybrid_that_speculates_leaves_a_snapshot_near_the_end_of_its_reply(tmp_path):
    pair = save_pair(tmp_path, "mtp", "qwen3_5")
    with start(pair.target, speculative_config=pair.speculative_config | always_drafting(3)) as llm:
        first = [1, 2, 3] + tokens_of(generate(llm, [[1, 2, 3]], max_tokens=300))[0]
        (cached,) = generate(llm, [first], max_tokens=20)
        llm.reset_prefix_cache()
        assert_same([cached], generate(llm, [first], max_tokens=20))
    assert cached.num_cached_tokens >= 256
