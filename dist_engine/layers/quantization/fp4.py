"""E2M1 floats, two to a byte with the first in its low half.

MXFP4 has a power of two for each 32 of them. NVFP4 has an FP8 scale for each 16, and a float32 for the whole matrix.
"""

import re
from dataclasses import replace

import torch

from dist_engine.config.quantization import MXFP4, Fp4Format
from dist_engine.kernels.packed import Codes
from dist_engine.layers.quantization.packed import PackedMethod, Saved
from dist_engine.layers.source import Stored, WeightSource


def _scales(stored: Stored, source: WeightSource) -> Stored | None:
    if stored.key.endswith("_blocks"):
        return source.find_key(stored.key.removesuffix("_blocks") + "_scales")
    return source.find_key(stored.key.removesuffix("_packed") + "_scale")


def _global_scale(stored: Stored, source: WeightSource) -> Stored | None:
    """compressed-tensors divides by it, and ModelOpt multiplies."""
    if stored.key.endswith("_packed"):
        return source.find_key(stored.key.removesuffix("_packed") + "_global_scale")
    return source.find_key(stored.key + "_scale_2")


class Fp4Method(PackedMethod):
    def __init__(self, saved_as: Fp4Format) -> None:
        self._microscaled = saved_as == MXFP4
        super().__init__("MXFP4" if self._microscaled else "NVFP4", "fp4", saved_as.group)

    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        key, shape = stored.key, stored.shape
        if stored.dtype != "U8":
            return None
        if key.endswith("_blocks") and len(shape) == 4 and shape[3] == 16:  # [experts, out, groups, 16]
            return key.removesuffix("_blocks"), replace(stored, shape=(*shape[:2], 32 * shape[2]), packed=True)
        if re.search(r"\.weight(_packed)?$", key) and len(shape) == 2:
            return key.removesuffix("_packed"), replace(stored, shape=(shape[0], 2 * shape[1]), packed=True)
        return None

    def reads(self, stored: Stored, source: WeightSource) -> bool:
        if not (stored.packed and stored.dtype == "U8"):
            return False
        pairs, scales, whole = source.find_key(stored.key), _scales(stored, source), _global_scale(stored, source)
        if not (
            pairs and scales and scales.shape == (*pairs.shape[: len(stored.expert) + 1], self.count_groups(stored))
        ):
            return False
        if self._microscaled:
            return scales.dtype == "U8"
        return scales.dtype == "F8_E4M3" and whole is not None and whole.shape in ((), (1,))

    def read_codes(self, saved: Saved, rows: range, columns: range) -> Codes:
        source, stored, _ = saved
        codes = saved.codes(rows, columns, 32 if stored.key.endswith("_blocks") else 2)
        scales = saved.read(_scales(stored, source), rows)
        if self._microscaled:  # the exponent of a float32
            return Codes(codes, (scales.int() << 23).view(torch.float32))
        whole = _global_scale(stored, source)
        assert whole is not None
        factor = source.read(whole).float()
        return Codes(codes, scales.float(), factor=float(1 / factor if stored.key.endswith("_packed") else factor))
