"""Which of a folder's files are served: indexes, adapters and generation configs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.engine.generation_config import GenerationConfig
from dist_engine.errors import Refusal
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import assert_equal_to_reference, generate, start


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny().path, tmp_path / "model")


def config_of(folder, **settings):
    return resolve(Settings.of({"model": folder, **settings}), "cpu")


def write_index(folder, index):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def test_an_index_that_names_model_safetensors_and_another_file_is_followed(tmp_path):
    pair = save_pair(tmp_path, "mtp", "qwen3_5", "perfect")
    path = pair.target.path
    tensors = load_file(path / "model.safetensors")
    index = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(index.values()):
        save_file({name: x for name, x in tensors.items() if index[name] == file}, path / file)
    write_index(path, index)
    with start(path, speculative_config=pair.speculative_config | always_drafting(2)) as llm:
        assert_equal_to_reference(pair.target, generate(llm, pair.target.prompts(9), max_tokens=12))
        _, accepted = draft_counts(llm)
    assert accepted > 0


def test_of_two_copies_of_a_tensor_the_one_that_the_index_names_is_read(tiny, folder):
    tensors = load_file(folder / "model.safetensors")
    norm, head = "model.norm.weight", "lm_head.weight"
    save_file(tensors | {norm: torch.zeros_like(tensors[norm])}, folder / "model.safetensors")
    save_file({norm: tensors[norm], head: torch.zeros_like(tensors[head])}, folder / "patch.safetensors")
    write_index(folder, dict.fromkeys(tensors, "model.safetensors") | {norm: "patch.safetensors"})
    with start(folder) as llm:
        assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(9), max_tokens=2))


def test_an_index_that_is_left_from_an_earlier_save_is_ignored(folder):
    write_index(folder, {"lm_head.weight": "model-00001-of-00002.safetensors"})
    assert config_of(folder).files.weights("auto") == [folder / "model.safetensors"]


@pytest.mark.parametrize("base_model", [None, "/no/such/folder"])
def test_an_adapter_whose_base_model_cannot_be_found_is_refused_by_name(tmp_path, base_model):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base_model}))
    with pytest.raises(Refusal, match="PEFT adapter .* base.model"):
        config_of(tmp_path)


def test_a_drafter_with_an_adapter_is_refused(tiny, folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(Refusal, match="The drafter .* PEFT adapter"):
        config_of(tiny().path, spec_model=folder, spec_tokens=2)


def test_the_cache_can_be_given_the_models_own_16_bit_type_and_no_other(folder):
    prompts = [[1, 2, 3]]
    with start(folder, dtype="bfloat16") as llm:
        (wanted,) = generate(llm, prompts)
    with start(folder, dtype="bfloat16", kv_cache_dtype="bfloat16") as llm:
        (result,) = generate(llm, prompts)
    assert result.outputs[0].cumulative_logprob == wanted.outputs[0].cumulative_logprob
    with pytest.raises(Refusal, match="--kv-cache-dtype float16 is not the model's type, bfloat16"):
        config_of(folder, dtype="bfloat16", kv_cache_dtype="float16")


@pytest.mark.parametrize(
    ("overrides", "defaults", "end_tokens"),
    [
        ({}, {"temperature": 0.0}, {5}),
        ({"temperature": 0.7}, {"temperature": 0.7}, {5}),
        ({"do_sample": True, "frequency_penalty": 0.5}, {"temperature": 0.6, "frequency_penalty": 0.5}, {5}),
        ({"eos_token_id": [5, 6]}, {"temperature": 0.0}, {5, 6}),
    ],
    ids=str,
)
def test_every_override_of_the_generation_config_takes_effect(folder, overrides, defaults, end_tokens):
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6, "eos_token_id": 5}')
    config = config_of(folder, override_generation_config=overrides)
    assert GenerationConfig.of(config, tokenizer_eos=None) == GenerationConfig(defaults, frozenset(end_tokens))


def test_an_override_that_would_do_nothing_is_refused(folder):
    with pytest.raises(Refusal, match="cannot set num_beams"):
        GenerationConfig.of(config_of(folder, override_generation_config={"num_beams": 4}), tokenizer_eos=None)
