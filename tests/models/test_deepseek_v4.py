"""DeepSeek-V4's published forms, its caches, and what it refuses. test_families.py has it under each layout."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.cache.spec import cache_groups
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.parallel.layout import ParallelRank
from tests.support.checkpoints import Tiny, overflowing, save_tiny
from tests.support.deepseek_v4 import save_published
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import (
    assert_equal_to_reference,
    assert_overflow_harms_no_other,
    generate,
    logprob_gaps,
    start,
)
from tests.support.four_bit import save_4_bit
from tests.support.fp8 import with_weights

# The published window and pools.
PUBLISHED = {"sliding_window": 128, "compress_rates": None}


@pytest.mark.parametrize("layout", [{"tp": 3}, {"tp": 2, "pp": 2, "ep": True}], ids=str)
def test_the_published_names_and_formats_equal_their_dequantized_weights(tiny, tmp_path, layout):
    model = save_published(tiny("deepseek_v4", hidden_size=64), tmp_path)
    tensors = load_file(model.path / "model.safetensors")
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.0.ffn.gate.tid2eid"} < tensors.keys()
    assert {"layers.1.attn.indexer.compressor.ape", "layers.1.attn.kv_norm.weight"} < tensors.keys()
    assert tensors["layers.1.ffn.experts.6.w3.weight"].dtype == torch.int8
    assert tensors["layers.1.attn.wo_a.scale"].dtype == torch.float8_e8m0fnu
    with start(model, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(37, 3)))


def test_a_4_bit_output_projection_equals_its_dequantized_weights(tiny, tmp_path):
    model = save_4_bit(tiny("deepseek_v4"), tmp_path, "mxfp4", matrices=re.compile(r"wo_a\.weight$"))
    with start(model) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(37)))


def with_transformers_names(model, folder):
    return Tiny(with_weights(model.path, folder / "renamed", model.model.state_dict()), model.model)


def test_transformers_own_names_load(tiny, tmp_path):
    model = with_transformers_names(tiny("deepseek_v4"), tmp_path)
    with start(model) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21)))


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2}, {"tp": 2, "dcp": 2, "block_size": 256}], ids=str)
def test_the_published_config_keys_and_pools_equal_transformers(tiny, tmp_path, monkeypatch, layout):
    """A pool of 128 spans many blocks, or a block holds two of them. A long step takes several rounds."""
    monkeypatch.setattr("dist_engine.attention.compressed._MAX_SLOTS", 20000)
    monkeypatch.setattr("dist_engine.attention.compressed.MAX_MOVED_TOKENS", 150)
    model = tiny("deepseek_v4", max_position_embeddings=1024, **PUBLISHED)
    path = shutil.copytree(model.path, tmp_path / "published")
    config = json.loads((path / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"):
        del config[key]
    config |= {"compress_ratios": [128, 4, 0, 0], "num_hash_layers": 1, "qk_rope_head_dim": 8}
    config["rope_scaling"] = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32}
    (path / "config.json").write_text(json.dumps(config))
    first, tail = model.prompts(634, 9)
    with start(path, max_num_batched_tokens=330, **layout) as llm:
        (cold,) = generate(llm, [first], max_tokens=9)
        (cached,) = generate(llm, [first + tail])
    assert_equal_to_reference(model, [cold, cached])
    assert cached.num_cached_tokens >= 512


@torch.no_grad()
def test_activations_past_the_limit_are_clamped(tmp_path):
    model = save_tiny(tmp_path, "deepseek_v4")
    for name, tensor in model.model.named_parameters():
        if ".mlp." in name and ("gate_proj" in name or "up_proj" in name):
            tensor.mul_(8)
        elif "down_proj" in name:
            tensor.div_(40)
    model.model.save_pretrained(tmp_path)
    with start(model) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21, 3)))


def test_a_context_within_the_window_equals_transformers(tiny):
    model = tiny("deepseek_v4", max_position_embeddings=1024, **PUBLISHED)
    with start(model, max_model_len=40) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(33, 2)))


def test_an_fp8_cache_is_near_the_reference_and_not_equal(tiny):
    model = tiny("deepseek_v4", initializer_range=0.05, index_topk=64)
    with start(model, kv_cache_dtype="fp8", tp=2, dcp=2) as llm:
        (result,) = generate(llm, model.prompts(50))
    assert 1e-4 < max(logprob_gaps(model.model, result)) < 0.1


@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2, "dcp": 2}], ids=str)
def test_pools_that_rejected_drafts_finished_are_made_again(tmp_path, layout):
    pair = save_pair(tmp_path, "mtp", "deepseek_v4")
    speculation = pair.speculative_config | always_drafting(5)
    with start(pair.target, block_size=4, speculative_config=speculation, **layout) as llm:
        results = generate(llm, pair.target.prompts(37, 2), max_tokens=24)
        drafts, accepted = draft_counts(llm)
    assert_equal_to_reference(pair.target, results)
    assert 0 < accepted < drafts


def test_an_overflow_harms_no_other_request(tiny, tmp_path):
    model = with_transformers_names(tiny("deepseek_v4"), tmp_path)
    with start(overflowing(model, tmp_path), dtype="float16", block_size=4) as llm:
        assert_overflow_harms_no_other(llm)


def test_a_block_holds_an_entry_for_each_pool(tiny):
    model = tiny("deepseek_v4", max_position_embeddings=1024, **PUBLISHED)
    config = resolve(Settings(model=str(model.path), block_size=256, dtype="bfloat16"), "cpu")
    growing = [group.spec for group in cache_groups(config.model) if group.spec.retention.grows]
    # Pools of 128 and of 4 with heads of 32, and the indexer's keys of 16.
    assert [spec.block_bytes(config, ParallelRank(0)) for spec in growing] == [[2 * 64], [64 * 64], [64 * 32]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deterministic": True}, "--deterministic does not support the compressed attention"),
        ({"enable_lora": True}, "LoRA does not support DeepseekV4ForCausalLM"),
        ({"block_size": 2}, "would split the model's pools of 4 keys"),
        ({"pipeline_parallel_size": 3, "hf_overrides": {"mlp_layer_types": ["hash_moe"] * 3}}, "route by token id"),
        ({"hf_overrides": {"swiglu_limit": 7.0}}, "sets swiglu_limit"),
        ({"hf_overrides": {"scoring_func": "sigmoid"}}, "sets scoring_func"),
        ({"hf_overrides": {"layer_types": None, "compress_ratios": [0, 2, 1]}}, "sets compress_ratios"),
        ({"hf_overrides": {"architectures": ["DeepseekV41ForCausalLM"]}}, "DeepseekV41ForCausalLM is not supported"),
    ],
    ids=str,
)
def test_what_is_not_computed_is_refused_by_name(tiny, settings, message):
    with pytest.raises(Refusal, match=message):
        resolve(Settings(model=str(tiny("deepseek_v4").path), **settings), "cpu")


def test_a_long_prompts_windows_do_not_evict_a_conversation(tiny):
    """The cache has room for all of the pooled entries, and for the windows and pool inputs of under 150 tokens."""
    model = tiny("deepseek_v4")
    history, long_prompt, question = model.prompts(100, 400, 5)
    with start(model, block_size=4, max_num_batched_tokens=16, num_gpu_blocks_override=70, max_model_len=420) as llm:
        (first,) = generate(llm, [history], max_tokens=50)
        generate(llm, [long_prompt])
        results = generate(llm, [history + question, history + first.outputs[0].token_ids + question])
    assert [result.num_cached_tokens for result in results] == [100, 148]
    assert_equal_to_reference(model, results)


def test_a_shared_start_is_hit_once_a_second_prompt_has_branched_off_there(tiny):
    model = tiny("deepseek_v4")
    system, *questions = model.prompts(42, 90, 90, 90)
    with start(model, block_size=4, max_num_batched_tokens=16) as llm:
        results = [result for question in questions for result in generate(llm, [system + question])]
    assert [result.num_cached_tokens for result in results] == [0, 0, 40]
    assert_equal_to_reference(model, results)
