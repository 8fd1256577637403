"""With --deterministic, log-probabilities are compared with `==`. FULL_SWEEP=1 takes every family and layout."""

import logging
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_engine import SamplingParams
from dist_engine.errors import Refusal
from dist_engine.kernels import invariant, registry
from dist_engine.scheduler.speculation import Acceptance
from tests.support.checkpoints import FAMILIES, overflowing
from tests.support.drafters import save_pair
from tests.support.engines import (
    assert_equal_to_reference,
    assert_overflow_harms_no_other,
    generate,
    start,
    start_on_gpu,
)
from tests.support.four_bit import save_4_bit
from tests.support.fp8 import save_fp8
from tests.support.processes import pids_of, wait_until

EVERYTHING = bool(os.environ.get("FULL_SWEEP"))
SETTINGS = [
    {"temperature": 0, "logprobs": 5},
    {"temperature": 0.7, "logprobs": 1},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "logprobs": 3},
    {"temperature": 0.5, "min_p": 0.1, "frequency_penalty": 0.3, "logit_bias": {7: 2.0}, "logprobs": 20},
]
# The cuts at TP 2, 4 and 8 are then uneven, and not nested.
WIDE = {"num_attention_heads": 10, "hidden_size": 160, "intermediate_size": 176, "initializer_range": 0.1}
# Sparse attention and Mamba-2 are refused.
REFUSED_KEYS = {"index_topk", "indexer_budget", "mamba_num_heads"}
SERVED = [family for family, keys in FAMILIES.items() if not REFUSED_KEYS & keys.keys()]
EXPERT_PARALLEL = {"dp": 2, "tp": 2, "ep": True}
CASES = [
    ("qwen2", WIDE, [{}, {"tp": 2, "pp": 2}, {"tp": 8}]),
    ("deepseek_v3", {}, [{"tp": 4}, {"dp": 2, "ep": True}]),
    ("qwen3_5_moe", {}, [{"tp": 4}, {"pp": 2, "dp": 2}]),
    ("gpt_oss", {}, [{"tp": 2}]),
    ("gemma4", {}, [{"tp": 2, "ep": True}]),
    ("gemma4_text", {"hidden_size_per_layer_input": 24}, [{}]),
    ("granitemoe", {}, [{"pp": 2}]),
]
if EVERYTHING:
    CASES += [(family, {}, [{"tp": 2}, {"tp": 4}, {"pp": 2}]) for family in SERVED]
    CASES += [(family, {}, [EXPERT_PARALLEL]) for family in ("qwen3_moe", "qwen3_next", "gpt_oss", "minimax_m2")]


@pytest.fixture(params=[start, pytest.param(start_on_gpu, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def engine(request):
    def launch(model, **settings):
        defaults = {"dtype": "bfloat16", "deterministic": True, "max_model_len": 256}
        # Many ranks that take turns on one GPU are slow to time peer memory, which carries no sum in fixed point.
        return request.param(model, disable_custom_all_reduce=settings.get("tp", 1) > 2, **defaults | settings)

    return launch


def workload(seed, tokens=6):
    """Requests with a common prefix."""
    rng = random.Random(seed)
    prefix = rng.choices(range(256), k=37)
    prompts = [prefix[:n] + rng.choices(range(256), k=rng.randint(1, 9)) for n in rng.sample([0, 20, 37, 37], 4)]
    params = [SamplingParams(seed=rng.randrange(999), max_tokens=tokens, ignore_eos=True, **each) for each in SETTINGS]
    return list(zip(prompts, params, strict=True))


def bits(tables):
    return [[(token, entry.logprob, entry.rank) for token, entry in table.items()] for table in tables]


def replies(llm, requests):
    prompts, params = zip(*requests, strict=True)
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], list(params), use_tqdm=False)
    return [(result.outputs[0].token_ids, bits(result.outputs[0].logprobs)) for result in results]


def alone(engine, model, requests, **settings):
    """One at a time, each prompt in one piece, with no prefix cache and no graphs."""
    plain = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "enable_prefix_caching": False, "enforce_eager": True}
    with engine(model, **plain | settings) as llm:
        return replies(llm, requests)


