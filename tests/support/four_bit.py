"""4-bit copies of a checkpoint, each with transformers on the dequantized weights as its reference.

A packer rounds a matrix [out, in] to the nearest. It returns its tensors by their endings, and what they stand for.
"""

import copy
import re
import zlib
from functools import partial

import torch
from safetensors.torch import load_file

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.models.loader import build_model, load_weights, weight_bytes
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from tests.support.checkpoints import Tiny
from tests.support.fp8 import FP8, MATRICES, load_reference, quantize, with_weights

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def words(codes):
    """Eight to an int32 along the last dimension."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8))
    return (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4, device=codes.device)).sum(-1).int()


def rounded_to_int4(weight, group, symmetric, seed):
    """With a `seed`, the groups' columns are scattered. The scales are exact in either 16-bit type."""
    width = weight.shape[1]
    places = torch.arange(width) if seed is None else torch.randperm(width, generator=torch.manual_seed(seed))
    groups = (places // (group or width)).to(weight.device)
    start, index = weight.new_zeros(len(weight), int(groups.max()) + 1), groups.expand_as(weight)
    low, high = (start.scatter_reduce(1, index, weight, how) for how in ("amin", "amax"))
    scales = (torch.maximum(high, -low) / 7 if symmetric else (high - low) / 15).bfloat16().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def compressed_int4(weight, group, symmetric=True, seed=None):
    codes, scales, zeros, groups, meant = rounded_to_int4(weight, group, symmetric, seed)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    return tensors | ({} if seed is None else {"weight_g_idx": groups}), meant


def awq(weight, group):
    codes, scales, zeros, _, meant = rounded_to_int4(weight, group, False, None)
    qweight, qzeros = (
        words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)) for x in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}, meant


def gptq(weight, group, symmetric=False, seed=None, version=1):
    codes, scales, zeros, groups, meant = rounded_to_int4(weight, group, symmetric, seed)
    qzeros = words((zeros.T - 1) % 16 if version == 1 else zeros.T)
    return {"qweight": words(codes).T, "qzeros": qzeros, "scales": scales.T.half(), "g_idx": groups}, meant


def rounded_to_fp4(weight, scales):
    levels, each = (
        torch.tensor(E2M1, device=weight.device),
        scales.repeat_interleave(weight.shape[-1] // scales.shape[-1], -1),
    )
    magnitudes = torch.bucketize((weight / each).abs().contiguous(), (levels[1:] + levels[:-1]) / 2)
    codes = (magnitudes + 8 * (weight < 0)).byte()
    return codes[..., ::2] | codes[..., 1::2] << 4, levels[magnitudes] * weight.sign() * each


def mxfp4(weight):
    exponents = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    pairs, meant = rounded_to_fp4(weight, 2**exponents)
    return {"weight_packed": pairs, "weight_scale": (exponents + 127).byte()}, meant


def nvfp4(weight, modelopt):
    whole = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(-1, (-1, 16)).abs().amax(-1) / 6 / whole).clamp(max=448).to(FP8)
    pairs, meant = rounded_to_fp4(weight, scales.float() * whole)
    if modelopt:
        return {"weight": pairs, "weight_scale": scales, "weight_scale_2": whole, "input_scale": whole * 3}, meant
    tensors = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": 1 / whole[None]}
    return tensors | {"input_global_scale": 3 / whole[None]}, meant


def fp8(weight):
    values, scales, meant = quantize(weight, *weight.shape)
    return {"weight": values, "weight_scale": scales.squeeze(), "input_scale": torch.tensor(0.5)}, meant


