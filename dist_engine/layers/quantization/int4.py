"""INT4 as compressed-tensors, AWQ and GPTQ pack it: eight values to an int32, from its lowest bits up."""

from dataclasses import replace

from torch import Tensor

from dist_engine.config.quantization import Int4Format
from dist_engine.kernels.packed import Codes, nibbles
from dist_engine.layers.quantization.packed import MatrixReader, PackedMethod
from dist_engine.layers.source import Stored, WeightSource
from dist_engine.parallel.layout import ceil_div


def _beside(stored: Stored, source: WeightSource, name: str) -> Stored | None:
    """Another tensor of the same module."""
    return source.find_key(f"{stored.key.rpartition('.')[0]}.{name}")


def _has_shape(tensor: Stored | None, *shape: int) -> bool:
    return tensor is not None and tensor.shape == shape


class Int4Method(PackedMethod):
    """What the three packings share. Its defaults are AWQ's and GPTQ's."""

    # How the keys end of the packed weights, and of the tensor with each column's group.
    ending = "qweight"
    groups_ending = "g_idx"

    def __init__(self, saved_as: Int4Format) -> None:
        super().__init__("INT4", "int4" if saved_as.symmetric else "uint4", saved_as.group, saved_as.activation_order)
        self._format = saved_as

    def unpacked_shape(self, first: int, second: int) -> tuple[int, int]:
        """[out, in], from the shape of the saved words."""
        return first, 8 * second

    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        module, _, ending = stored.key.rpartition(".")
        if ending != self.ending or stored.dtype != "I32" or len(stored.shape) != 2:
            return None
        return f"{module}.weight", replace(stored, shape=self.unpacked_shape(*stored.shape), packed=True)

    def find_groups(self, stored: Stored, source: WeightSource) -> Stored | None:
        return _beside(stored, source, self.groups_ending)

    def reads(self, stored: Stored, source: WeightSource) -> bool:
        words = source.find_key(stored.key) if stored.packed else None
        if words is None or not self.recognize(words):
            return False
        height, width = self.unpacked_shape(*words.shape)
        groups = self.find_groups(stored, source)
        needs_groups = groups is not None or self._format.activation_order
        if needs_groups and not _has_shape(groups, width):
            return False
        return self.has_scales(stored, source, height, self.count_groups(stored))

    def has_scales(self, stored: Stored, source: WeightSource, height: int, groups: int) -> bool:
        """Whether the scales and any zero points are saved, in the shapes for this many rows and groups."""
        has_scales = _has_shape(_beside(stored, source, "scales"), groups, height)
        has_zeros = _has_shape(_beside(stored, source, "qzeros"), groups, ceil_div(height, 8))
        return has_scales and (has_zeros or self._format.symmetric)


class CompressedInt4Method(Int4Method):
    """[out, in / 8]. Values and zero points are saved plus 8, and the zero points are packed along the rows."""

    ending = "weight_packed"
    groups_ending = "weight_g_idx"

    def has_scales(self, stored: Stored, source: WeightSource, height: int, groups: int) -> bool:
        has_scales = _has_shape(_beside(stored, source, "weight_scale"), height, groups)
        has_zeros = _has_shape(_beside(stored, source, "weight_zero_point"), ceil_div(height, 8), groups)
        needs_zeros = not self._format.symmetric
        return has_scales and has_zeros == needs_zeros

    def read_codes(self, reader: MatrixReader, rows: range, columns: range) -> Codes:
        source, stored, _ = reader
        scales = reader.read(_beside(stored, source, "weight_scale"), rows).float()
        zeros = None
        if not self._format.symmetric:
            groups = range(scales.shape[1])
            zeros = reader.packed_rows(_beside(stored, source, "weight_zero_point"), rows, groups)
        return Codes(reader.codes(rows, columns, per_item=8), scales, zeros)


class AwqMethod(Int4Method):
    """[in, out / 8]. A word holds its even outputs first, and then the odd ones."""

    def unpacked_shape(self, first: int, second: int) -> tuple[int, int]:
        return 8 * second, first

    def read_codes(self, reader: MatrixReader, rows: range, columns: range) -> Codes:
        def unpack(words: Tensor) -> Tensor:
            return nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3)

        source, stored, _ = reader
        scales = reader.read(_beside(stored, source, "scales"), rows, transposed=True).float()
        groups = range(scales.shape[1])
        zeros = reader.packed_rows(_beside(stored, source, "qzeros"), rows, groups, transposed=True, unpack=unpack)
        codes = reader.packed_rows(source.find_key(stored.key), rows, columns, transposed=True, unpack=unpack)
        return Codes(codes, scales, zeros)


class GptqMethod(Int4Method):
    """[in / 8, out]. The zero points are packed along the outputs, and before version 2 are saved less one.

    Symmetric zero points are never read. They are all 8, and tools save them as 7, as 8 or not at all.
    """

    def unpacked_shape(self, first: int, second: int) -> tuple[int, int]:
        return second, 8 * first

    def read_codes(self, reader: MatrixReader, rows: range, columns: range) -> Codes:
        source, stored, _ = reader
        scales = reader.read(_beside(stored, source, "scales"), rows, transposed=True).float()
        zeros = None
        if not self._format.symmetric:
            groups = range(scales.shape[1])
            zeros = reader.packed_rows(_beside(stored, source, "qzeros"), rows, groups, transposed=True)
            if self._format.packing == "gptq":
                zeros = (zeros + 1) % 16
        return Codes(reader.codes(rows, columns, per_item=8, transposed=True), scales, zeros)
