"""Windowed layers hold their window, in memory that they share with the full ones."""

import pytest

from dist_engine.errors import Refusal
from tests.support.engines import assert_equal_to_reference, generate, start

LAYOUTS = [{}, {"tp": 3}, {"tp": 2, "dcp": 2, "block_size": 8}]


def windowed(tiny, kinds):
    types = [{"s": "sliding_attention", "f": "full_attention"}[kind] for kind in kinds]
    return tiny("qwen3", use_sliding_window=True, sliding_window=16, num_hidden_layers=len(kinds), layer_types=types)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_five_windowed_layers_to_one_serve_a_full_request_in_under_a_third_of_its_blocks(tiny, layout):
    model = windowed(tiny, "sssssf")
    # 512 tokens are 32 blocks of each layer.
    with start(model, num_gpu_blocks_override=10, max_num_batched_tokens=32, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(490), max_tokens=22))
        (replica,) = llm.status()["replicas"]
    assert replica["preemptions"] == 0
    if not layout:
        assert replica["workers"][0]["kv_cache_bytes"] == 10 * 6 * (2 * 16 * 2 * 16 * 4)


@pytest.mark.parametrize(("kinds", "layout"), list(zip(["sssssf", "sfsfs", "ffs"], LAYOUTS, strict=True)), ids=str)
def test_prefix_hits_and_preemption_equal_transformers(tiny, kinds, layout):
    model = windowed(tiny, kinds)
    shared, *tails = model.prompts(70, 3, 20, 9, 30, 1)
    with start(model, num_gpu_blocks_override=12, max_model_len=160, max_num_batched_tokens=24, **layout) as llm:
        generate(llm, [shared])
        hit = generate(llm, [shared + tails[0]])
        crowd = generate(llm, [shared[: 12 * n] + tail for n, tail in enumerate(tails)], max_tokens=70)
        (replica,) = llm.status()["replicas"]
    assert_equal_to_reference(model, hit + crowd)
    assert hit[0].num_cached_tokens == 64 and replica["preemptions"] > 0 == replica["kv_cache_usage"]


def test_the_length_that_a_refusal_offers_starts_and_is_what_auto_finds(tiny, caplog):
    model, small = windowed(tiny, "sssssf"), {"num_gpu_blocks_override": 6, "max_num_batched_tokens": 32}
    with pytest.raises(Refusal, match="--max-model-len 240 or less"):
        start(model, **small)
    start(model, max_model_len=240, **small).close()
    with caplog.at_level("INFO"), start(model, max_model_len="auto", **small) as llm:
        assert llm.status()["max_model_len"] == 240
        assert_equal_to_reference(model, generate(llm, model.prompts(234)))
        with pytest.raises(ValueError, match="240 tokens"):
            generate(llm, model.prompts(241))
    assert "in 5 layers with a window of 16" in caplog.text