def compressed(*groups):
    """Each group is its targets and its weights' settings."""
    named = {f"group_{n}": {"targets": targets, "weights": weights} for n, (targets, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": ["lm_head", "re:.*gate$"]}


def int4_weights(group, **more):
    return {
        "num_bits": 4,
        "type": "int",
        "strategy": "group" if group else "channel",
        "group_size": group or None,
    } | more


def every(weights):
    return compressed((["Linear"], weights))


def in_order(pack):
    """Layers with the same input get the same order, as they do from the same Hessian."""

    def ordered(weight, name):
        block = name.rsplit(".", 1)[0]
        return pack(
            weight, seed=zlib.crc32((name if re.search(r"\.(o_|out_|down_|w2|q_b_)", name) else block).encode())
        )

    return ordered


def plain(pack, **options):
    return lambda weight, name: pack(weight, **options)


def by_layer(pattern, chosen, others):
    return lambda weight, name: (chosen if re.search(pattern, name) else others)(weight, name)


GPTQ = {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": False}
FP4 = {"num_bits": 4, "type": "float"}
DOWN = r".*\.(down_proj|w2)"
MIXED = {"layers.*.self_attn": {"quant_algo": "FP8"}, "layers.*.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
# The packer, the config, and the multiple of columns that the format needs.
FORMS = {
    "int4": (plain(compressed_int4, group=32), every(int4_weights(32)), 8),
    "int4-128": (plain(compressed_int4, group=128), every(int4_weights(128)), 8),
    "int4-rows": (plain(compressed_int4, group=0), every(int4_weights(0)), 8),
    "int4-zeros-ordered": (
        in_order(partial(compressed_int4, group=64, symmetric=False)),
        every(int4_weights(64, symmetric=False, actorder="group")),
        8,
    ),
    "awq": (plain(awq, group=64), {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, 8),
    "gptq": (plain(gptq, group=128, symmetric=True), GPTQ | {"group_size": 128, "sym": True}, 8),
    "gptq-ordered": (in_order(partial(gptq, group=32)), GPTQ | {"group_size": 32, "desc_act": True}, 8),
    "gptq-v2-dynamic": (
        by_layer(DOWN, plain(gptq, group=16, version=2), plain(gptq, group=0, version=2)),
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2", "dynamic": {f"+:{DOWN}": {"group_size": 16}}},
        8,
    ),
    "mxfp4": (plain(mxfp4), every(FP4 | {"strategy": "group", "group_size": 32}), 32),
    "nvfp4": (plain(nvfp4, modelopt=False), every(FP4 | {"strategy": "tensor_group", "group_size": 16}), 16),
    "modelopt": (plain(nvfp4, modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}, 16),
    "modelopt-mixed": (
        by_layer("self_attn", plain(fp8), plain(nvfp4, modelopt=True)),
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
        16,
    ),
    "int4-and-fp8": (
        by_layer(DOWN, plain(fp8), plain(compressed_int4, group=32)),
        compressed((["Linear"], int4_weights(32)), ([f"re:{DOWN}"], {"num_bits": 8, "type": "float"})),
        8,
    ),
}  # fmt: skip


def packed_tensors(tensors, form, matrices=MATRICES):
    """What to save, and what it stands for. gpt-oss's fused experts are packed as published, in MXFP4 alone."""
    (pack, _, columns), stored, meant = FORMS["mxfp4" if form == "gpt-oss" else form], {}, dict(tensors)
    for name, weight in tensors.items():
        if form == "gpt-oss" and weight.ndim == 3 and ".experts." in name:
            packed, turned = mxfp4(weight.float().mT)
            stored[f"{name}_blocks"] = packed["weight_packed"].unflatten(-1, (-1, 16))
            stored[f"{name}_scales"], meant[name] = packed["weight_scale"], turned.mT
        elif form != "gpt-oss" and matrices.search(name) and weight.ndim == 2 and _fits(weight, columns):
            packed, meant[name] = pack(weight.float(), module := name.removesuffix(".weight"))
            stored |= {f"{module}.{ending}": x for ending, x in packed.items()}
        else:
            stored[name] = weight
    return ({name: x.contiguous() for name, x in each.items()} for each in (stored, meant))


def _fits(weight, columns):
    return weight.shape[1] % columns == 0 and len(weight) % 8 == 0


def config_of(form):
    return {"quant_method": "mxfp4"} if form == "gpt-oss" else FORMS[form][1]


def save_4_bit(tiny, folder, form, matrices=MATRICES):
    stored, meant = packed_tensors(load_file(tiny.path / "model.safetensors"), form, matrices)
    assert any(x.dtype in (torch.int32, torch.uint8) for x in stored.values())
    reference = load_reference(with_weights(tiny.path, folder / "meant", meant))
    return Tiny(with_weights(tiny.path, folder / "packed", stored, quantization_config=config_of(form)), reference)


def save_with_compressed_tensors(source, path, scheme, **changes):
    """The library rounds the model to the nearest and writes it. Returns a copy with its dequantized weights."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, reference, preset = (
        copy.deepcopy(source),
        copy.deepcopy(source),
        quantization.preset_name_to_scheme(scheme, ["Linear"]),
    )
    preset.weights = preset.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"all": preset}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            weight, whole = layer.weight.data, getattr(layer, "weight_global_scale", None)
            if whole is not None:
                whole.data.copy_(generate_gparam(*weight.aminmax()))
            low, high = weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)
            scales, zeros = calculate_qparams(low, high, preset.weights, whole)
            layer.weight_scale.data.copy_(scales)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data.copy_(zeros)
            rounded = quantization.fake_quantize(weight, scales, zeros, preset.weights, global_scale=whole)
            reference.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)
    return reference


def loaded(path, tp=1, rank=0, device="cpu", **settings):
    """One rank's model, and the bytes that `plan` counts for it."""
    config = resolve(Settings(model=str(path), tensor_parallel_size=tp, **settings), device)
    model = build_model(config, ParallelRank(rank, tp), Groups(), torch.empty(0, device=device).device)
    load_weights(model, lambda share: None)
    return model, weight_bytes(config, ParallelRank(rank, tp))
