import json
import os
from pathlib import Path

import msgspec
import pytest

from dist_engine import LLM
from dist_engine.cache.spec import cache_groups
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from tests.support.launch import read

LLAMA = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 12, "num_attention_heads": 6, "vocab_size": 64}
LLAMA |= {"hidden_size": 48, "intermediate_size": 64, "max_position_embeddings": 4096}
HYBRID = LLAMA | {"architectures": ["Qwen3_5ForCausalLM"], "num_key_value_heads": 2}
EAGLE = LLAMA | {"num_hidden_layers": 1, "draft_vocab_size": 32, "max_position_embeddings": 128}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
MODELS = {
    "llama": LLAMA,
    "hybrid": HYBRID | {"mtp_num_hidden_layers": 1},
    "hybrid-alone": HYBRID,
    "small": LLAMA | {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32},
    "other-ids": LLAMA | {"vocab_size": 65},
    "short": LLAMA | {"max_position_embeddings": 128},
    "long-rope": LLAMA | {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 64},
    "eagle": EAGLE,
    "narrow-eagle": EAGLE | {"hidden_size": 24},
    "deep-eagle": EAGLE | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 17]}},
    "by-outputs": EAGLE | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 11]}},
    "by-inputs": EAGLE | {"eagle_aux_hidden_state_layer_ids": [1, 5, 12]},
    "odd-eagle": EAGLE | {"eagle_config": {"use_last_layernorm": False}},
    "speculator": {"architectures": ["Eagle3Speculator"], "transformer_layer_config": EAGLE, "draft_vocab_size": 32}
    | {"speculators_config": {"proposal_methods": [{"speculative_tokens": 5}]}},
}


def kv_groups(model):
    return [group for group in cache_groups(model) if group.spec.name == "kv"]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in MODELS.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))


def resolved(line):
    return resolve(read(line), "cpu")


@pytest.mark.parametrize(
    "flags",
    [
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'""",
        """-sc '{"model": "[ngram]", "prompt_lookup_min": 3, "method": null}' --spec-tokens 4""",
        "--speculative_config.method=ngram -sc.num_speculative_tokens 4 -sc.prompt-lookup-max 3",
        "--spec-method ngram --spec-tokens 4 -sc.prompt_lookup_min 3",
        "--config launch.yaml",
    ],
)
def test_every_spelling_of_vllms_gives_the_same_speculation(flags):
    Path("launch.yaml").write_text("speculative-config:\n  method: ngram\n  prompt_lookup_max: 3\nspec_tokens: 4\n")
    found = resolved(f"llama {flags}").speculation
    assert (found.method, found.num_tokens, found.lookup_min, found.lookup_max, found.model) == ("ngram", 4, 3, 3, None)


@pytest.mark.parametrize(
    ("line", "method", "tokens", "features", "groups"),
    [
        ("hybrid --spec-method qwen3_next_mtp", "mtp", 1, (12,), [(3, 7, 11, 12)]),
        ("llama --spec-model eagle --spec-tokens 2", "eagle3", 2, (2, 6, 9), [tuple(range(13))]),
        ("llama --spec-model by-outputs --spec-tokens 2", "eagle3", 2, (2, 6, 12), [tuple(range(13))]),
        ("llama --spec-model by-inputs --spec-tokens 2", "eagle3", 2, (1, 5, 12), [tuple(range(13))]),
        ("llama --spec-model speculator", "eagle3", 5, (2, 6, 9), [tuple(range(13))]),
        ("llama --spec-model small --spec-tokens 3", "draft_model", 3, (), [tuple(range(12)), (12, 13)]),
    ],
)
def test_a_drafters_layers_follow_its_targets_in_the_cache(line, method, tokens, features, groups):
    config = resolved(line)
    assert (config.speculation.method, config.speculation.num_tokens) == (method, tokens)
    assert config.model.feature_layers == features
    assert [group.layers for group in kv_groups(config.model)] == groups
    assert kv_groups(config.speculation.model) == kv_groups(config.model)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=EngineConfig) == config


