"""4-bit checkpoints on a GPU: each format in a tiny model, and some at a published model's widths."""

import logging
import shutil
import statistics

import pytest
import torch
from safetensors.torch import load_file

from tests.gpu.test_full_width import MODELS, build, logprobs_by_transformers, run_alone_and_in_a_batch, shape
from tests.support.engines import assert_equal_to_reference, generate, logprob_gaps, start_on_gpu
from tests.support.four_bit import FORMS, config_of, loaded, packed_tensors, save_4_bit
from tests.support.fp8 import load_reference, with_weights

pytestmark = pytest.mark.gpu

# A dense layer and then experts.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "moe_intermediate_size": 96, "head_dim": 64}
QWEN = shape("qwen2", 65536, 3584, 18944, (28, 4), 3)  # 152,064 tokens
QWEN_MOE = shape(
    "qwen3_moe", 65536, 2048, 6144, (32, 4, 128), 2, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
)
FULL_WIDTH = {
    "Qwen2.5-7B": (QWEN, "int4-128"),
    "Qwen2.5-7B in activation order": (QWEN, "gptq-ordered"),
    "gpt-oss-20b": (MODELS["gpt-oss-20b"], "gpt-oss"),
    "Kimi-K2.5": (MODELS["Kimi-K2"], "int4"),
    "Qwen3-30B-A3B": (QWEN_MOE, "modelopt"),
}


def serve_some(llm, model, caplog):
    assert all(worker["graphs"] for replica in llm.status()["replicas"] for worker in replica["workers"])
    assert "with weight-only GEMMs" in caplog.text and "failed their proof" not in caplog.text
    return generate(llm, model.prompts(40)) + generate(llm, model.prompts(1, 300, 7, 33, 64, seed=1), max_tokens=12)


@pytest.fixture(autouse=True)
def notes(caplog):
    caplog.set_level(logging.INFO, "dist_engine")


@pytest.mark.parametrize("form", FORMS)
def test_each_format_stays_close_to_transformers_on_the_dequantized_weights(tiny, tmp_path, caplog, form):
    model = save_4_bit(tiny("qwen3_moe", initializer_range=0.04, **SIZES), tmp_path, form)
    with start_on_gpu(model, dtype="bfloat16", max_num_batched_tokens=256) as llm:
        gaps = [gap for result in serve_some(llm, model, caplog) for gap in logprob_gaps(model.model, result)]
    print(f"mean gap {statistics.mean(gaps):.4f}")
    assert statistics.mean(gaps) < 0.05


@pytest.mark.parametrize(
    ("form", "layout"), [("int4", {}), ("gptq-ordered", {"tp": 2}), ("modelopt-mixed", {"dp": 2, "ep": True})], ids=str
)
def test_float32_equals_transformers_on_the_dequantized_weights(tiny, tmp_path, caplog, form, layout):
    model = save_4_bit(tiny("qwen3_moe", initializer_range=0.1, **SIZES), tmp_path, form)
    with start_on_gpu(model, **layout) as llm:
        assert_equal_to_reference(model, serve_some(llm, model, caplog))


def save_at_full_width(family, keys, form, folder, device):
    """The checkpoint, and the same with its weights dequantized to float32."""
    build(family, keys, device).save_pretrained(source := folder / "source", max_shard_size="100GB")
    stored, meant = packed_tensors(load_file(source / "model.safetensors", device), form)
    (source / "model.safetensors").unlink()
    packed = with_weights(source, folder / "packed", stored, quantization_config=config_of(form))
    return packed, with_weights(source, folder / "meant", meant)


def mean_gaps(model, runs):
    """For each run, the engine's and then transformers' in bfloat16, from transformers in float32."""
    model.set_experts_implementation("eager")
    wanted = {name: logprobs_by_transformers(model, results) for name, results in runs.items()}
    for weight in model.parameters():  # and not the buffers, since RoPE's frequencies stay in float32
        weight.data = weight.data.bfloat16()
    for name, results in runs.items():
        tables = (table for result in results for table in result.outputs[0].logprobs)
        ours = torch.tensor([[entry.logprob for entry in table.values()][:20] for table in tables])
        yield (
            name,
            *(float((each - wanted[name]).abs().mean()) for each in (ours, logprobs_by_transformers(model, results))),
        )


@pytest.mark.parametrize("name", FULL_WIDTH)
def test_at_full_width_it_is_about_as_close_to_float32_as_transformers_and_as_large_as_planned(name, tmp_path):
    (family, keys), form = FULL_WIDTH[name]
    sizes = {"max_model_len": 4096, "max_num_batched_tokens": 2048, "num_gpu_blocks_override": 2048}
    try:
        packed, meant = save_at_full_width(family, keys, form, tmp_path, "cuda")
        before = torch.cuda.memory_allocated()
        model, planned = loaded(packed, device="cuda", dtype="bfloat16", max_model_len=64)
        held = torch.cuda.memory_allocated() - before
        del model
        torch.cuda.empty_cache()
        with start_on_gpu(packed, dtype="bfloat16", skip_tokenizer_init=True, **sizes) as llm:
            runs = run_alone_and_in_a_batch(llm, keys["vocab_size"])
        gaps = list(mean_gaps(load_reference(meant).cuda(), runs))
    finally:
        shutil.rmtree(tmp_path)
        torch.cuda.empty_cache()
    print(name, *(f"{run}: {ours:.4f} against {theirs:.4f}." for run, ours, theirs in gaps))
    assert all(ours <= 1.5 * theirs for _, ours, theirs in gaps), gaps
    assert planned == pytest.approx(held, rel=0.02)
