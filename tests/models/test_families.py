import pytest

from tests.support.checkpoints import FAMILIES
from tests.support.engines import assert_equal_to_reference, generate, start

LAYOUTS = [
    {"tp": 1},
    {"tp": 2, "dp": 2},
    {"tp": 3},
    {"tp": 5},
    {"tp": 2, "dcp": 2},
    {"tp": 4, "dcp": 2, "interleave": 2},
    {"tp": 3, "dcp": 3, "interleave": 4},
    {"tp": 6, "dcp": 6},
]
EXPERT_PARALLEL = [{"tp": 3}, {"dp": 2}, {"dp": 3}, {"tp": 2, "dp": 2, "dcp": 2}, {"tp": 3, "dp": 3}]
MIXTURES = ["mixtral", "qwen3_moe", "granitemoe", "deepseek_v2", "deepseek_v3"]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def check_alone_and_mixed(model, **layout):
    with start(model, block_size=4, max_num_batched_tokens=32, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(21), prompt_logprobs=2))
        assert_equal_to_reference(model, generate(llm, model.prompts(1, 50, 7, 33, 2, seed=1)))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers_under_each_layout(tiny, family, layout):
    check_alone_and_mixed(tiny(family), **layout)


@pytest.mark.parametrize("layout", EXPERT_PARALLEL, ids=str)
@pytest.mark.parametrize("family", MIXTURES)
def test_experts_spread_over_all_ranks_equal_transformers(tiny, family, layout):
    check_alone_and_mixed(tiny(family), ep=True, **layout)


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
    ],
    ids=str,
)
def test_config_keys_act_as_in_transformers(tiny, family, changes):
    check_alone_and_mixed(tiny(family, **changes), tp=2, dcp=2)
