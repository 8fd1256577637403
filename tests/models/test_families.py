import os
from itertools import chain, cycle

import pytest

from tests.support.checkpoints import FAMILIES
from tests.support.engines import assert_equal_to_reference, generate, start

LAYOUTS = [{"tp": 1}, {"tp": 2, "dp": 2}, {"tp": 3}, {"tp": 5}]
DCP_LAYOUTS = [
    {"tp": 2, "dcp": 2},
    {"tp": 4, "dcp": 2, "interleave": 2},
    {"tp": 3, "dcp": 3, "interleave": 4},
    {"tp": 6, "dcp": 6},
]
STAGED_LAYOUTS = [{"pp": 2}, {"pp": 2, "tp": 2, "dcp": 2}, {"pp": 2, "tp": 3}, {"pp": 2, "dp": 2}]
EXPERT_PARALLEL = [{"tp": 3}, {"dp": 2}, {"dp": 3}, {"tp": 2, "dp": 2, "dcp": 2}, {"tp": 3, "dp": 3}]
EXPERT_PARALLEL += [{"pp": 2, "dp": 2}]
MIXTURES = [family for family, keys in FAMILIES.items() if {"num_experts_per_tok", "top_k_experts"} & keys.keys()]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def ranks(layout):
    return layout.get("tp", 1) * layout.get("pp", 1) * layout.get("dp", 1)


def pairs(families, *kinds_of_layout):
    """Each family with one layout of each kind, taken in turn. FULL_SWEEP=1 gives each family every layout."""
    if os.environ.get("FULL_SWEEP"):
        return [(family, layout) for family in families for layouts in kinds_of_layout for layout in layouts]
    # Many ranks are slow on few cores, so after one round only the smaller layouts come again.
    turns = [chain(layouts, cycle(each for each in layouts if ranks(each) <= 4)) for layouts in kinds_of_layout]
    return [(family, next(turn)) for family in reversed(families) for turn in turns]


def check_cold_cached_and_preempted(model, **layout):
    """Prompts are chunked by the step's 32 tokens, and the cache holds little more than one request of 96."""
    small = {"max_model_len": 96, "num_gpu_blocks_override": 24 // layout.get("dcp", 1) + 1}
    (first, tail, *short), replicas = model.prompts(50, 9, 1, 7), layout.get("dp", 1)
    with start(model, block_size=4, max_num_batched_tokens=32, scheduling_policy="priority", **small, **layout) as llm:
        (cold,) = generate(llm, [first], prompt_logprobs=2, max_tokens=2)
        # The short prompts would otherwise go first, and evict the prefix from a cache of so few slabs.
        cached, *others = generate(llm, [first + tail, *short], priority=[-1, 0, 0], max_tokens=3)
        for length in (4, 16, 64):  # how soon requests outgrow the cache depends on the model and the layout
            crowd = generate(llm, model.prompts(*[22] * 4 * replicas, *[3] * 4 * replicas), max_tokens=length)
            if preemptions := sum(replica["preemptions"] for replica in llm.status()["replicas"]):
                break
    assert_equal_to_reference(model, [cold, cached, *others, *crowd])
    assert cached.num_cached_tokens > 0 and preemptions > 0


@pytest.mark.parametrize(("family", "layout"), pairs(FAMILIES, LAYOUTS, DCP_LAYOUTS, STAGED_LAYOUTS), ids=str)
def test_each_family_equals_transformers_under_each_layout(tiny, family, layout):
    check_cold_cached_and_preempted(tiny(family), **layout)


@pytest.mark.parametrize(("family", "layout"), pairs(MIXTURES, EXPERT_PARALLEL), ids=str)
def test_experts_spread_over_all_ranks_equal_transformers(tiny, family, layout):
    check_cold_cached_and_preempted(tiny(family), ep=True, **layout)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 12}),
        ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"hidden_act": "relu"}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.4, "beta_fast": 8, "truncate": False}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9}),
        ("phi3", {"sliding_window": 11, "partial_rotary_factor": 0.5}),
        ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 16, "attention_bias": True, "mlp_bias": True}),
        ("deepseek_v2", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.6}}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
        ("glm4_moe", {"use_qk_norm": False, "n_routed_experts": 6, "n_group": 3, "topk_group": 2}),
        ("granitemoehybrid", {"num_local_experts": 4, "position_embedding_type": "nope", "attention_bias": True}),
        ("nemotron_h", {"moe_latent_size": None, "n_routed_experts": 6, "n_group": 3, "topk_group": 2, "n_groups": 1}),
        ("nemotron_h", {"layers_block_type": ["linear_attention", "full_attention"], "layer_norm_epsilon": 0.1}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 3, "attention_bias": True}),
    ],
    ids=str,
)
def test_config_keys_act_as_in_transformers(tiny, family, changes):
    model = tiny(family, **changes)
    with start(model, block_size=4, max_num_batched_tokens=32, tp=2, dcp=2) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21), prompt_logprobs=2))
        assert_equal_to_reference(model, generate(llm, model.prompts(1, 50, 7, 33, 2, seed=1)))