def total(llm, field):
    return sum(replica[field] for replica in llm.status()["replicas"])


def assert_same_bits(engine, model, requests, wanted, **layout):
    """In shuffled batches and in chunks, and then with a reply scored as a prompt."""
    rng = random.Random(repr(layout))
    order = rng.sample(2 * list(range(len(requests))), 2 * len(requests))
    with engine(model, max_num_batched_tokens=rng.choice([13, 24, 61]), **layout) as llm:
        assert replies(llm, [requests[n] for n in order]) == [wanted[n] for n in order]
        (prompt, params), (tokens, tables) = max(zip(requests, wanted, strict=True))
        (scored,) = generate(llm, [prompt + tokens], max_tokens=1, prompt_logprobs=params.logprobs)
        assert bits(scored.prompt_logprobs[len(prompt) :]) == tables


@pytest.mark.parametrize(("family", "changes", "layouts"), CASES, ids=[case[0] for case in CASES])
def test_no_batch_chunk_or_layout_changes_a_bit(engine, tiny, family, changes, layouts):
    model, requests = tiny(family, **changes), workload(family)
    wanted = alone(engine, model, requests)
    for layout in layouts:
        assert_same_bits(engine, model, requests, wanted, **layout)


@pytest.mark.parametrize("family", SERVED if EVERYTHING else ["qwen3_5_moe", "deepseek_v3", "gemma4_text"])
def test_nor_in_float32_where_rounding_hides_no_difference(engine, tiny, family):
    model, requests = tiny(family), workload(family, tokens=3)
    wanted = alone(engine, model, requests, dtype="float32")
    assert_same_bits(engine, model, requests, wanted, dtype="float32", tp=2)


def test_without_the_flag_the_bits_change(engine, tiny):
    model, requests = tiny("qwen2", **WIDE), workload("qwen2")
    wanted = alone(engine, model, requests, deterministic=False)
    with pytest.raises(AssertionError):
        assert_same_bits(engine, model, requests, wanted, tp=2, deterministic=False)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_preemption_changes_no_bit(engine, tiny, family):
    model, requests = tiny(family), [([n, 9], params) for n, (_, params) in enumerate(workload(0, tokens=50))]
    with engine(model, num_gpu_blocks_override=8, max_model_len=64) as llm:
        assert replies(llm, requests) == alone(engine, model, requests)
        assert total(llm, "preemptions")


@pytest.mark.parametrize("family", ["mistral", "qwen3_5"])
def test_a_prefix_hit_changes_no_bit(engine, tiny, family):
    model, requests = tiny(family), [([*range(130), *prompt], params) for prompt, params in workload(0, tokens=4)[:2]]
    with engine(model) as llm:
        assert replies(llm, requests) == replies(llm, requests) == alone(engine, model, requests)
        assert total(llm, "cached_tokens")


@pytest.mark.parametrize("layout", [{"tp": 3}, {"tp": 2, "dcp": 2}], ids=str)
def test_other_layouts_keep_their_own_bits_and_say_so(engine, tiny, caplog, layout):
    model, requests = tiny("qwen3_moe"), workload(1)
    with caplog.at_level(logging.INFO, "dist_engine"):
        wanted = alone(engine, model, requests, **layout)
    assert f"only at TP {layout['tp']}" in caplog.text
    assert_same_bits(engine, model, requests, wanted, **layout)


FORMATS = ["fp8", "awq"] + ["converted", "nvfp4", "mxfp4", "gptq-ordered", "int4-and-fp8"] * EVERYTHING


@pytest.mark.parametrize("form", FORMATS)
def test_quantized_weights_keep_their_bits_where_tp_cuts_their_groups(engine, tiny, tmp_path, form):
    model, requests = tiny("qwen3_moe", hidden_size=64, intermediate_size=192, moe_intermediate_size=96), workload(form)
    flags = {"quantization": "fp8"} if form == "converted" else {}
    if not flags:
        model = save_fp8(model, tmp_path, "block") if form == "fp8" else save_4_bit(model, tmp_path, form)
        with engine(model, dtype="float32") as llm:
            assert_equal_to_reference(model, generate(llm, model.prompts(9)))
    assert_same_bits(engine, model, requests, alone(engine, model, requests, **flags), tp=4, **flags)


