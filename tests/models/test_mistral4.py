"""Mistral Small 4 as it is published. test_families.py has its text model under each layout."""

import pytest
from safetensors.torch import load_file

from dist_engine.config.families import describe
from dist_engine.errors import Refusal
from tests.support.checkpoints import Tiny
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.fp8 import MATRICES, load_reference, quantize, with_weights
from tests.support.images import ask, assert_equal_with_images, picture, save_vision

SIZES = {"model_type": "mistral4", "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 12288}
SIZES |= {"num_hidden_layers": 36, "num_attention_heads": 32}
SIZES |= {"n_routed_experts": 128, "num_experts_per_tok": 4, "moe_intermediate_size": 2048}


def test_yarn_scales_neither_the_scores_nor_rope():
    layer = describe(SIZES).layers[0]
    assert layer.rope.kind == "yarn" and layer.rope.scaling["attention_factor"] == 1
    assert layer.attention.scale == 128**-0.5


def test_groups_of_experts_are_refused():
    with pytest.raises(Refusal, match="sets n_group"):
        describe(SIZES | {"n_group": 4})


def test_it_takes_images_inside_mistral_3s_wrapper(tmp_path):
    model = save_vision(tmp_path, "mistral3", like="mistral4", model_type="mistral4")
    prompts = [(f"What is {model.mark}?", [picture(40, 24, 1)])]
    with start(model, tp=2) as llm:
        assert_equal_with_images(llm, model, prompts, ask(llm, prompts))


def test_fused_experts_with_one_fp8_scale_each_equal_their_dequantized_weights(tiny, tmp_path):
    model = tiny("mistral4")
    meant = dict(model.model.state_dict())
    stored = dict(meant)
    for name in filter(MATRICES.search, stored.copy()):
        stored[name], scales, meant[name] = quantize(meant[name], *meant[name].shape[-2:])
        is_fused = not name.endswith(".weight")
        stored[f"{name}_scale_inv"] = scales if is_fused else scales[0, 0]
        stored[f"{name}_activation_scale" if is_fused else name.replace("weight", "activation_scale")] = (
            scales.flatten() + 1
        )
    static = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    path = with_weights(model.path, tmp_path / "fp8", stored, quantization_config=static)
    assert load_file(path / "model.safetensors")["model.layers.1.mlp.experts.gate_up_proj_scale_inv"].shape == (
        12,
        1,
        1,
    )
    quantized = Tiny(path, load_reference(with_weights(model.path, tmp_path / "meant", meant)))
    with start(quantized, tp=2) as llm:
        assert_equal_to_reference(quantized, generate(llm, quantized.prompts(21, 3)))
