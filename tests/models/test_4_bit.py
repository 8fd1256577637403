"""Checkpoints in 4 bits, on the CPU. FULL_SWEEP=1 takes every layout for every format."""

import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from tests.support import library_packings
from tests.support.checkpoints import Tiny
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.four_bit import (
    FORMS,
    GPTQ,
    config_of,
    every,
    int4_weights,
    loaded,
    packed_tensors,
    save_4_bit,
    save_with_compressed_tensors,
)
from tests.support.fp8 import with_weights

# Rows of more than one block of 128, which TP cuts inside groups, and heads that end inside a word of 8 values.
DENSE = {
    "hidden_size": 160,
    "intermediate_size": 288,
    "num_attention_heads": 8,
    "head_dim": 12,
    "initializer_range": 0.1,
}
SPARSE = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 96, "num_experts": 4}
LAYOUTS = [
    {"tp": 1},
    {"tp": 3},
    {"tp": 2, "dp": 2},
    {"tp": 5},
    {"tp": 4, "dcp": 2},
    {"tp": 2, "pipeline_parallel_size": 2},
]
EXPERT_LAYOUTS = [{"tp": 2}, {"tp": 3, "ep": True}, {"tp": 5}, {"dp": 3, "ep": True}, {"tp": 1}]
UP = "model.layers.1.mlp.up_proj"


def sweep(layouts):
    pairs = [(form, layout) for form in FORMS for layout in layouts]
    return (
        pairs
        if os.environ.get("FULL_SWEEP")
        else [(form, layouts[n % len(layouts)]) for n, form in enumerate(FORMS, 1)]
    )


def check(model, **settings):
    with start(model, block_size=4, max_num_batched_tokens=32, **settings) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(1, 37), max_tokens=2))


@pytest.mark.parametrize(("form", "layout"), sweep(LAYOUTS), ids=str)
def test_dense_layers_equal_transformers_on_the_dequantized_weights(tiny, tmp_path, form, layout):
    check(save_4_bit(tiny("qwen3", **DENSE), tmp_path, form), **layout)


@pytest.mark.parametrize(("form", "layout"), sweep(EXPERT_LAYOUTS), ids=str)
def test_experts_equal_transformers_on_the_dequantized_weights(tiny, tmp_path, form, layout):
    check(save_4_bit(tiny("qwen3_moe", **SPARSE), tmp_path, form), **layout)


@pytest.mark.parametrize(
    ("family", "form", "layout"),
    [
        ("kimi_k25", "int4", {"tp": 2, "dcp": 2}),
        ("deepseek_v3", "gptq-ordered", {"tp": 3}),
        ("deepseek_v32", "nvfp4", {"tp": 2}),
        ("phi3", "awq", {"tp": 3}),
        ("mixtral", "gptq", {"tp": 2}),
        ("gemma4", "modelopt", {"tp": 2}),
        ("qwen3_5", "modelopt-mixed", {"tp": 2}),
        ("qwen3_next", "int4-zeros-ordered", {"tp": 3}),
    ],
    ids=str,
)
def test_each_way_of_naming_and_stacking_matrices_loads(tiny, tmp_path, family, form, layout):
    check(save_4_bit(tiny(family), tmp_path, form), **layout)


