"""GLM-5.3-Flash's saved forms, its clamp, and what it refuses. test_families.py has it under each layout."""

import json
import statistics

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from tests.support.checkpoints import Tiny, save_tiny
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import assert_equal_to_reference, generate, logprob_gaps, start
from tests.support.fp8 import FP8, load_reference, save_fp8, with_weights


def test_the_published_names_and_transformers_own_both_load(tiny, tmp_path):
    model = tiny("glm5_next")
    published = load_file(model.path / "model.safetensors")
    for ending in ("0.hc_attn_fn", "0.self_attn.q_conv1d.weight", "0.self_attn.f_a_proj.weight"):
        assert f"model.language_model.layers.{ending}" in published
    renamed = Tiny(with_weights(model.path, tmp_path / "renamed", model.model.state_dict()), model.model)
    with start(renamed, tp=2) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21, 3)))


@torch.no_grad()
def test_activations_past_the_limit_are_clamped(tmp_path):
    model = save_tiny(tmp_path, "glm5_next")
    for name, tensor in model.model.get_decoder().named_parameters():
        if "gate_proj" in name or "up_proj" in name:
            tensor.mul_(8)
        elif "down_proj" in name:
            tensor.div_(40)
    model.model.save_pretrained(tmp_path)
    with start(model) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21, 3)))


@torch.no_grad()
def test_every_constant_is_read_from_a_config_in_the_published_form(tmp_path):
    """With the published values, an epsilon or one Sinkhorn iteration more would change too little to be seen.

    The last layer attends, so that it computes only the sampled tokens.
    """
    streams = {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.05, "rms_norm_eps": 0.1}
    kda = {"linear_lower_bound": -2.0, "linear_conv_kernel_dim": 3}
    layer_types = ["linear_attention", "linear_attention", "deepseek_sparse_attention"]
    model = save_tiny(tmp_path, "glm5_next", layer_types=layer_types, **streams, **kda)
    for name, tensor in model.model.named_parameters():
        if name.endswith("_hc.base"):  # far from balanced, so that each iteration counts
            tensor.normal_(0.0, 3.0)
    model.model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    text = {key: value for key, value in saved["text_config"].items() if not key.startswith("linear_")}
    text["linear_attn_config"] = {"num_heads": 6, "head_dim": 8, "short_conv_kernel_size": 3, "gate_lower_bound": -2.0}
    (tmp_path / "config.json").write_text(json.dumps(saved | {"text_config": text}))
    with start(model) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21, 3)))


def test_the_mtp_layer_has_experts_even_if_the_first_sparse_layer_has_none(tiny):
    overrides = {"mlp_layer_types": ["dense", "dense", "sparse"], "num_nextn_predict_layers": 1}
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    settings = Settings(
        model=str(tiny("glm5_next").path), hf_overrides=overrides, speculative_config=speculation, load_format="dummy"
    )
    (layer,) = resolve(settings, "cpu").model.draft_layers
    assert layer.indexer and layer.moe and layer.moe.count == 12


def test_an_fp8_cache_rounds_the_latent_and_leaves_the_indexer_exact(tiny):
    model = tiny("glm5_next")
    with start(model, kv_cache_dtype="fp8") as llm:
        results = generate(llm, model.prompts(70, 3))
    rounding = load_reference(model.path)
    latent_norm = rounding.get_decoder().layers[1].self_attn.kv_a_layernorm
    latent_norm.register_forward_hook(lambda module, inputs, latent: latent.to(FP8).float())
    # A mean, since float32's noise can tip a single value over to the next FP8 number.
    assert statistics.mean(gap for result in results for gap in logprob_gaps(rounding, result)) < 1e-3


def test_block_fp8_equals_its_dequantized_weights(tiny, tmp_path):
    model = save_fp8(tiny("glm5_next"), tmp_path, "block", keep=("self_attn.q_proj", "self_attn.b_proj"))
    with start(model, tp=2) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21, 3)))


@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2, "dcp": 2}], ids=str)
def test_pools_that_rejected_drafts_finished_are_made_again(tmp_path, layout):
    pair = save_pair(tmp_path, "mtp", "glm5_next")
    with start(pair.target, speculative_config=pair.speculative_config | always_drafting(5), **layout) as llm:
        results = generate(llm, pair.target.prompts(37, 2), max_tokens=24)
        drafts, accepted = draft_counts(llm)
    assert_equal_to_reference(pair.target, results)
    assert 0 < accepted < drafts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deterministic": True}, "--deterministic does not support the KDA layers"),
        ({"enable_lora": True}, "LoRA does not support Glm5NextForConditionalGeneration"),
        ({"hf_overrides": {"index_kpool": 3}}, "would split the model's pools of 3 keys"),
        ({"hf_overrides": {"index_kpool": 8}}, "divide index_topk"),
        ({"hf_overrides": {"swiglu_limit": 7.0}}, "sets swiglu_limit"),
        ({"hf_overrides": {"index_kpool_always_select_tail": False}}, "sets index_kpool_always_select_tail"),
        ({"hf_overrides": {"indexer_types": ["full", "shared", "full"]}}, r"sets indexer_types\[1\]"),
    ],
    ids=str,
)
def test_what_is_not_computed_is_refused_by_name(tiny, settings, message):
    with pytest.raises(Refusal, match=message):
        resolve(Settings(model=str(tiny("glm5_next").path), **settings), "cpu")
