import copy

import pytest
from transformers import AutoConfig

from dist_engine.config.engine import resolve
from dist_engine.config.families import FAMILIES, describe
from dist_engine.config.families.common import MultimodalFamily
from dist_engine.config.options import parse_size
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZES += ["num_local_experts", "num_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"]
# By default Granite 4's layers are Mamba's, and Mistral 3's text model is one published size.
NOT_DEFAULT = {"granitemoehybrid": {"layer_types": ["attention"] * 32}, "mistral3": {"text_config": {}}}
NOT_DEFAULT["idefics3"] = {"text_config": {}}
# Qwen3.8-Flash-Next has by default no indexer and no n-grams.
QWEN4_EXP = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
QWEN4_EXP |= {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 7}
NOT_DEFAULT |= {"qwen4_exp_text": QWEN4_EXP, "qwen4_exp": {"text_config": QWEN4_EXP}}


def without_unread_rope_keys(model):
    for part in filter(None, (part for layer in model.layers for part in (layer, layer.indexer))):
        for unread in ("rope_type", "type", "max_position_embeddings"):
            part.rope.scaling.pop(unread, None)
    return model


def sizes_alone(config):
    return {key: config[key] for key in [*SIZES, "model_type"] if key in config}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=lambda family: family.model_type)
def test_keys_that_a_config_leaves_out_take_transformers_defaults(family):
    given = {"num_experts_per_tok": 2} | NOT_DEFAULT.get(family.model_type, {})
    whole = AutoConfig.for_model(family.model_type, **copy.deepcopy(given)).to_dict()
    bare = sizes_alone(whole) | given
    if isinstance(family, MultimodalFamily):
        text = sizes_alone(whole["text_config"]) | given.get("text_config", {})
        bare |= {"text_config": text, "tie_word_embeddings": whole["tie_word_embeddings"]}
    assert without_unread_rope_keys(describe(bare)) == without_unread_rope_keys(describe(whole))


def test_sizes_are_read_as_vllm_reads_them():
    assert list(map(parse_size, ["4096", "32k", "32K", "25.6k", "1M"])) == [4096, 32000, 32768, 25600, 2**20]


LLAMA = dict.fromkeys(SIZES[:3], 64) | {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TWO_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "saved",
    [{"rope_parameters": LINEAR | {"rope_theta": 1e6}}, {"rope_theta": 1e6, "rope_scaling": LINEAR}],
    ids=["new", "old"],
)
@pytest.mark.parametrize(
    ("overrides", "kind", "theta"),
    [
        ({"rope_scaling": YARN}, "yarn", 1e6),
        ({"rope_parameters": YARN}, "yarn", 1e6),
        ({"rope_parameters": YARN | {"rope_theta": 500.0}}, "yarn", 500),
        ({"rope_theta": 500.0}, "linear", 500),
        ({"rope_scaling": None}, "default", 1e6),
    ],
    ids=str,
)
def test_either_spelling_of_rope_overrides_either_and_theta_is_kept(saved, overrides, kind, theta):
    rope = describe(LLAMA | saved, overrides).layers[0].rope
    assert (rope.kind, rope.theta) == (kind, theta)


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_scaling": YARN}}], ids=str)
def test_an_override_reaches_the_text_model_of_a_multimodal_one(overrides):
    text = LLAMA | {"model_type": "qwen3_vl_text", "num_key_value_heads": 2}
    saved = {"model_type": "qwen3_vl", "dtype": "bfloat16", "text_config": text}
    model = describe(saved, overrides)
    assert (model.layers[0].rope.kind, model.hidden_size, model.dtype) == ("yarn", 64, "bfloat16")


@pytest.mark.parametrize(
    "saved",
    [
        {"model_type": "gemma3_text", "rope_scaling": LINEAR, "rope_local_base_freq": 500, "sliding_window_pattern": 3},
        {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 64},
        {"model_type": "gemma4_text", "num_global_key_value_heads": 1, "num_kv_shared_layers": 18},
    ],
    ids=str,
)
def test_googles_spelling_of_gemma_is_read_as_transformers_respells_it(saved):
    ours, theirs = describe(saved), describe(AutoConfig.for_model(**copy.deepcopy(saved)).to_dict())
    assert without_unread_rope_keys(ours) == without_unread_rope_keys(theirs)


def test_minimaxs_own_key_says_how_much_of_a_head_rotates():
    saved = LLAMA | TWO_EXPERTS | {"model_type": "minimax_m2", "num_key_value_heads": 2}
    assert describe(saved | {"rotary_dim": 64}) == describe(saved | {"partial_rotary_factor": 0.5}) != describe(saved)


def test_a_context_that_needs_dual_chunk_attention_is_not_offered():
    saved = LLAMA | {"model_type": "qwen2", "num_key_value_heads": 2, "max_position_embeddings": 1010000}
    dual_chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    assert describe(saved | {"dual_chunk_attention_config": dual_chunks}).max_len == 262144


def test_an_override_wins_under_another_name_of_its_key():
    assert describe(LLAMA | {"dtype": "bfloat16"}, {"torch_dtype": "float16"}).dtype == "float16"


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8}, "layer_types"),
        ({"model_type": "qwen3", "num_key_value_heads": 2, "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba"]}, "Layer 1 .* Mamba"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5, **TWO_EXPERTS}, "swiglu_limit"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "minimax_m2", "attn_type_list": [1, 0], **TWO_EXPERTS}, "attn_type_list"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0, **TWO_EXPERTS}, "swiglu_alpha"),
        ({"model_type": "mistral", "num_key_value_heads": 2, "llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"rope_parameters": {"rope_dim": 8}}, "rope_dim"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"rope_scaling": {"factor": 4.0}}, "rope_type"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
    ],
    ids=str,
)
def test_a_key_that_changes_the_model_and_is_not_obeyed_is_refused(changes, key):
    with pytest.raises(Refusal, match=key):
        describe(LLAMA | changes)


@pytest.mark.parametrize(("wrapper", "text"), [("mistral3", "mistral5"), ("gemma4", "gemma5_text")])
def test_an_unknown_text_model_in_a_known_wrapper_is_refused_by_its_name(wrapper, text):
    saved = {"model_type": wrapper, "text_config": LLAMA | {"model_type": text, "num_key_value_heads": 2}}
    with pytest.raises(Refusal, match=f"text model '{text}' is not supported"):
        describe(saved)


def test_an_unknown_architecture_comes_first_and_hides_no_problem_of_the_layout(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Unheard"]}')
    with pytest.raises(Refusal, match="(?s)^Architecture Unheard.*Supported .*GptOssForCausalLM.*does not divide"):
        resolve(Settings(model=str(tmp_path), tensor_parallel_size=3, decode_context_parallel_size=2), "cpu")
