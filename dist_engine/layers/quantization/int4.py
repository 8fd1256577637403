"""INT4 as compressed-tensors, AWQ and GPTQ pack it: eight values to an int32, from its lowest bits up."""

from dataclasses import replace

from torch import Tensor

from dist_engine.config.quantization import Int4Format
from dist_engine.kernels.packed import Codes, nibbles
from dist_engine.layers.quantization.packed import PackedMethod, Saved
from dist_engine.layers.source import Stored, WeightSource
from dist_engine.parallel.layout import ceil_div


def _beside(stored: Stored, source: WeightSource, name: str) -> Stored | None:
    return source.find_key(f"{stored.key.rpartition('.')[0]}.{name}")


def _has(tensor: Stored | None, *shape: int) -> bool:
    return tensor is not None and tensor.shape == shape


class Int4Method(PackedMethod):
    ending = "qweight"
    groups_ending = "g_idx"

    def __init__(self, saved_as: Int4Format) -> None:
        super().__init__("INT4", "int4" if saved_as.symmetric else "uint4", saved_as.group, saved_as.activation_order)
        self._format = saved_as

    def unpacked_shape(self, first: int, second: int) -> tuple[int, int]:
        return first, 8 * second

    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        module, _, ending = stored.key.rpartition(".")
        if ending != self.ending or stored.dtype != "I32" or len(stored.shape) != 2:
            return None
        return f"{module}.weight", replace(stored, shape=self.unpacked_shape(*stored.shape), packed=True)

    def find_groups(self, stored: Stored, source: WeightSource) -> Stored | None:
        return _beside(stored, source, self.groups_ending)

    def reads(self, stored: Stored, source: WeightSource) -> bool:
        if not (stored.packed and (words := source.find_key(stored.key)) and self.recognize(words)):
            return False
        (height, width), groups = self.unpacked_shape(*words.shape), self.find_groups(stored, source)
        ordered = _has(groups, width) or not (groups or self._format.activation_order)
        return ordered and self.has_scales(stored, source, height, self.count_groups(stored))

    def has_scales(self, stored: Stored, source: WeightSource, height: int, groups: int) -> bool:
        """AWQ and GPTQ have these two in common."""
        has_zeros = _has(_beside(stored, source, "qzeros"), groups, ceil_div(height, 8))
        return _has(_beside(stored, source, "scales"), groups, height) and (has_zeros or self._format.symmetric)


class CompressedInt4Method(Int4Method):
    """[out, in / 8]. Values and zero points are saved plus 8, and the zero points are packed along the rows."""

    ending = "weight_packed"
    groups_ending = "weight_g_idx"

    def has_scales(self, stored: Stored, source: WeightSource, height: int, groups: int) -> bool:
        packed_zeros = _has(_beside(stored, source, "weight_zero_point"), ceil_div(height, 8), groups)
        return _has(_beside(stored, source, "weight_scale"), height, groups) and packed_zeros != self._format.symmetric

    def read_codes(self, saved: Saved, rows: range, columns: range) -> Codes:
        source, stored, _ = saved
        scales, zeros = saved.read(_beside(stored, source, "weight_scale"), rows).float(), None
        if not self._format.symmetric:
            zeros = saved.packed_rows(_beside(stored, source, "weight_zero_point"), rows, range(scales.shape[1]))
        return Codes(saved.codes(rows, columns, 8), scales, zeros)


class AwqMethod(Int4Method):
    """[in, out / 8]. A word holds its even outputs first, and then the odd ones."""

    def unpacked_shape(self, first: int, second: int) -> tuple[int, int]:
        return 8 * second, first

    def read_codes(self, saved: Saved, rows: range, columns: range) -> Codes:
        def in_order(words: Tensor) -> Tensor:
            return nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3)

        source, stored, _ = saved
        scales = saved.read(_beside(stored, source, "scales"), rows, transposed=True).float()
        zeros = saved.packed_rows(_beside(stored, source, "qzeros"), rows, range(scales.shape[1]), True, in_order)
        return Codes(saved.packed_rows(source.find_key(stored.key), rows, columns, True, in_order), scales, zeros)


class GptqMethod(Int4Method):
    """[in / 8, out]. The zero points are packed along the outputs, and before version 2 are saved less one.

    Symmetric zero points are never read. They are all 8, and tools save them as 7, as 8 or not at all.
    """

    def unpacked_shape(self, first: int, second: int) -> tuple[int, int]:
        return second, 8 * first

    def read_codes(self, saved: Saved, rows: range, columns: range) -> Codes:
        source, stored, _ = saved
        scales = saved.read(_beside(stored, source, "scales"), rows, transposed=True).float()
        zeros = None
        if not self._format.symmetric:
            groups = range(scales.shape[1])
            zeros = saved.packed_rows(_beside(stored, source, "qzeros"), rows, groups, transposed=True)
            if self._format.packing == "gptq":
                zeros = (zeros + 1) % 16
        return Codes(saved.codes(rows, columns, 8, transposed=True), scales, zeros)
