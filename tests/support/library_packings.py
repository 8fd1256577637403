"""Has AutoAWQ, AutoGPTQ and ModelOpt each pack and dequantize a matrix, and saves it all for the tests.

pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1 && pip install accelerate nvidia-modelopt==0.47.0
python -m tests.support.library_packings
"""

import importlib.util
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.four_bit import rounded_to_int4

FILE, SHAPE, GROUP = Path(__file__).with_suffix(".safetensors"), (32, 96), 32


def skip_front_page(package):
    """It would import every model that the library knows, which needs the transformers of its day."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def by_autoawq(layer):
    skip_front_page("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    _, scales, zeros, _, layer.weight.data = rounded_to_int4(layer.weight.data, GROUP, False, None)
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T


def by_autogptq(layer):
    """With zero points and activation order."""
    skip_front_page("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    solver = GPTQ(layer)
    solver.quantizer.configure(4, perchannel=True, sym=False)
    solver.add_batch(torch.randn(1, 512, SHAPE[1]), None)
    torch.cuda.synchronize = lambda: None  # it calls this even with no GPU
    scales, zeros, groups = solver.fasterquant(group_size=GROUP, actorder=True)
    packed = QuantLinear(4, GROUP, *SHAPE[::-1], bias=False)
    packed.pack(layer, scales, zeros, groups)
    return packed.state_dict(), packed(torch.eye(SHAPE[1])).T


def by_modelopt_nvfp4(layer):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, whole = NVFP4QTensor.quantize(layer.weight.data, 16)
    meant = packed.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}, meant


def by_modelopt_fp8(layer):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(layer.weight.data)
    return {"weight": packed._quantized_data, "weight_scale": scale}, packed.dequantize(torch.float32, scale=scale)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    saved = {}
    for library in (by_autoawq, by_autogptq, by_modelopt_nvfp4, by_modelopt_fp8):
        tensors, meant = library(torch.nn.Linear(*SHAPE[::-1], bias=False))
        saved |= {f"{library.__name__[3:]}.{name}": x.contiguous() for name, x in (tensors | {"meant": meant}).items()}
    save_file(saved, FILE)
