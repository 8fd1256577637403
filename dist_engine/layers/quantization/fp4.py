"""E2M1 floats, two to a byte with the first in its low half.

MXFP4 has a power of two for each 32 of them. NVFP4 has an FP8 scale for each 16, and a float32 for the whole matrix.
"""

import re
from dataclasses import replace

import torch

from dist_engine.config.quantization import MXFP4, Fp4Format
from dist_engine.kernels.packed import Codes
from dist_engine.layers.quantization.packed import MatrixReader, PackedMethod
from dist_engine.layers.source import Stored, WeightSource

_BYTES = ("U8", "I8")


def _scales(stored: Stored, source: WeightSource) -> Stored | None:
    """The tensor with a scale for each group."""
    if stored.key.endswith("_blocks"):
        return source.find_key(stored.key.removesuffix("_blocks") + "_scales")
    as_in_deepseek_v4 = source.find_key(stored.key.removesuffix(".weight") + ".scale")
    return source.find_key(stored.key.removesuffix("_packed") + "_scale") or as_in_deepseek_v4


def _global_scale(stored: Stored, source: WeightSource) -> Stored | None:
    """NVFP4's scale for the whole matrix. compressed-tensors, whose keys end in `_packed`, saves its inverse."""
    if stored.key.endswith("_packed"):
        return source.find_key(stored.key.removesuffix("_packed") + "_global_scale")
    return source.find_key(stored.key + "_scale_2")


class Fp4Method(PackedMethod):
    def __init__(self, saved_as: Fp4Format) -> None:
        self._is_mxfp4 = saved_as == MXFP4
        super().__init__("MXFP4" if self._is_mxfp4 else "NVFP4", "fp4", saved_as.group)

    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        key = stored.key
        shape = stored.shape
        if stored.dtype not in _BYTES:
            return None
        if key.endswith("_blocks") and len(shape) == 4 and shape[3] == 16:  # [experts, out, groups, 16]
            return key.removesuffix("_blocks"), replace(stored, shape=(*shape[:2], 32 * shape[2]), packed=True)
        if re.search(r"\.weight(_packed)?$", key) and len(shape) == 2:
            return key.removesuffix("_packed"), replace(stored, shape=(shape[0], 2 * shape[1]), packed=True)
        return None

    def reads(self, stored: Stored, source: WeightSource) -> bool:
        if not (stored.packed and stored.dtype in _BYTES):
            return False
        packed = source.find_key(stored.key)
        scales = _scales(stored, source)
        if packed is None or scales is None:
            return False
        experts_and_rows = packed.shape[: len(stored.expert) + 1]
        if scales.shape != (*experts_and_rows, self.count_groups(stored)):
            return False
        if self._is_mxfp4:
            return scales.dtype in ("U8", "F8_E8M0")
        global_scale = _global_scale(stored, source)
        return scales.dtype == "F8_E4M3" and global_scale is not None and global_scale.shape in ((), (1,))

    def read_codes(self, reader: MatrixReader, rows: range, columns: range) -> Codes:
        stored = reader.stored
        codes = reader.codes(rows, columns, per_item=32 if stored.key.endswith("_blocks") else 2)
        scales = reader.read(_scales(stored, reader.source), rows)
        if self._is_mxfp4:  # a scale is the exponent of a float32
            return Codes(codes, (scales.view(torch.uint8).int() << 23).view(torch.float32))
        global_scale = _global_scale(stored, reader.source)
        assert global_scale is not None
        factor = reader.source.read(global_scale).float()
        if stored.key.endswith("_packed"):
            factor = 1 / factor
        return Codes(codes, scales.float(), factor=float(factor))