def test_gpt_oss_equals_transformers_on_the_same_mxfp4_files(tiny, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = save_4_bit(tiny("gpt_oss", hidden_size=96, intermediate_size=96), tmp_path, "gpt-oss")
    saved, name = load_file(model.path / "model.safetensors"), "model.layers.1.mlp.experts.gate_up_proj"
    theirs = convert_moe_packed_tensors(saved[f"{name}_blocks"], saved[f"{name}_scales"], dtype=torch.float32)
    assert theirs.equal(model.model.get_parameter(name))
    check(model, tp=2)
    check(model, tp=2, ep=True, quantization="mxfp4")


@pytest.mark.parametrize(
    ("scheme", "changes"),
    [("W4A16", {"group_size": 32}), ("W4A16_ASYM", {"group_size": 32}), ("NVFP4A16", {}), ("MXFP4A16", {})],
)
def test_a_checkpoint_written_by_compressed_tensors_loads(tiny, tmp_path, scheme, changes):
    pytest.importorskip("compressed_tensors")
    reference = save_with_compressed_tensors(tiny("qwen3", **DENSE).model, tmp_path, scheme, **changes)
    assert "model.layers.0.mlp.up_proj.weight_packed" in load_file(tmp_path / "model.safetensors")
    check(Tiny(tmp_path, reference), tp=2, skip_tokenizer_init=True, quantization="compressed-tensors")


@pytest.mark.parametrize(
    ("library", "config"),
    [
        ("autoawq", {"quant_method": "awq", "bits": 4, "group_size": 32}),
        ("autogptq", GPTQ | {"group_size": 32, "desc_act": True}),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4"}),
        ("modelopt_fp8", {"quant_algo": "FP8"}),
    ],
)
def test_a_matrix_packed_by_a_library_is_read_as_that_library_reads_it(tiny, tmp_path, library, config):
    source, name = (
        tiny(hidden_size=32, intermediate_size=96, num_attention_heads=4).path,
        "model.layers.0.mlp.down_proj",
    )
    theirs = {key.replace(library, name): x for key, x in load_file(library_packings.FILE).items() if library in key}
    tensors, meant = load_file(source / "model.safetensors"), theirs.pop(f"{name}.meant")
    del tensors[f"{name}.weight"]
    path = with_weights(source, tmp_path / "m", tensors | theirs, quantization_config=config)
    halves = [loaded(path, 2, rank)[0].layers[0].mlp.mlp.down_proj for rank in range(2)]
    assert not any(isinstance(half.weight, torch.Tensor) for half in halves)
    torch.testing.assert_close(torch.cat([half(torch.eye(half.weight.shape[1])) for half in halves]).T, meant)


def test_layers_that_stay_in_16_bits_here_can_be_saved_in_4(tiny, tmp_path):
    """And a query that is stacked with a key in 16 bits."""
    chosen = re.compile(r"(embed_tokens|q_proj|mlp\.gate)\.weight")
    check(save_4_bit(tiny("qwen3_moe", vocab_size=304, num_experts=8), tmp_path, "gptq-ordered", chosen), tp=3)


def test_an_output_head_in_4_bits_stays_so(tiny, tmp_path):
    model = save_4_bit(tiny(vocab_size=304), tmp_path, "gptq", re.compile(r"(lm_head|_proj)\.weight"))
    check(model, tp=3)
    built, planned = loaded(model.path, hf_overrides={"quantization_config": config_of("gptq") | {"lm_head": True}})
    assert not isinstance(built.lm_head.linear.weight, torch.Tensor) and planned == built.context.weights.bytes


def test_a_model_in_4_bits_drafts_for_itself(tiny, tmp_path):
    model = save_4_bit(tiny(), tmp_path, "awq")
    drafting = {"method": "draft_model", "model": str(model.path), "num_speculative_tokens": 2}
    with start(model, speculative_config=drafting) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(9)))


@pytest.mark.parametrize("form", [*FORMS, "gpt-oss"])
def test_weights_stay_in_4_bits_and_plan_counts_them_from_the_config(tiny, tmp_path, form):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64, "vocab_size": 32}
    source = tiny("gpt_oss" if form == "gpt-oss" else "mixtral", **sizes, num_hidden_layers=1, eos_token_id=0).path
    stored, _ = packed_tensors(load_file(source / "model.safetensors"), form)
    path = with_weights(source, tmp_path / "m", stored, quantization_config=config_of(form))
    model, planned = loaded(path, dtype="bfloat16")
    assert planned == pytest.approx(model.context.weights.bytes, rel=0.02)
    assert planned < (0.4 if "fp8" in form or form == "gpt-oss" else 0.35) * loaded(source, dtype="bfloat16")[1]


@pytest.mark.parametrize("form", ["int4", "gptq-ordered", "modelopt-mixed"])
def test_random_weights_run_in_4_bits(tiny, form):
    overrides = {"quantization_config": config_of(form)}
    with start(tiny("qwen3_moe", **SPARSE), load_format="dummy", hf_overrides=overrides, dtype="bfloat16") as llm:
        (choice,) = generate(llm, [[1, 2, 3]], max_tokens=2)[0].outputs
    assert choice.finish_reason == "length" and -20 < choice.cumulative_logprob < 0


