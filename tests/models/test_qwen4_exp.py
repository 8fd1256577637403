"""Qwen3.8-Flash-Next's saved forms, its n-grams, and what it refuses. test_families.py has it under each layout."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import InvalidRequest, Refusal
from tests.support.checkpoints import END, Tiny
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of
from tests.support.four_bit import nvfp4, save_4_bit
from tests.support.fp8 import load_reference, quantize, save_fp8, with_weights

PLE = "model.language_model.layers.2.ple.ple_embedding"
TABLE = f"{PLE}.ngram_embedding"


def saved_tensors(model):
    return load_file(model.path / "model.safetensors")


def assert_serves(model, **settings):
    with start(model, **settings) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(31, 3)))


def test_the_published_form_and_transformers_own_both_load(tiny, tmp_path):
    """Other tests load the table in shards, with the hash's constants. Here it is whole, and those are derived."""
    model = tiny("qwen4_exp")
    assert {f"{TABLE}.shard_2.weight", f"{PLE}.layer_multipliers"} <= saved_tensors(model).keys()
    tensors = {name: tensor for name, tensor in model.model.state_dict().items() if tensor.is_floating_point()}
    tensors["model.language_model.hyper_connection_mixer.block_inject_weight.weight"] = torch.ones(4, 192)
    config = json.loads((model.path / "config.json").read_text())["text_config"]
    config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    assert_serves(Tiny(with_weights(model.path, tmp_path / "whole", tensors, text_config=config), model.model), pp=2)


def test_a_checkpoints_own_multipliers_outrank_the_seed(tiny):
    assert_serves(tiny("qwen4_exp"), hf_overrides={"seed": 7})


def test_no_ngram_reaches_across_an_end_of_text_or_into_another_request(tiny):
    model = tiny("qwen4_exp")
    prompts = [[END, 5, 6, 7, END, END, 8, END, 9, 10, 11, END], [4], [*range(20, 35), END, 3, 2]]
    with start(model, max_model_len=24, max_num_batched_tokens=5) as llm:
        assert_equal_to_reference(model, generate(llm, prompts, prompt_logprobs=2))


@pytest.mark.slow
def test_the_triton_backend_attends_to_the_selected_keys(tiny):
    model = tiny("qwen4_exp")
    with start(model, attention_backend="TRITON", max_model_len=64, max_num_batched_tokens=16, max_num_seqs=2) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(24, 3), max_tokens=3))


def with_table_in(table_format, model, folder):
    """The model with only its table quantized, as in a checkpoint that mixes formats."""
    stored = saved_tensors(model)
    meant = dict(stored)
    shards = sorted(name for name in stored if name.startswith(TABLE))
    heights = [len(stored[name]) for name in shards]
    table = torch.cat([stored[name] for name in shards])
    if table_format == "fp8":
        values, scale, dequantized = quantize(table, *table.shape)
        parts = {"weight": values}
        stored[f"{TABLE}.weight_scale"] = scale.view(1)
    else:
        packed, dequantized = nvfp4(table, modelopt=True)
        parts = {name: packed[name] for name in ("weight", "weight_scale")}
        stored[f"{TABLE}.weight_scale_2"] = packed["weight_scale_2"]
    for ending, tensor in parts.items():
        stored |= {f"{TABLE}.shard_{index}.{ending}": rows.clone() for index, rows in enumerate(tensor.split(heights))}
    meant |= {name: rows.clone() for name, rows in zip(shards, dequantized.split(heights), strict=True)}
    reference = load_reference(with_weights(model.path, folder / "table meant", meant))
    return Tiny(with_weights(model.path, folder / "table", stored), reference)


@pytest.mark.parametrize("table_format", ["fp8", "nvfp4"])
def test_a_quantized_table_equals_its_dequantized_rows(tiny, tmp_path, table_format):
    assert_serves(with_table_in(table_format, tiny("qwen4_exp"), tmp_path))


def test_block_fp8_equals_its_dequantized_weights(tiny, tmp_path):
    assert_serves(save_fp8(tiny("qwen4_exp"), tmp_path, "block"), tp=2)


