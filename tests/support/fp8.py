"""FP8 copies of a tiny checkpoint, each with transformers on the dequantized weights as its reference."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import Tiny, as_reference, auto_class

FP8 = torch.float8_e4m3fn
MATRICES = re.compile(
    r"((?<!weights)_proj|_proj_(qkv|z|qkvz)|_with_mqa|\.w[123]|put_linear|\.wq_b|\.wk)\.weight$|experts\.\w+_proj$"
)


def _compressed(strategy):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head", "re:.*gate$"]}


def _blocks(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}


def quantize(weight, rows, columns):
    """The values, one scale for each block, and what they stand for. Blocks at the edges can be short."""
    values, meant = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight)
    scales = torch.empty(*weight.shape[:-2], -(-weight.shape[-2] // rows), -(-weight.shape[-1] // columns))
    for down in range(scales.shape[-2]):
        for across in range(scales.shape[-1]):
            block = (..., slice(down * rows, (down + 1) * rows), slice(across * columns, (across + 1) * columns))
            scale = weight[block].abs().amax(dim=(-2, -1), keepdim=True) / 448
            values[block] = (weight[block] / scale).clamp(-448, 448).to(FP8)
            meant[block], scales[..., down, across] = values[block].float() * scale, scale[..., 0, 0]
    return values, scales, meant


def with_weights(source, path, tensors, **config):
    shutil.copytree(source, path)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return path


def load_reference(path):
    from transformers import AutoConfig

    family = AutoConfig.from_pretrained(path).model_type
    return as_reference(auto_class(family).from_pretrained(path, dtype=torch.float32))


def save_fp8(tiny, folder, form, block=(16, 32), keep=()):
    """`form` is "block", "channel" or "tensor". Matrices whose names hold any of `keep` stay as they are."""
    stored, meant = {}, load_file(tiny.path / "model.safetensors")
    for name, weight in meant.items():
        stored[name] = weight
        if MATRICES.search(name) and not any(part in name for part in keep):
            sizes = {"block": block, "channel": (1, weight.shape[-1]), "tensor": weight.shape[-2:]}[form]
            stored[name], scales, meant[name] = quantize(weight, *sizes)
            stored[name + ("_scale_inv" if form == "block" else "_scale")] = (
                scales.flatten(-2) if form == "tensor" else scales
            )
    config = _blocks(block) if form == "block" else _compressed(form)
    reference = load_reference(with_weights(tiny.path, folder / "meant", meant))
    return Tiny(with_weights(tiny.path, folder / "fp8", stored, quantization_config=config), reference)
