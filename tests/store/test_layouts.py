"""A cache that one layout wrote, as another reads it."""

import itertools
import os

import pytest

from tests.support.checkpoints import FAMILIES
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of
from tests.support.stores import cached, on_disk, store_count

LAYOUTS = [
    {},
    {"tp": 2, "dcp": 2},
    {"tp": 3, "dcp": 3, "interleave": 4},
    {"pp": 2, "block_size": 32},
    {"tp": 4},
    {"tp": 4, "dcp": 2, "block_size": 8},
]
PAIRS = list(itertools.permutations(LAYOUTS, 2))
# One of each kind of cache. The other families are for the slower tests.
QUICK = ("llama", "gpt_oss", "deepseek_v32", "deepseek_v4", "qwen3_5")


def cases():
    for index, family in enumerate(FAMILIES):
        pairs = PAIRS if os.environ.get("FULL_SWEEP") else [PAIRS[index * 7 % len(PAIRS)]]
        for writer, reader in pairs:
            marks = [] if family in QUICK else [pytest.mark.slow]
            yield pytest.param(family, writer, reader, marks=marks, id=f"{family} {writer} {reader}")


def span_of(layout):
    return layout.get("block_size", 16) * layout.get("dcp", 1)


@pytest.mark.parametrize(("family", "writer", "reader"), list(cases()))
def test_a_restart_under_another_layout_hits_and_equals_transformers(tiny, tmp_path, family, writer, reader):
    model = tiny(family)
    prompts = model.prompts(203, 171)
    with start(model, **writer, **on_disk(tmp_path)) as llm:
        first = generate(llm, prompts, max_tokens=40)
    assert cached(first) == [0, 0]
    # The same prompt again, and the next turn of a conversation.
    later = [prompts[0], [*prompts[1], *tokens_of(first)[1], 7, 8, 9]]
    with start(model, **reader, **on_disk(tmp_path)) as llm:
        results = generate(llm, later)
        assert cached(results) == [192, 210 // span_of(writer) * span_of(writer)]
        assert store_count(llm.status(), "hit_tokens", "disk") == sum(cached(results))
        # What was loaded is now shared on the GPU.
        results += generate(llm, [[*prompt, 5] for prompt in later])
    assert_equal_to_reference(model, results)


@pytest.mark.parametrize("blocks", [(16, 128), (128, 32)], ids=str)
def test_pools_longer_than_a_page_are_stored_with_their_last_page(tiny, tmp_path, blocks):
    model = tiny("deepseek_v4", compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 32})
    prompts = model.prompts(300)
    with start(model, block_size=blocks[0], tp=2, dcp=2, **on_disk(tmp_path)) as llm:
        generate(llm, prompts)
    with start(model, block_size=blocks[1], **on_disk(tmp_path)) as llm:
        results = generate(llm, prompts)
    assert cached(results)[0] >= 256
    assert_equal_to_reference(model, results)


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3", "qwen3_5"])
def test_a_deterministic_hit_changes_no_bit(tiny, tmp_path, family):
    def run():
        with start(tiny(family), deterministic=True, dtype="bfloat16", **on_disk(tmp_path)) as llm:
            (result,) = generate(llm, tiny(family).prompts(203))
        logprobs = [{token: entry.logprob for token, entry in table.items()} for table in result.outputs[0].logprobs]
        return result.num_cached_tokens, logprobs

    (_, computed), loaded = run(), run()
    assert loaded == (192, computed)


def test_an_fp8_cache_is_loaded_as_it_was_computed(tiny, tmp_path):
    prompts = tiny().prompts(100)
    with start(tiny(), kv_cache_dtype="fp8", **on_disk(tmp_path)) as llm:
        (computed,) = generate(llm, prompts)
    with start(tiny(), kv_cache_dtype="fp8", tp=2, dcp=2, **on_disk(tmp_path)) as llm:
        (loaded,) = generate(llm, prompts)
    assert (loaded.num_cached_tokens, tokens_of([loaded])) == (96, tokens_of([computed]))
    assert loaded.outputs[0].cumulative_logprob == pytest.approx(computed.outputs[0].cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize(("method", "family"), [("mtp", "qwen3_5"), ("eagle3", "llama"), ("draft_model", "llama")])
def test_a_drafters_cache_is_loaded_too(tmp_path, method, family):
    pair = save_pair(tmp_path, method, family, "perfect" if method == "draft_model" else "partly right")
    settings = {"speculative_config": pair.speculative_config | always_drafting(3), **on_disk(tmp_path / "store")}
    runs = []
    for layout in ({}, {"tp": 2, "pp": 2}):
        with start(pair.target, **layout, **settings) as llm:
            results = generate(llm, pair.target.prompts(203), max_tokens=30)
            runs.append((cached(results), draft_counts(llm)))
        assert_equal_to_reference(pair.target, results)
    assert runs[1] == ([192], runs[0][1])
