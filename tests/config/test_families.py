import pytest
from transformers import AutoConfig

from dist_engine.config.families import FAMILIES, describe
from dist_engine.config.options import parse_size

SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZES += ["num_local_experts", "num_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=lambda family: family.model_type)
def test_keys_that_a_config_leaves_out_take_transformers_defaults(family):
    whole = AutoConfig.for_model(family.model_type, num_experts_per_tok=2).to_dict()
    bare = {key: whole[key] for key in SIZES if key in whole} | {"model_type": family.model_type}
    ours, theirs = describe(bare), describe(whole)
    for spec in (ours, theirs):
        for key in ("rope_type", "rope_theta", "partial_rotary_factor"):
            spec.rope.scaling.pop(key, None)
    assert ours == theirs


def test_sizes_are_read_as_vllm_reads_them():
    assert list(map(parse_size, ["4096", "32k", "32K", "25.6k", "1M"])) == [4096, 32000, 32768, 25600, 2**20]