def test_nvfp4_experts_equal_their_dequantized_weights(tiny, tmp_path):
    model = tiny("qwen4_exp", moe_intermediate_size=32, shared_expert_intermediate_size=32)
    assert_serves(save_4_bit(model, tmp_path, "modelopt", re.compile(r"\.experts\.\d+\.\w+\.weight$")), tp=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{TABLE}.shard_2.weight": None}, r"has \d+ rows in place of 256"),
        ({f"{TABLE}.shard_0.weight": None}, "ngram_embedding is missing"),
        ({f"{TABLE}.shard_1.weight": torch.zeros(86, 8)}, "shard_1.weight is not F32 with 16 columns"),
        ({f"{TABLE}.shard_7.weight": torch.zeros(1, 16)}, "shard_7.weight is not part of the model"),
        ({f"{PLE}.ngram_heads_offsets": torch.arange(4) * 999}, "ngram_heads_offsets is not the int64"),
    ],
    ids=["last shard", "first shard", "columns", "extra shard", "offsets"],
)
def test_a_table_that_does_not_fit_the_config_is_refused(tiny, tmp_path, changes, message):
    model = tiny("qwen4_exp")
    tensors = {name: tensor for name, tensor in (saved_tensors(model) | changes).items() if tensor is not None}
    with pytest.raises(Refusal, match=message):
        start(with_weights(model.path, tmp_path / "broken", tensors))


@pytest.mark.parametrize("table_format", [None, "float8_e4m3fn", "nvfp4"])
def test_dummy_weights_serve_alike_on_all_ranks(tiny, table_format):
    overrides = {"ple_embedding_dtype": table_format}
    with start(tiny("qwen4_exp"), load_format="dummy", hf_overrides=overrides, dp=2) as llm:
        first, second = generate(llm, [[1, 2, 3]] * 2)
    assert first.outputs[0].finish_reason == "length" and tokens_of([first]) == tokens_of([second])


@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2, "dcp": 2}], ids=str)
def test_rejected_drafts_leave_no_trace_in_the_pools_or_the_ngrams(tmp_path, layout):
    """The n-grams are in both stages."""
    pair = save_pair(tmp_path, "mtp", "qwen4_exp", ple_layer_ids=[1, 3])
    with start(pair.target, speculative_config=pair.speculative_config | always_drafting(5), **layout) as llm:
        results = generate(llm, pair.target.prompts(37, 2), max_tokens=24)
        drafts, accepted = draft_counts(llm)
    assert_equal_to_reference(pair.target, results)
    assert 0 < accepted < drafts


def test_an_update_of_the_weights_is_refused_and_the_model_serves_on(tiny):
    model = tiny("qwen4_exp")
    with start(model) as llm:
        with pytest.raises(InvalidRequest, match="n-gram table"):
            llm.update_weights(model.path)
        assert_equal_to_reference(model, generate(llm, model.prompts(9)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deterministic": True}, "--deterministic does not support the residual streams"),
        ({"enable_lora": True}, "LoRA does not support Qwen4ExpForConditionalGeneration"),
        ({"enable_sleep_mode": True}, "--enable-sleep-mode does not support the n-gram table"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config does not support the n-gram table"),
        ({"block_size": 2}, "would split the model's pools of 4 keys"),
        ({"hf_overrides": {"indexer_compress_ratio": 8}}, "divide indexer_budget"),
        ({"hf_overrides": {"indexer_kv_heads": 2}}, "sets indexer_kv_heads"),
        ({"hf_overrides": {"indexer_head_dim": 4}}, "holds RoPE's columns"),
        ({"hf_overrides": {"output_gate_type": "relu"}}, "sets output_gate_type"),
        ({"hf_overrides": {"ple_layer_ids": [2]}}, "has 2, which is no delta net layer"),
        ({"hf_overrides": {"ple_layer_ids": [0]}}, "has 0, which is no delta net layer"),
        ({"hf_overrides": {"ple_embed_dim": 50}}, "that their heads divide"),
        ({"hf_overrides": {"ple_embedding_dtype": "int8"}}, "sets ple_embedding_dtype"),
        ({"hf_overrides": {"hc_count": 1}}, "hc_count must be above 1"),
    ],
    ids=str,
)
def test_what_is_not_computed_is_refused_by_name(tiny, settings, message):
    with pytest.raises(Refusal, match=message):
        resolve(Settings.of({"model": str(tiny("qwen4_exp").path), **settings}), "cpu")
