"""One method for each weight format. A method owns allocation, loading, shard alignment and the kernels."""

from dist_engine.layers.quantization.base import QuantizationMethod
from dist_engine.layers.quantization.selection import Quantization
from dist_engine.layers.quantization.unquantized import UNQUANTIZED

__all__ = ["UNQUANTIZED", "Quantization", "QuantizationMethod"]
