"""Whole engines as real processes: on a GPU each, or sharing those that the machine has."""

import math
import statistics
from importlib.util import find_spec

import pytest
import torch

from dist_engine.errors import Refusal
from dist_engine.layers.forward_batch import ForwardBatch
from tests.support.checkpoints import FAMILIES, overflowing
from tests.support.engines import (
    assert_equal_to_reference,
    assert_overflow_harms_no_other,
    generate,
    logprob_gaps,
    start,
    start_on_gpu,
    tokens_of,
)
from tests.support.fp8 import save_fp8

pytestmark = pytest.mark.gpu

# The libraries want a head size of 64 or more.
WIDE = {"head_dim": 64, "hidden_size": 96, "initializer_range": 0.1}
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "num_hidden_layers": 3, "max_window_layers": 1}
FP8_SIZES = {
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    # Two layers, as the others have, and heads wide enough that rounding does not decide their keys' direction.
    "qwen3_5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
LIBRARIES = {"FLASH_ATTN": "flash_attn", "FLASHINFER": "flashinfer"}


def serve_some(llm, model, graphs=True):
    workers = [worker for replica in llm.status()["replicas"] for worker in replica["workers"]]
    assert all(bool(worker["graphs"]) == graphs for worker in workers)
    return generate(llm, model.prompts(40)) + generate(llm, model.prompts(1, 300, 7, 33, 64, seed=1), max_tokens=12)


def assert_close_to_reference(model, results):
    """In 16 bits a router's near-tie can flip and move a few values far, so this bounds the mean."""
    assert statistics.mean(gap for result in results for gap in logprob_gaps(model.model, result)) < 0.05


@pytest.mark.parametrize(
    "layout", [{}, {"tp": 2}, {"tp": 2, "dcp": 2}, {"dp": 2}, {"pp": 2}, {"pp": 2, "tp": 2}], ids=str
)
def test_graphs_over_nccl_equal_transformers_in_float32(tiny, layout):
    model = tiny("qwen3", num_attention_heads=9, num_key_value_heads=3, hidden_size=72)
    with start_on_gpu(model, disable_custom_all_reduce=True, **layout) as llm:
        assert_equal_to_reference(model, serve_some(llm, model))
        devices = {worker["device"] for replica in llm.status()["replicas"] for worker in replica["workers"]}
    ranks = math.prod(layout.get(size, 1) for size in ("tp", "pp", "dp"))
    assert len(devices) == min(ranks, torch.cuda.device_count())


@pytest.mark.parametrize(
    ("family", "layout"),
    [("mistral", {"tp": 2, "dcp": 2}), ("deepseek_v3", {"tp": 2, "dcp": 2}), ("qwen3_moe", {"dp": 2, "ep": True})],
    ids=str,
)
def test_windows_mla_and_expert_parallelism_equal_transformers_in_float32(tiny, family, layout):
    with start_on_gpu(tiny(family), **layout) as llm:
        assert_equal_to_reference(tiny(family), serve_some(llm, tiny(family)))


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("qwen3", WINDOWED, {"tp": 2, "dcp": 2}),
        ("qwen3_5", {}, {"distributed_executor_backend": "inline"}),
        ("qwen3_next", {}, {"tp": 4, "dcp": 2}),
        ("qwen3_next", {}, {"pp": 2, "tp": 2, "dcp": 2}),
        ("qwen4_exp", {}, {"tp": 2, "dcp": 2}),
    ],
    ids=["windows", "states", "states under DCP", "states in stages", "n-grams and pools"],
)
def test_several_cache_groups_equal_transformers_in_float32_cold_and_cached(tiny, family, changes, layout):
    model = tiny(family, **changes)
    with start_on_gpu(model, **layout) as llm:
        cold, cached = serve_some(llm, model), serve_some(llm, model)
    assert_equal_to_reference(model, cold + cached)
    assert max(result.num_cached_tokens for result in cached) == 288


