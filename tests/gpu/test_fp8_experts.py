"""Block-FP8 mixtures of experts at the widths of two published models, and the start-up proof of their kernels."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dist_engine.errors import Refusal
from dist_engine.kernels.fp8 import FP8
from dist_engine.kernels.triton.gemm import tiled_gemm
from tests.gpu.test_full_width import F, L, build, logprobs_by_transformers, run_alone_and_in_a_batch, shape
from tests.support.engines import start_on_gpu
from tests.support.fp8 import MATRICES, save_fp8

pytestmark = pytest.mark.gpu

MODELS = {
    # What one rank of eight holds. Fewer experts, and so more tokens for each, reach every kernel in these steps.
    "DeepSeek-V3 at TP 8": shape(
        "deepseek_v3", 32768, 7168, 2304, (16, 16), 3, n_routed_experts=96, moe_intermediate_size=256,
        first_k_dense_replace=1, n_group=8, topk_group=4,
    ),
    "Qwen3.5-35B-A3B": shape("qwen3_5_moe_text", 65536, 2048, 512, (16, 2, 256), [L, L, F], num_experts=96),
}  # fmt: skip
QUANTIZATION = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def in_blocks(weight):
    """The FP8 values, their scales, and what they stand for."""
    rows = weight.shape[-2]
    padded = torch.nn.functional.pad(weight.float(), (0, 0, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax(dim=(-3, -1), keepdim=True) / 448
    values = (blocks / scales).to(FP8)
    whole = [x.reshape(padded.shape)[..., :rows, :].contiguous() for x in (values, values.float() * scales)]
    return whole[0], scales[..., 0, :, 0].contiguous(), whole[1]


def rounded_by_recipe(x):
    """To FP8 and back, with a scale for each 128 columns of a token."""
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scales).to(FP8).float() * scales).flatten(-2).to(x.dtype)


def is_quantized(name):
    return bool(MATRICES.search(name))


@torch.no_grad()
def save_in_fp8(model, folder):
    """Returns the float32 weights that the checkpoint stands for, by the model's own names."""
    model.save_pretrained(folder, max_shard_size="100GB")
    stored = load_file(folder / "model.safetensors", device="cuda")
    for name in list(filter(is_quantized, stored)):
        stored[name], stored[f"{name}_scale_inv"], _ = in_blocks(stored[name])
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
    return {name: in_blocks(weight)[2] for name, weight in model.named_parameters() if is_quantized(name)}


class RoundingInputs(torch.overrides.TorchFunctionMode):
    """Makes transformers follow the checkpoints' recipe: the inputs of every FP8 matrix are rounded to FP8."""

    def __init__(self, model):
        super().__init__()
        self.storages = {x.untyped_storage().data_ptr() for name, x in model.named_parameters() if is_quantized(name)}

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.nn.functional.linear and arguments[1].untyped_storage().data_ptr() in self.storages:
            arguments = (rounded_by_recipe(arguments[0]), *arguments[1:])
        return function(*arguments, **options or {})


@pytest.mark.parametrize("outliers", [False, True], ids=["plain", "outliers"])
@pytest.mark.parametrize("name", MODELS)
def test_fp8_is_about_as_close_to_float32_as_transformers_with_the_same_recipe(name, outliers, tmp_path):
    family, keys = MODELS[name]
    model = build(family, keys, "cuda")
    model.set_experts_implementation("eager")
    for norm_name, weight in model.state_dict().items():
        if outliers and norm_name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            offset = 1 if family.startswith("qwen3_5") else 0
            factors = weight.float() + offset
            factors[[5, 700, 1500]] *= 100
            weight.copy_(factors / factors.square().mean().sqrt() - offset)
    meant = save_in_fp8(model, tmp_path)
    sizes = {"max_model_len": 4096, "max_num_batched_tokens": 2048, "num_gpu_blocks_override": 2048}
    try:
        with start_on_gpu(tmp_path, dtype="bfloat16", skip_tokenizer_init=True, **sizes) as llm:
            runs = run_alone_and_in_a_batch(llm, keys["vocab_size"])
    finally:
        (tmp_path / "model.safetensors").unlink()
    model.load_state_dict(meant, strict=False)
    with RoundingInputs(model):
        narrow = {run: logprobs_by_transformers(model, results) for run, results in runs.items()}
    model.float().load_state_dict(meant, strict=False)
    for run, results in runs.items():
        tables = (table for result in results for table in result.outputs[0].logprobs)
        seen = torch.tensor([[entry.logprob for entry in table.values()][:20] for table in tables])
        wanted = logprobs_by_transformers(model, results)
        ours, theirs = (float((each - wanted).abs().mean()) for each in (seen, narrow[run]))
        print(f"{name}, {run}: {ours:.4f} against {theirs:.4f}")
        assert ours <= 1.5 * theirs


def test_start_up_refuses_an_expert_kernel_that_reads_the_wrong_scales(tiny, tmp_path, monkeypatch):
    model = save_fp8(tiny("qwen3_moe", hidden_size=192, moe_intermediate_size=64), tmp_path, "block", block=(32, 32))

    def gemm_with_wrong_scales(x, weight, bias, activation, out, tiling, routing=None, right=tiled_gemm.gemm):
        if routing is not None and activation is None:
            x = x._replace(scales=x.scales.flip(0))
        right(x, weight, bias, activation, out, tiling, routing)

    monkeypatch.setattr(tiled_gemm, "gemm", gemm_with_wrong_scales)
    with pytest.raises(Refusal, match=r"fused_experts is off by \S+% for 12 tokens"):
        start_on_gpu(model, dtype="bfloat16", distributed_executor_backend="inline")