def test_autogptqs_biases_of_zeros_are_skipped(tiny, tmp_path):
    model = save_4_bit(tiny(), tmp_path, "gptq")
    tensors = load_file(model.path / "model.safetensors") | {f"{UP}.bias": torch.zeros(80)}
    check(Tiny(with_weights(model.path, tmp_path / "m", tensors), model.model), quantization="gptq_marlin")


@pytest.mark.parametrize(
    ("form", "damage", "cause"),
    [
        ("awq", lambda tensors, config: tensors.pop(f"{UP}.qzeros"), "up_proj.qweight is in 4 bits, and has no scales"),
        ("int4", lambda tensors, config: config.update(every(int4_weights(16))), "no scales in the shape"),
        ("int4", lambda tensors, config: config.clear(), "is I32, which config.json does not explain"),
        ("modelopt", lambda tensors, config: tensors.pop(f"{UP}.weight_scale_2"), "up_proj.weight is in 4 bits"),
        ("gptq", lambda tensors, config: tensors.update({f"{UP}.bias": torch.ones(80)}), "bias is not part"),
        ("gptq-ordered", lambda tensors, config: tensors.pop(f"{UP}.g_idx"), "up_proj.qweight is in 4 bits"),
        ("gptq-ordered", lambda tensors, config: tensors[f"{UP}.g_idx"].add_(1), "a group that has no scale"),
        ("gptq-ordered", lambda tensors, config: tensors[f"{UP}.g_idx"].neg_().add_(1), "different activation orders"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tiny, tmp_path, form, damage, cause):
    stored, _ = packed_tensors(load_file(tiny().path / "model.safetensors"), form)
    config = json.loads(json.dumps(config_of(form)))
    damage(stored, config)
    with pytest.raises(Refusal, match=cause):
        loaded(with_weights(tiny().path, tmp_path / "damaged", stored, quantization_config=config))


@pytest.mark.parametrize(
    ("config", "flag", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, None, "'bitsandbytes' is not supported"),
        ({"quant_method": "awq", "version": "GEMV"}, None, "'gemv' layout"),
        (GPTQ | {"bits": 8}, None, "'gptq' with 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "'marlin' layout"),
        (GPTQ | {"dynamic": {"+:.*o_proj": {"bits": 3}}}, None, "'gptq' with 3 bits"),
        ({"quant_algo": "W4A8_AWQ"}, None, "'modelopt' with W4A8_AWQ"),
        ({"quant_method": "modelopt"}, None, "lacks the key 'quant_algo'"),
        (every(int4_weights(32, num_bits=8)), None, "int8 weights"),
        (GPTQ, "awq", "--quantization awq is not this checkpoint's format, gptq"),
        (GPTQ, "fp8", "--quantization fp8 is not this checkpoint's format"),
        (None, "gptq", "a format that this checkpoint is not in"),
    ],
)
def test_anything_else_is_refused_from_the_config(tiny, config, flag, cause):
    with pytest.raises(Refusal, match=cause):
        resolve(
            Settings(model=str(tiny().path), hf_overrides={"quantization_config": config}, quantization=flag), "cpu"
        )


def test_offline_steps_on_a_gpu_are_doubled_for_4_bit_experts_unless_a_size_is_given(tiny, tmp_path):
    plain = tiny("qwen3_moe", **SPARSE)
    experts, dense = save_4_bit(plain, tmp_path / "moe", "int4"), save_4_bit(tiny(**DENSE), tmp_path / "dense", "int4")

    def step(model, device="cuda", **settings):
        return resolve(Settings(model=str(model.path), **settings), device).for_offline().max_num_batched_tokens

    assert step(experts) == 16384
    assert step(dense) == step(plain) == step(plain, quantization="fp8") == 8192
    assert step(experts, "cpu") == step(experts, max_num_batched_tokens=2048) == 2048