@pytest.mark.parametrize(("family", "layout"), [("llama", {}), ("qwen3_next", {"tp": 2, "dcp": 2})], ids=str)
def test_an_overflow_harms_no_other_request(tiny, tmp_path, family, layout):
    with start_on_gpu(overflowing(tiny(family), tmp_path), dtype="float16", **layout) as llm:
        assert_overflow_harms_no_other(llm)


def test_a_graph_that_differs_from_an_eager_step_is_refused(tiny, monkeypatch):
    """As if it had been captured with a tensor that a step does not refresh."""
    monkeypatch.setattr(ForwardBatch, "token_ids", property(stale_token_ids))
    with pytest.raises(Refusal, match=r"CUDA graph of \d+ decodes differs from an eager step"):
        start_on_gpu(tiny(), distributed_executor_backend="inline")


def stale_token_ids(batch):
    ids = batch.token_table.index_select(0, batch.token_index)
    return ids * 0 if torch.cuda.is_current_stream_capturing() else ids


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_in_bfloat16(tiny, family):
    # Of 12 picks, one that flips in 16 bits moves even transformers' own results by twice the bound.
    top_k = {key: 128 for key in ("index_topk", "indexer_budget") if key in FAMILIES[family]}
    model = tiny(family, initializer_range=0.1, **top_k)
    with start_on_gpu(model, dtype="bfloat16", distributed_executor_backend="inline") as llm:
        assert_close_to_reference(model, serve_some(llm, model))


@pytest.mark.parametrize("layout", [{"tp": 2, "dcp": 2}, {"dp": 2}], ids=str)
@pytest.mark.parametrize("backend", ["TORCH", "TRITON", "FLASH_ATTN", "FLASHINFER", "FLASH_ATTN+TRITON"])
def test_each_backend_matches_transformers(tiny, backend, layout):
    library = LIBRARIES.get(backend.partition("+")[0])
    if library and not find_spec(library):
        pytest.skip(f"needs {library}")
    model = tiny("llama", **WIDE)
    with start_on_gpu(model, dtype="bfloat16", attention_backend=backend, **layout) as llm:
        assert_close_to_reference(model, serve_some(llm, model, graphs=backend != "TORCH"))


def test_seeded_sampling_is_the_same_eagerly_under_graphs_and_on_the_cpu(tiny):
    model, sampled = tiny("qwen3", num_attention_heads=9, num_key_value_heads=3, hidden_size=72), []
    params = {
        "temperature": 0.9,
        "top_k": 40,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.5,
        "seed": 5,
    }
    inline = {"distributed_executor_backend": "inline"}
    for launch, settings in ((start, {}), (start_on_gpu, inline), (start_on_gpu, inline | {"enforce_eager": True})):
        with launch(model, **settings) as llm:
            sampled.append(tokens_of(generate(llm, model.prompts(3, 90, 20), max_tokens=20, **params)))
            graphs = llm.status()["replicas"][0]["workers"][0]["graphs"]
    assert sampled[0] == sampled[1] == sampled[2]
    assert graphs == 0


@pytest.mark.parametrize(
    ("family", "form", "settings"),
    [
        ("qwen3", "channel", {}),
        ("qwen3", "block", {"tp": 2, "dcp": 2, "kv_cache_dtype": "fp8"}),
        ("qwen3_moe", "tensor", {}),
        ("qwen3_5", "block", {}),
        ("deepseek_v3", "block", {"dp": 2, "ep": True, "kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
def test_fp8_stays_close_to_transformers_on_the_dequantized_weights(tiny, tmp_path, family, form, settings):
    sizes = FP8_SIZES.get(family, {})
    model = save_fp8(tiny(family, hidden_size=192, initializer_range=0.04, **sizes), tmp_path, form, block=(32, 32))
    with start_on_gpu(model, dtype="bfloat16", max_num_batched_tokens=256, **settings) as llm:
        gaps = [gap for result in serve_some(llm, model) for gap in logprob_gaps(model.model, result)]
    print(f"mean gap {statistics.mean(gaps):.4f}")
    assert statistics.mean(gaps) < 0.05
