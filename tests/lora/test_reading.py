"""What an adapter's files can hold, and what is refused."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.config.engine import resolve
from dist_engine.config.files import ModelFiles
from dist_engine.config.settings import Settings
from dist_engine.errors import InvalidRequest, Refusal
from dist_engine.lora.request import LoRARequest
from dist_engine.models.adapter_reader import AdapterReader
from tests.support.adapters import Tuned, altered, assert_mix_equals_peft, generate_with, save_adapter
from tests.support.engines import assert_equal_to_reference, start
from tests.support.fp8 import load_reference, with_weights

QUERY_B = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return save_adapter(tiny(), tmp_path_factory.mktemp("adapter"), target_modules=["q_proj", "up_proj", "lm_head"])


def read(base, adapter, **settings):
    config = resolve(Settings(model=str(base.path), enable_lora=True, **settings), "cpu")
    return AdapterReader(config).read(ModelFiles(str(adapter.path)))


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()}


def changed(key, change):
    return lambda tensors: tensors | {key: change(tensors[key]).contiguous()}


def without(wanted):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if wanted not in key}


FAULTS = {
    "layers.2.* matches no layer": {"tensors": renamed("layers.1.", "layers.2.")},
    "decoder.layers.* matches no layer": {"tensors": renamed("model.layers.", "model.decoder.layers.")},
    r"weight of \[40, 48\]": {"tensors": changed(QUERY_B, lambda b: b[:40])},
    "not finite": {"tensors": changed(QUERY_B, lambda b: b / 0)},
    "only one of lora_A and lora_B": {"tensors": without(QUERY_B)},
    "no LoRA matrices": {"tensors": without("lora_")},
    "replaces the whole of 'lm_head'": {"tensors": changed("base_model.model.lm_head.base_layer.weight", torch.neg)},
    "model.norm.weight' is no LoRA matrix.*modules_to_save": {
        "tensors": lambda tensors: tensors | {"base_model.model.model.norm.weight": torch.ones(48)},
        "modules_to_save": ["norm"],
    },
    "rank 8, but the matrices": {"r": 8},
    "two sets of matrices": {
        "tensors": lambda tensors: renamed("model.layers", "language_model.layers")(copy.deepcopy(tensors)) | tensors
    },
    "DoRA": {"use_dora": True},
    "activated LoRA": {"alora_invocation_tokens": [1]},
    "pissa": {"init_lora_weights": "pissa_niter_4"},
    "LOHA": {"peft_type": "LOHA"},
    "is not valid": {"alpha_pattern": {"(": 1}},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_be_applied_is_refused_by_name(tiny, adapter, tmp_path, cause):
    with pytest.raises(Refusal, match=cause):
        read(tiny(), altered(adapter, tmp_path / "altered", **FAULTS[cause]))


def test_an_adapter_must_fit_the_slots(tiny, adapter):
    with pytest.raises(Refusal, match="(?s)has rank 4.*--max-lora-rank"):
        read(tiny(), adapter, max_lora_rank=2)
    with pytest.raises(Refusal, match="up_proj' matches no layer .* --lora-target-modules"):
        read(tiny(), adapter, lora_target_modules=("qkv_proj", "lm_head"))


@pytest.mark.parametrize("layout", [{"data_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_eplb": True}])
def test_experts_that_leave_their_replica_or_move_take_no_adapter(tiny, tmp_path, layout):
    base = tiny("mixtral")
    with pytest.raises(Refusal, match="changes routed experts, and --enable-e"):
        read(base, save_adapter(base, tmp_path), enable_expert_parallel=True, **layout)


def test_a_vision_towers_matrices_are_accepted_only_while_they_are_zero(tiny, tmp_path):
    base = tiny("qwen3_vl")
    trained = save_adapter(base, tmp_path / "trained")
    with pytest.raises(Refusal, match="visual.* towers"):
        read(base, trained)

    def zeroed(tensors):
        return {key: tensor * ("visual" not in key or "lora_A" in key) for key, tensor in tensors.items()}

    text_only = altered(trained, tmp_path / "text only", without("visual"))
    assert read(base, altered(trained, tmp_path / "zero", zeroed)) == read(base, text_only)


def test_the_digest_goes_by_what_an_adapter_computes(tiny, adapter, tmp_path):
    pickled = Tuned(shutil.copytree(adapter.path, tmp_path / "pickled"), adapter.model)
    torch.save(load_file(pickled.path / "adapter_model.safetensors"), pickled.path / "adapter_model.bin")
    (pickled.path / "adapter_model.safetensors").unlink()
    digest = read(tiny(), adapter).digest
    assert read(tiny(), pickled).digest == digest
    assert read(tiny(), altered(adapter, tmp_path / "scaled", lora_alpha=7)).digest != digest


def test_experts_that_are_each_a_module_equal_their_merged_weights(tiny, tmp_path):
    """As PEFT wrote them before transformers 5, so the reference is transformers on W + B @ A."""
    base = tiny("mixtral")
    weights = load_file(base.path / "model.safetensors")
    tensors = {}
    torch.manual_seed(0)
    for name, weight in weights.items():
        if ".experts." in name and ".experts.2.w3" not in name:
            a = torch.randn(4, weight.shape[1]) / 10
            b = torch.randn(len(weight), 4) / 10
            weight += 1.5 * b @ a
            module = "base_model.model." + name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    assert len(tensors) == 2 * 2 * 14
    merged = load_reference(with_weights(base.path, tmp_path / "merged", weights))
    template = save_adapter(base, tmp_path / "template", target_modules=["q_proj"])
    folder = altered(template, tmp_path / "experts", lambda _: tensors).path
    with start(base, enable_lora=True, tp=2) as llm:
        assert_mix_equals_peft(llm, base, [Tuned(folder, merged)])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_modules": ["a=b"]}, "needs --enable-lora"),
        ({"enable_lora": True, "lora_modules": ["a"]}, "NAME=PATH"),
        ({"enable_lora": True, "lora_modules": ["a=b", "a=c"]}, "two adapters named 'a'"),
        ({"enable_lora": True, "lora_modules": ["a=/no/such/folder"]}, "/no/such/folder"),
        ({"enable_lora": True, "max_loras": 3, "max_cpu_loras": 2}, "--max-cpu-loras 2 is less"),
    ],
)
def test_start_up_refuses_wrong_flags(tiny, settings, cause):
    with pytest.raises(Refusal, match=cause):
        start(tiny(), **settings)


def test_python_reads_an_adapter_once_unless_told_to_load_it_in_place(tiny, adapter, tmp_path):
    base = tiny()
    first = save_adapter(base, tmp_path / "adapter", 1)
    prompts = base.prompts(40)
    with start(base, enable_lora=True) as llm:
        generate_with(llm, prompts, [first])
        second = save_adapter(base, tmp_path / "adapter", 2)
        assert_equal_to_reference(first, generate_with(llm, prompts, [second]))
        llm.chat([{"role": "user", "content": "a"}], lora_request=LoRARequest("a", 1, first.path, load_inplace=True))
        assert_equal_to_reference(second, generate_with(llm, prompts, [second]))
        with pytest.raises(InvalidRequest, match="DoRA"):
            generate_with(llm, prompts, [altered(adapter, tmp_path / "dora", use_dora=True)])
        with pytest.raises(InvalidRequest, match="printable"):
            llm.generate("a", lora_request=LoRARequest("\ud800", 1, first.path))
        with pytest.raises(InvalidRequest, match="each of 1 prompts"):
            generate_with(llm, prompts, [first, second])
    with start(base) as llm, pytest.raises(InvalidRequest, match="enable_lora"):
        generate_with(llm, prompts, [first])