def test_a_key_that_changes_no_result_is_accepted_with_a_note():
    config = resolved("llama -tp 2 --spec-model small --spec-tokens 3 -sc.draft_tensor_parallel_size 1")
    (note,) = config.notes
    assert "draft_tensor_parallel_size changes nothing here: the drafter is split like its target" in note


def test_lengths_by_batch_size_are_capped_by_the_longest_draft():
    config = resolved(
        "hybrid --spec-method mtp --spec-tokens 3 -sc.num_speculative_tokens_per_batch_size [[9,99,0],[1,8,5]]"
    )
    assert config.speculation.fixed_lengths == ((1, 8, 3), (9, 99, 0))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("llama -sc {}", "needs a method or a model"),
        ("llama -sc [1]", "--speculative-config cannot be"),
        ("llama --spec-method medusa", "'medusa' is not supported. Use one of: mtp, eagle3, draft_model, ngram"),
        ("llama --spec-method eagle3", "needs a model for the method eagle3"),
        ("llama --spec-method ngram -sc.method mtp", "--spec-method ngram conflicts with .*method mtp"),
        ("llama -sc.num_speculative_token 3", "num_speculative_token is not supported. Did you mean num_spec"),
        ("llama -sc.parallel_drafting true", "parallel_drafting is not supported"),
        ("llama -sc.method ngram -sc.num_speculative_tokens 0", ">= 1.*num_speculative_tokens"),
        ("llama --spec-method ngram", "needs num_speculative_tokens"),
        ("llama --spec-method ngram --spec-model small", "ngram drafts from a request's own tokens"),
        ("llama -sc.method ngram -sc.prompt_lookup_min 4 -sc.prompt_lookup_max 3", "min 4 is more than .*max 3"),
        ("hybrid -sc.method mtp -sc.num_speculative_tokens_per_batch_size [[1,4,1],[4,8,1]]", "from 4 to 8"),
        ("llama --spec-method mtp", "mtp needs the MTP layer of .* this is a LlamaForCausalLM"),
        ("hybrid-alone --spec-method mtp", "mtp_num_hidden_layers counts none"),
        ("hybrid --spec-method mtp --spec-model small", "mtp reads the target's own checkpoint"),
        ("llama --spec-model ./absent", "The drafter './absent' cannot be used. Model './absent' is not a folder"),
        ("llama --spec-model other-ids", "vocabulary of 65 ids, and its target one of 64"),
        ("llama --spec-model small -tp 3", "has 2 query heads, too few for --tensor-parallel-size 3"),
        ("llama --spec-model hybrid", "is a hybrid"),
        ("llama --spec-model short", "context of 128 tokens, and requests can have 4096. Use --max-model-len 128"),
        ("llama --spec-model long-rope", "LongRoPE"),
        ("llama --spec-model eagle --spec-method draft_model", "It is an EAGLE-3 head"),
        ("llama --spec-model small --spec-method eagle3", "not that of an EAGLE-3 head"),
        ("llama --spec-model narrow-eagle", "hidden size of 24, and its target one of 48"),
        ("llama --spec-model deep-eagle", r"layers \[2, 6, 18\], which must be .* among the target's 12"),
        ("llama --spec-model odd-eagle", "use_last_layernorm"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(line, said):
    with pytest.raises(Refusal, match=said):
        resolved(line)


def test_python_refuses_a_misfit_before_it_looks_for_weights():
    with pytest.raises(Refusal, match="vocabulary of 65 ids"):
        LLM("llama", speculative_config={"model": Path("other-ids"), "num_speculative_tokens": 2})


@pytest.mark.skipif("MODEL_CONFIG_DIR" not in os.environ, reason="needs published configs")
@pytest.mark.parametrize("name", ["Qwen--Qwen3.5-27B", "Qwen--Qwen3.5-35B-A3B", "deepseek-ai--DeepSeek-R1"])
def test_published_models_have_an_mtp_layer_with_full_attention(name):
    path = os.path.join(os.environ["MODEL_CONFIG_DIR"], name)
    model = resolve(Settings(model=path, spec_method="mtp"), "cpu").model
    (layer,) = model.draft_layers
    assert layer.recurrence is None and (layer.moe is not None) == model.is_moe
    assert cache_groups(model)[0].layers[-1] == model.num_layers
