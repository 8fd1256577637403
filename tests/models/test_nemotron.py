"""Nemotron's published forms, and what it refuses. test_families.py has it under each layout."""

import json

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.models.loader import build_model
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from tests.support.checkpoints import Tiny
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.four_bit import fp8, nvfp4
from tests.support.fp8 import load_reference, with_weights

WIDTHS = {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 64, "vocab_size": 304}
# The config as it is published: a pattern of layers, and no limit on the time step.
AS_PUBLISHED = {"layers_block_type": None, "hybrid_override_pattern": "ME*M-", "time_step_limit": [0.0, float("inf")]}


def save_with_modelopt(model, folder, algorithm_of):
    """`algorithm_of` names a module's format, or None."""
    meant = load_file(model.path / "model.safetensors")
    stored = {}
    layers = {}
    for name, weight in meant.items():
        module = name.removesuffix(".weight")
        algorithm = algorithm_of(module)
        if algorithm is None:
            stored[name] = weight
            continue
        layers[module] = {"quant_algo": algorithm}
        tensors, meant[name] = fp8(weight) if algorithm == "FP8" else nvfp4(weight, modelopt=True)
        stored |= {f"{module}.{ending}": tensor.contiguous() for ending, tensor in tensors.items()}
    stored["backbone.layers.2.mixer.k_proj.k_scale"] = torch.tensor(0.5)
    stored["backbone.layers.2.mixer.v_proj.v_scale"] = torch.tensor(0.25)
    path = with_weights(model.path, folder / "quantized", stored, **AS_PUBLISHED)
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    return Tiny(path, load_reference(with_weights(model.path, folder / "meant", meant)))


def in_fp8(module):
    return "FP8" if module.endswith("_proj") else None


def as_lightning(module):
    if module.endswith(("in_proj", "out_proj")):
        return "FP8"
    return "W4A16_NVFP4" if "experts" in module or module == "lm_head" else None


@pytest.mark.parametrize(("algorithm_of", "layout"), [(in_fp8, {"tp": 3}), (as_lightning, {"tp": 2, "ep": True})])
def test_modelopt_checkpoints_equal_their_dequantized_weights(tiny, tmp_path, algorithm_of, layout):
    model = save_with_modelopt(tiny("nemotron_h", **WIDTHS), tmp_path, algorithm_of)
    with start(model, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21, 3)))
    config = resolve(Settings(model=str(model.path)), "cpu")
    loaded, planned = (
        build_model(config, ParallelRank(0), Groups(), torch.device(device)).context.weights
        for device in ("cpu", "meta")
    )
    assert loaded.bytes == planned.bytes
    assert loaded.source.cache_scales("model.layers.2.mixer") == (0.5, 0.25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deterministic": True}, "--deterministic does not support the Mamba-2 layers"),
        ({"enable_lora": True}, "LoRA does not support NemotronHForCausalLM"),
        ({"pipeline_parallel_size": 4}, "a stage must begin with attention or a recurrence"),
        ({"hf_overrides": {"time_step_limit": [0.1, 9]}}, "sets time_step_limit"),
        ({"hf_overrides": {"mlp_hidden_act": "silu"}}, "sets mlp_hidden_act"),
        ({"hf_overrides": {"layers_block_type": ["mamba", "moe"]}}, "no layer full attention"),
        ({"hf_overrides": {"layers_block_type": ["mamba", "conv"]}}, "layer type 'conv'"),
        ({"hf_overrides": {"n_groups": 4}}, "a multiple of n_groups"),
    ],
    ids=str,
)
def test_what_is_not_computed_is_refused_by_name(tiny, settings, message):
    with pytest.raises(Refusal, match=message):
        resolve(Settings(model=str(tiny("nemotron_h").path), **settings), "cpu")
