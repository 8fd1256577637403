"""Checkpoints as people really save them."""

import json
import os
import re
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dist_engine.errors import Refusal
from tests.support.checkpoints import Tiny, auto_class, reference_logprobs
from tests.support.engines import assert_equal_to_reference, generate, logprob_gaps, start, tokens_of
from tests.support.fp8 import load_reference, with_weights
from tests.support.processes import pids_of

YARN = {"factor": 4.0, "original_max_position_embeddings": 128}


def tensors_of(model):
    return load_file(model.path / "model.safetensors")


def check(path, reference, **settings):
    with start(path, **{"tp": 2} | settings) as llm:
        assert_equal_to_reference(Tiny(path, reference), generate(llm, [list(range(3, 40))]))


@pytest.mark.parametrize("kind_key", ["type", "rope_type"])
@pytest.mark.parametrize("where", ["rope_scaling", "rope_parameters", "hf_overrides"])
def test_rope_settings_are_found_wherever_they_stand(tiny, tmp_path, where, kind_key):
    source = tiny("qwen2", rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **YARN})
    old = {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {kind_key: "yarn", **YARN}}
    new = {"rope_parameters": {kind_key: "yarn", "rope_theta": 500.0, **YARN}}
    config = {"rope_scaling": old, "rope_parameters": new, "hf_overrides": {"rope_parameters": {}}}[where]
    path = with_weights(source.path, tmp_path / "m", tensors_of(source), **config)
    check(path, source.model, hf_overrides=old if where == "hf_overrides" else None)


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_embeddings_with_and_without_a_stored_head(tiny, tmp_path, head):
    source = tiny(tie_word_embeddings=True)
    tensors = tensors_of(source)
    if head != "absent":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(int(head == "different"), 0).clone()
    path = with_weights(source.path, tmp_path / "m", tensors)
    check(path, load_reference(path))


def test_shards_load_beside_stray_files(tiny, tmp_path):
    tiny().model.save_pretrained(tmp_path, max_shard_size="40KB")
    save_file({"other": torch.ones(3)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "training_args.bin").write_bytes(b"not tensors")
    check(tmp_path, tiny().model, tokenizer=tiny().path)
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(Refusal, match="lacks model-00002"):
        start(tmp_path, tokenizer=tiny().path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bin_weights_load_and_run_no_code(tiny, tmp_path):
    path = shutil.copytree(tiny().path, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tensors_of(tiny()), path / "pytorch_model.bin")
    check(path, tiny().model)
    torch.save({"x": MakesAFolder(tmp_path / "ran")}, path / "pytorch_model.bin")
    with pytest.raises(Refusal, match="pytorch_model.bin cannot be read"):
        start(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "deepseek_v3", "minimax_m2", "glm4_moe"])
def test_experts_stored_fused_load_like_those_stored_one_by_one(tiny, tmp_path, family):
    fused = {name: tensor.clone() for name, tensor in tiny(family).model.state_dict().items()}
    assert any(tensor.ndim == 3 for tensor in fused.values())
    path = with_weights(tiny(family).path, tmp_path / "m", fused)
    check(path, tiny(family).model)
    check(path, tiny(family).model, ep=True)


@pytest.mark.parametrize("family", ["gemma3", "kimi_k25"])
@pytest.mark.parametrize(
    ("body", "head"), [("model.language_model.", "lm_head."), ("language_model.model.", "language_model.lm_head.")]
)
def test_a_text_model_loads_under_either_name_beside_a_tower_and_a_draft_head(
    tiny, tmp_path, caplog, family, body, head
):
    caplog.set_level("INFO", "dist_engine")
    tensors = {"mtp.fc.weight": torch.ones(3)}
    for name, tensor in tiny(family).model.state_dict().items():
        tensors[name.replace("model.language_model.", body).replace("lm_head.", head)] = tensor.clone()
    check(with_weights(tiny(family).path, tmp_path / "m", tensors), tiny(family).model)
    assert caplog.text.count("serves text only, since the checkpoint has no preprocessor_config.json") == 1


def test_a_template_that_adds_the_start_token_gets_no_second_one(tiny, tmp_path):
    from tokenizers import Tokenizer, processors

    path = shutil.copytree(tiny().path, tmp_path / "m")
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<end> $A", special_tokens=[("<end>", 256)])
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "chat_template.jinja").write_text("<end>{{ messages[0].content }}")
    with start(path) as llm:
        results = llm.chat([{"role": "user", "content": "g"}], use_tqdm=False) + llm.generate("g", use_tqdm=False)
    assert [result.prompt_token_ids for result in results] == [[256, 70]] * 2


