"""Config keys that transformers misreads or ignores. The reference is transformers, told the right value."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import Tiny, as_reference
from tests.support.engines import assert_equal_to_reference, generate, start

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
GROWTH = 0.1 * math.log(YARN["factor"])


def reloaded(model, **changes):
    reference = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32, **changes)
    return Tiny(model.path, as_reference(reference))


def check(model, **settings):
    with start(model, **settings) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(30), max_tokens=2))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "kimi_k25"])
def test_the_latent_norms_take_the_configs_epsilon(tiny, family):
    check(tiny(family, rms_norm_eps=0.1))


@pytest.mark.parametrize(
    ("given", "rope_factor"),
    [({"mscale": 0.5}, 1 + 0.5 * GROWTH), ({"mscale_all_dim": 1.0}, 1.0)],
    ids=["mscale", "mscale_all_dim"],
)
def test_each_of_deepseeks_yarn_scales_counts_without_the_other(tiny, given, rope_factor):
    model = reloaded(tiny("deepseek_v3"), rope_parameters=YARN | given | {"attention_factor": rope_factor})
    check(model, hf_overrides={"rope_parameters": YARN | given})


@pytest.mark.parametrize("overrides", [{"index_topk_freq": 4}, {"index_topk_pattern": "FFS"}], ids=str)
def test_an_override_makes_glm_5s_layers_share_picks_and_skips_their_indexers(tiny, overrides):
    saved = tiny("glm_moe_dsa", indexer_types=["full"] * 3)
    check(reloaded(saved, indexer_types=["full", "full", "shared"]), hf_overrides=overrides)
