"""One method for each weight format. A method owns allocation, loading, shard alignment and the kernels."""

from typing import Any

from dist_engine.config.model import ModelSpec
from dist_engine.layers.quantization.base import QuantizationMethod
from dist_engine.layers.quantization.fp8 import Fp8Method
from dist_engine.layers.quantization.unquantized import UNQUANTIZED

__all__ = ["UNQUANTIZED", "QuantizationMethod", "method_of"]


def method_of(model: ModelSpec) -> QuantizationMethod[Any]:
    return Fp8Method(model.quantization) if model.quantization else UNQUANTIZED