def test_a_checkpoints_own_code_runs_only_when_trusted(tiny, tmp_path):
    path, mark = shutil.copytree(tiny().path, tmp_path / "m"), tmp_path / "ran"
    (path / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(mark)!r}, 'w')\n"
        "class Own(PreTrainedTokenizerFast): ..."
    )
    config = json.loads((path / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(Refusal, match="--trust-remote-code"):
        start(path)
    assert not mark.exists()
    start(path, trust_remote_code=True).close()
    assert mark.exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["LlavaForConditionalGeneration"]}, "LlavaForConditionalGeneration"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        (
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "config_groups": {"a": {"weights": {"num_bits": 4}}},
                }
            },
            "int4",
        ),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"intermediate_size": 64}, "has shape"),
        ({"hidden_size": "wide"}, "cannot be used"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_unknown_or_missing_is_refused_by_name(tiny, config, cause):
    with pytest.raises(Refusal, match=cause):
        start(tiny(), hf_overrides=config)


def test_a_file_that_is_cut_off_is_refused(tiny, tmp_path):
    path = shutil.copytree(tiny().path, tmp_path / "m")
    os.truncate(path / "model.safetensors", 50_000)
    with pytest.raises(Refusal, match="model.safetensors cannot be read"):
        start(path)


def test_dummy_weights_need_only_a_config_and_agree_between_replicas(tiny, tmp_path):
    shutil.copy(tiny().path / "config.json", tmp_path)
    with start(tmp_path, load_format="dummy", skip_tokenizer_init=True, dp=2) as llm:
        first, second = tokens_of(generate(llm, [[1, 2], [1, 2]]))
    assert first == second


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_text", "gpt_oss", "minimax_m2"])
def test_bfloat16_on_the_cpu_is_as_close_to_float32_as_in_transformers(tiny, family):
    """The hidden size is one that the C kernels take."""
    model = tiny(family, hidden_size=96, initializer_range=0.05)
    with start(model, dtype="bfloat16") as llm:
        results = generate(llm, model.prompts(3, 12, 30, 7), max_tokens=16)
    narrow = auto_class(family).from_pretrained(model.path, dtype=torch.bfloat16)
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    theirs = torch.cat([reference_logprobs(narrow, x) - reference_logprobs(model.model, x) for x in texts]).abs().mean()
    assert statistics.mean(gap for result in results for gap in logprob_gaps(model.model, result)) < 1.5 * theirs


@pytest.mark.slow
def test_a_rank_takes_little_more_memory_than_its_share_while_loading(tmp_path):
    """The file is 5 GiB of zeros that take no disk. A rank that held all of it would break the bound."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(vocab_size=160_000, hidden_size=4096, intermediate_size=16384, num_hidden_layers=5)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    header, size = {}, 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [size, size := size + 2 * tensor.numel()],
        }
    text = json.dumps(header).encode().ljust(1 << 16)
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(tmp_path / "model.safetensors", 8 + len(text) + size)
    with start(tmp_path, tp=2, dtype="bfloat16", skip_tokenizer_init=True, distributed_executor_backend="mp") as llm:
        peaks = [
            re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1] for pid in pids_of(llm.status())
        ]
    assert all(size / 2 < int(peak) * 1024 < size / 2 + 2**31 for peak in peaks), (size, peaks)


def test_a_mistral_config_with_layer_types_is_read_as_transformers_reads_it(tiny, tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    path = with_weights(
        tiny("mistral").path, tmp_path / "m", tensors_of(tiny("mistral")), layer_types=kinds, head_dim=8
    )
    check(path, load_reference(path))
