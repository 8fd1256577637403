"""`plan` counts a rank's weights without allocating them."""

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.models.loader import build_model, weight_bytes
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank


@pytest.mark.parametrize("in_16_bits", [[], ["model.layers.1.mlp.experts.5.down_proj"]], ids=["alike", "one differs"])
def test_the_count_is_what_the_experts_allocate(tiny, in_16_bits):
    """A block of scales does not divide the hidden size, so the stacked experts need smaller ones."""
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_not_convert": in_16_bits}
    settings = Settings(
        model=str(tiny("deepseek_v3").path), load_format="dummy", hf_overrides={"quantization_config": fp8}
    )
    config = resolve(settings, "cpu")
    rank = ParallelRank.of(config, 0)
    allocated = build_model(config, rank, Groups(), torch.device("cpu")).context.weights.bytes
    assert weight_bytes(config, rank) == allocated
