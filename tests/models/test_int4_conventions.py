"""What GPTQ's and AutoRound's configs say about their tensors. The reference runs on the dequantized weights."""

import pytest

from dist_engine.config.quantization_config import read_quantization
from dist_engine.errors import Refusal
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.four_bit import DOWN, FORMS, GPTQ, awq, by_layer, gptq, in_order, loaded, plain, save_4_bit

SYMMETRIC = GPTQ | {"group_size": 16, "sym": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 16, "data_type": "int", "sym": True}

eights = plain(gptq, group=16, symmetric=True, version=2)  # which version 1 would read as 9
asymmetric = plain(gptq, group=16)


def without_zeros(weight, name):
    tensors, meant = eights(weight, name)
    del tensors["qzeros"]
    return tensors, meant


def in_16_bits(weight, name):
    return {"weight": weight}, weight


# The family, the packer and the config.
CASES = {
    "zero points saved as 8": ("qwen3_moe", eights, SYMMETRIC),
    "no zero points": ("qwen3_moe", without_zeros, SYMMETRIC),
    "activation order": (
        "llama",
        in_order(lambda weight, seed: gptq(weight, 16, symmetric=True, seed=seed, version=2)),
        SYMMETRIC | {"desc_act": True},
    ),
    "a symmetric dynamic entry": (
        "mixtral",
        by_layer(DOWN, eights, asymmetric),
        SYMMETRIC | {"sym": False, "dynamic": {f"+:{DOWN}": {"sym": True}}},
    ),
    "an asymmetric dynamic entry for a fused layer": (
        "phi3",
        by_layer("qkv_proj", asymmetric, eights),
        SYMMETRIC | {"dynamic": {"+:.*qkv_proj": {"sym": False}}},
    ),
    "AutoRound as GPTQ": (
        "qwen3_moe",
        by_layer("o_proj", in_16_bits, by_layer("0.mlp.up_proj", plain(gptq, group=32), eights)),
        AUTO_ROUND
        | {"packing_format": "auto_round:auto_gptq", "block_name_to_quantize": "model.layers"}
        | {"extra_config": {r".*\.o_proj": {"bits": 16}, "0.mlp.up_proj": {"group_size": 32, "sym": False}}},
    ),
    "AutoRound as AWQ": (
        "llama",
        plain(awq, group=16),
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "sym": False},
    ),
    "AutoRound's own packing": (
        "llama",
        plain(gptq, group=16, version=2),
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False},
    ),
}


@pytest.fixture
def save(tiny, tmp_path, monkeypatch):
    def saved(case):
        family, pack, config = CASES[case]
        monkeypatch.setitem(FORMS, case, (pack, config, 8))
        return save_4_bit(tiny(family), tmp_path, case)

    return saved


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_is_read_as_its_config_says(save, case):
    model = save(case)
    with start(model, tp=2) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(9), max_tokens=2))


def test_plan_counts_the_layers_that_auto_round_leaves_in_16_bits(save):
    model, planned = loaded(save("AutoRound as GPTQ").path, quantization="inc")
    assert planned == model.context.weights.bytes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bits": 2}, "2 bits"),
        ({"extra_config": {"lm_head": {"bits": 8}}}, "8 bits"),
        ({"data_type": "mx_fp"}, "mx_fp"),
        ({"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        ({"rotation_config": {"hadamard_type": "random"}}, "rotation_config"),
    ],
)
def test_auto_rounds_other_schemes_are_refused_by_name(changes, cause):
    with pytest.raises(Refusal, match=f"'auto-round' .*{cause}"):
        read_quantization(AUTO_ROUND | changes)