DRAFTERS = [("mtp", "qwen3_5"), ("eagle3", "llama")] + [("mtp", "deepseek_v3"), ("draft_model", "mistral")] * EVERYTHING


@pytest.mark.parametrize(("method", "family"), DRAFTERS)
def test_speculation_changes_no_bit(engine, tmp_path, monkeypatch, method, family):
    verified, record = [], Acceptance.record
    monkeypatch.setattr(Acceptance, "record", lambda self, *counts: (verified.append(counts), record(self, *counts)))
    pair, requests = save_pair(tmp_path, method, family, "partly right"), workload(method, tokens=16)
    always = {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": [[1, 99, 3]]}
    settings = {"speculative_config": pair.speculative_config | always, "distributed_executor_backend": "inline"}
    assert_same_bits(engine, pair.target, requests, alone(engine, pair.target, requests), **settings)
    assert any(accepted for _, accepted in verified) and any(accepted < drafted for drafted, accepted in verified)


@pytest.mark.slow
def test_a_failover_changes_no_bit(engine, tiny):
    model, requests = tiny("qwen3_5"), workload(2, tokens=100)[1:3]
    wanted = alone(engine, model, requests)
    with engine(model, dp=2, distributed_executor_backend="mp") as llm, ThreadPoolExecutor() as pool:
        copies = 1 if llm.status()["replicas"][0]["workers"][0]["device"] == "cpu" else 100  # to last until the kill
        running = pool.submit(replies, llm, copies * requests)
        wait_until(lambda: llm.status()["replicas"][0]["generation_tokens"] > 5, pause=0.002)
        os.kill(pids_of(llm.status())[0], signal.SIGKILL)
        assert not running.done() and running.result() == copies * wanted


MATCHED = ["qwen2", "deepseek_v3", "qwen3_5_moe", "gpt_oss", "gemma4", "gemma4_text", "granitemoe"]


@pytest.mark.parametrize("family", SERVED if EVERYTHING else MATCHED)
def test_results_still_match_transformers(engine, tiny, family):
    model = tiny(family)
    with engine(model, dtype="float32", tp=2) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(3, 21), prompt_logprobs=2))


def test_an_overflow_survives_fixed_point_and_harms_no_other_request(engine, tiny, tmp_path):
    with engine(overflowing(tiny("qwen3_moe"), tmp_path), dtype="float16") as llm:
        assert_overflow_harms_no_other(llm)


def test_vllms_variable_switches_it_on(tiny, monkeypatch, caplog):
    for value, on in (("0", False), ("1", True)):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", value)
        with caplog.at_level(logging.INFO, "dist_engine"), start(tiny()):
            assert ("same bits in any batch, with any replicas and stages, at TP 1, 2, 4 or 8" in caplog.text) == on


def _by_batch(x, *rest):
    y = invariant.linear(x, *rest)
    return y.nextafter(y + 1) if len(x) == 1 else y


def _in_one_leaf(x, weight, bias, leaves):
    return invariant.row_parallel_linear(x, weight, bias, leaves._replace(bounds=(0, x.shape[1])))


@pytest.mark.parametrize(
    ("kernel", "broken", "message"),
    [
        ("invariant_linear", _by_batch, "column-parallel linear layer gives other bits in a batch of 1 than"),
        ("invariant_row_parallel_linear", _in_one_leaf, "row-parallel linear layer gives other bits in TP shards"),
        ("add_fixed_point", lambda x, update, scale: x, "the residual add is off its reference"),
    ],
)
def test_start_up_refuses_a_kernel_that_breaks_the_promise(tiny, monkeypatch, kernel, broken, message):
    monkeypatch.setattr(getattr(registry, kernel), "on_cpu", broken)
    with pytest.raises(Refusal, match=message):
        start(tiny(), deterministic=True)
