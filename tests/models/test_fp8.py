import copy
import json
import os
import statistics
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.errors import Refusal
from tests.support.checkpoints import Tiny
from tests.support.engines import assert_equal_to_reference, generate, logprob_gaps, start
from tests.support.fp8 import FP8, load_reference, save_fp8, with_weights

LAYOUTS = [{"tp": 1}, {"tp": 2, "dp": 2}, {"tp": 3}, {"tp": 5}, {"tp": 4, "dcp": 2}, {"tp": 6, "dcp": 6}]
EXPERT_PARALLEL = [{"tp": 3, "ep": True}, {"dp": 3, "ep": True}]
FORMS = ["block", "channel", "tensor"]
DENSE = ["qwen3", "phi3"]
FAMILIES = [*DENSE, "mixtral", "granitemoe", "deepseek_v3"]


def check(model, **settings):
    with start(model, block_size=4, max_num_batched_tokens=32, **settings) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(1, 50, 7), max_tokens=3))


def layouts_for(family, form):
    """Each layout meets each family and each form. With FULL_SWEEP=1, it meets each pair of them."""
    layouts = LAYOUTS if family in DENSE else LAYOUTS + EXPERT_PARALLEL
    if os.environ.get("FULL_SWEEP"):
        return layouts
    first = (FAMILIES.index(family) + FORMS.index(form)) % len(FORMS)
    return layouts[first :: len(FORMS)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_format_equals_transformers_on_the_dequantized_weights(tiny, tmp_path, family, form):
    model = save_fp8(tiny(family), tmp_path, form)
    for layout in layouts_for(family, form):
        check(model, **layout)


@pytest.mark.parametrize(
    ("family", "form", "layout"),
    [
        ("glm4_moe", "channel", {"tp": 3}),
        ("minimax_m2", "block", {"tp": 3, "ep": True}),
        ("mistral3", "tensor", {"tp": 2, "dcp": 2}),
        ("gemma3", "channel", {"tp": 2}),
        ("gemma4", "block", {"tp": 3}),
        ("gemma4_text", "channel", {"tp": 2}),
        ("granitemoehybrid", "channel", {"tp": 3}),
        ("gpt_oss", "block", {"tp": 3}),
        ("qwen3_5", "block", {"tp": 4, "dcp": 2}),
        ("qwen3_5_moe", "channel", {"tp": 1}),
        ("qwen3_next", "block", {"tp": 3}),
    ],
    ids=str,
)
def test_each_family_loads_in_fp8(tiny, tmp_path, family, form, layout):
    check(save_fp8(tiny(family), tmp_path, form, block=(16, 16)), **layout)


def test_qwen3_vls_experts_load_transposed_as_they_are_published(tiny, tmp_path):
    model = save_fp8(tiny("qwen3_vl_moe"), tmp_path, "block", block=(16, 16))
    for source, reference in ((model.path, model.model), (tiny("qwen3_vl_moe").path, tiny("qwen3_vl_moe").model)):
        saved = load_file(source / "model.safetensors")
        turned = {name: x.mT.contiguous() if ".experts." in name else x for name, x in saved.items()}
        shapes = {each["model.language_model.layers.0.mlp.experts.down_proj"].shape for each in (saved, turned)}
        assert shapes == {(7, 48, 32), (7, 32, 48)}
        check(Tiny(source, reference), tp=3)
        check(Tiny(with_weights(source, tmp_path / f"turned-{source.name}", turned), reference), tp=3)


def test_modelopts_fp8_is_found_in_its_own_file(tiny, tmp_path):
    model = save_fp8(tiny("llama"), tmp_path, "tensor")
    tensors = {name: x.squeeze() for name, x in load_file(model.path / "model.safetensors").items()}
    tensors["model.layers.0.mlp.up_proj.input_scale"] = torch.tensor(0.5)
    path = with_weights(model.path, tmp_path / "m", tensors, quantization_config=None)
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (path / "hf_quant_config.json").write_text(json.dumps(own))
    check(Tiny(path, model.model), tp=2)
    (path / "hf_quant_config.json").write_text(json.dumps(own).replace("FP8", "INT4_AWQ"))
    with pytest.raises(Refusal, match="INT4_AWQ is not supported"):
        start(path)


def test_layers_that_a_checkpoint_leaves_in_16_bits_stay_so(tiny, tmp_path):
    check(save_fp8(tiny("qwen2"), tmp_path, "block", keep=["layers.0.mlp.down", "layers.1.self_attn.k_proj"]), tp=2)


@pytest.mark.parametrize("layout", [{"tp": 1}, {"tp": 5}, {"dp": 2, "ep": True}], ids=str)
def test_conversion_while_loading_scales_whole_rows_under_any_layout(tiny, tmp_path, layout):
    model = tiny("qwen3_moe")
    check(Tiny(model.path, save_fp8(model, tmp_path, "channel").model), quantization="fp8", **layout)


def test_weights_stay_in_8_bits(tiny, tmp_path):
    from dist_engine.config.engine import resolve
    from dist_engine.config.settings import Settings
    from dist_engine.models.loader import weight_bytes
    from dist_engine.parallel.layout import ParallelRank

    model = tiny("llama", intermediate_size=4096)
    paths = (model.path, save_fp8(model, tmp_path, "block", block=(128, 128)).path)
    plain, quantized = (
        weight_bytes(resolve(Settings(model=str(x), dtype="bfloat16"), "cpu"), ParallelRank(0)) for x in paths
    )
    assert 0.5 < quantized / plain < 0.58


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC"])
def test_a_checkpoint_made_by_compressed_tensors_loads(tiny, tmp_path, scheme):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    source = tiny("llama")
    model, reference = copy.deepcopy(source.model), copy.deepcopy(source.model)
    groups = {"all": quantization.preset_name_to_scheme(scheme, ["Linear"])}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        low, high = layer.weight.view(layer.weight_scale.numel(), -1).aminmax(dim=1)
        scales, _ = calculate_qparams(low, high, layer.quantization_scheme.weights)
        layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert FP8 in {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()}
    for name, layer in layers.items():
        reference.get_submodule(name).weight.data = quantization.dequantize(
            layer.weight, layer.weight_scale, args=layer.quantization_scheme.weights
        )
    check(Tiny(tmp_path, reference), tp=2, skip_tokenizer_init=True)


def test_fused_experts_quantized_by_transformers_load(tiny, tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    source, config = tiny("qwen3_moe"), FineGrainedFP8Config(weight_block_size=(8, 8))
    quantizer, stored, reference = SimpleNamespace(quantization_config=config), {}, copy.deepcopy(source.model)
    for name, weight in reference.state_dict().items():
        parts = Fp8Quantize(quantizer).convert({name: [weight]}) if "_proj" in name else {name: weight.clone()}
        stored |= parts
        if len(parts) == 2:
            weight.copy_(Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32))
    assert stored["model.layers.1.mlp.experts.gate_up_proj"].dtype == FP8
    check(
        Tiny(with_weights(source.path, tmp_path / "m", stored, quantization_config=config.to_dict()), reference), tp=3
    )


def rounding_its_cache(path, key_scale, value_scale):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def rounded(x, scale):
        return (x / scale).clamp(-448, 448).to(FP8).float() * scale

    def attend(module, q, k, v, *arguments, **options):
        return sdpa_attention_forward(module, q, rounded(k, key_scale), rounded(v, value_scale), *arguments, **options)

    AttentionInterface.register("rounded", attend)
    model = load_reference(path)
    model.set_attn_implementation("rounded")
    return model


def test_a_layer_that_shares_a_cache_takes_its_owners_scales(tiny, tmp_path):
    model, tensors = tiny("gemma4_text"), load_file(tiny("gemma4_text").path / "model.safetensors")
    for layer in range(3):
        tensors |= {f"model.layers.{layer}.self_attn.{kind}_scale": torch.tensor([0.03]) for kind in "kv"}
    with start(with_weights(model.path, tmp_path / "m", tensors), kv_cache_dtype="fp8") as llm:
        results = generate(llm, model.prompts(3, 2))  # within the window, which that reference lacks
    assert mean_gap(rounding_its_cache(model.path, 0.03, 0.03), results) < 1e-3


def mean_gap(model, results):
    return statistics.mean(gap for result in results for gap in logprob_gaps(model, result))


@pytest.mark.parametrize("layout", [{"tp": 1}, {"tp": 4, "dcp": 2}], ids=str)
@pytest.mark.parametrize("scales", [None, (0.006, 0.011)], ids=str)
def test_an_fp8_cache_equals_transformers_with_its_keys_and_values_rounded(tiny, tmp_path, scales, layout):
    model, tensors = tiny("llama"), load_file(tiny("llama").path / "model.safetensors")
    for layer in range(2):
        for kind, scale in zip("kv", scales or (), strict=False):
            tensors[f"model.layers.{layer}.self_attn.{kind}_scale"] = torch.tensor([scale])
    with start(
        with_weights(model.path, tmp_path / "m", tensors), kv_cache_dtype="fp8", max_num_batched_tokens=32, **layout
    ) as llm:
        results = generate(llm, model.prompts(3, 70))
    # A mean, since float32's noise can tip a single value over to the next FP8 number.
    assert mean_gap(rounding_its_cache(model.path, *scales or (1, 1)), results) < 1e-3
    assert mean_gap(model.model, results) > 1e-2


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
def test_an_fp8_cache_holds_twice_the_tokens_and_shards_like_any_other(tiny, family):
    def run(**settings):
        with start(tiny(family), kv_cache_memory_bytes=1 << 20, tp=2, **settings) as llm:
            (result,) = generate(llm, tiny(family).prompts(60))
            return llm.status()["kv_cache_tokens"], result.outputs[0]

    (tokens, whole), (_, sharded) = run(kv_cache_dtype="fp8"), run(kv_cache_dtype="fp8", dcp=2)
    assert tokens >= 1.99 * run(dtype="bfloat16")[0]
    assert sharded.token_ids == whole.token_ids
    assert sharded.cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, config: tensors.pop("model.layers.1.mlp.up_proj.weight_scale_inv"), "up_proj.weight is FP8"),
        (lambda tensors, config: config.update(weight_block_size=[8, 8]), "no scales in the shape"),
        (lambda tensors, config: config.clear(), "F8_E4M3"),
        (lambda tensors, config: config.update(fmt="e5m2"), "'e5m2' is not supported"),
    ],
)
def test_a_damaged_fp8_checkpoint_is_refused_by_name(tiny, tmp_path, damage, cause):
    path = save_fp8(tiny("llama"), tmp_path, "block").path
    tensors, config = load_file(path / "model.safetensors"), json.loads((path / "config.json").read_text())
    damage(tensors, config["quantization_config"])
    with pytest.raises(Refusal, match=cause):
        start(with_weights(path, tmp_path / "damaged", tensors, **config))
