"""What the 4-bit formats share. Each reads its own packing, and all are repacked into the kernels' one layout.

In that layout a group is a fixed number of neighbouring columns that share a scale. Two cases need more than a copy:

- If a rank's columns start inside a saved group, the groups are made smaller, and the scales repeated.
- Under activation order the columns are sorted by group (`column_groups`), and the inputs gathered to match.
"""

import math
import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.errors import Refusal
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.packed import BLOCK, SYMMETRIC_ZERO, Allocate, Codes, Kind, PackedTensor, nibbles, padded
from dist_engine.layers.quantization.base import QuantizationMethod, Stack, prove_weight_only
from dist_engine.layers.quantization.column_groups import (
    consecutive_groups,
    shuffled_groups,
    sort_columns,
    sorted_width,
)
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice, Stored, WeightSource
from dist_engine.parallel.layout import ceil_div

_GROUP_SIZES = (128, 64, 32, 16)  # that the kernels take
_MAX_FP4_GROUP_SIZE = 32
_CODE_BYTES = 0.5
_SCALE_BYTES = 4  # for a group, with its zero point


class MatrixReader(NamedTuple):
    """Reads a matrix, and what is saved beside it, onto the device that unpacks it."""

    source: WeightSource
    stored: Stored
    device: torch.device

    def read(self, tensor: Stored | None, rows: range, *columns: range, transposed: bool = False) -> Tensor:
        """Read from a tensor that has a row, or with `transposed` a column, for each of the matrix's rows."""
        assert tensor is not None
        shape = tensor.shape[len(self.stored.expert) :]
        located = replace(self.stored, file=tensor.file, key=tensor.key, shape=shape, transposed=transposed)
        return self.source.read(located, rows, *columns).to(self.device)

    def codes(self, rows: range, columns: range, per_item: int, transposed: bool = False) -> Tensor:
        """The 4-bit codes [rows, columns] of a matrix whose saved items each hold `per_item` neighbouring columns."""
        tensor = self.source.find_key(self.stored.key)

        def read_items(items: range) -> Tensor:
            return self.read(tensor, rows, items, transposed=transposed)

        return _unpacked(read_items, columns, per_item)

    def packed_rows(
        self,
        tensor: Stored | None,
        rows: range,
        columns: range,
        transposed: bool = False,
        unpack: Callable[[Tensor], Tensor] = nibbles,
    ) -> Tensor:
        """The 4-bit codes [rows, columns] of a tensor whose words each hold 8 of the matrix's rows."""
        assert tensor is not None
        located = replace(tensor, transposed=transposed)

        def read_words(words: range) -> Tensor:
            return self.source.read(located, words, columns).to(self.device).T

        first_row = self.stored.first_row
        saved_rows = range(first_row + rows.start, first_row + rows.stop)
        return _unpacked(read_words, saved_rows, 8, unpack).T


def _unpacked(
    read: Callable[[range], Tensor], wanted: range, per_item: int, unpack: Callable[[Tensor], Tensor] = nibbles
) -> Tensor:
    """The `wanted` codes along dimension 1. `read` gives the items that hold them, which can hold a few more."""
    first_item, skipped = divmod(wanted.start, per_item)
    items = read(range(first_item, ceil_div(wanted.stop, per_item)))
    return unpack(items).flatten(1)[:, skipped : skipped + len(wanted)]


class PackedMethod(QuantizationMethod[PackedTensor]):
    """A 4-bit format. A subclass knows how its codes, scales and zero points are saved."""

    alignment = BLOCK

    def __init__(self, name: str, kind: Kind, group: int, activation_order: bool = False) -> None:
        """`group` is the number of columns that share a saved scale. 0 is the whole row."""
        self._name = name
        self._kind = kind
        self._group = group
        self._activation_order = activation_order
        self._sorted_for: dict[str, int] = {}  # by matrix: a checksum of the groups that its columns are sorted by

    @abstractmethod
    def read_codes(self, reader: MatrixReader, rows: range, columns: range) -> Codes:
        """The codes of these rows and columns, with the scales and zero points of all the rows' groups."""

    def find_groups(self, stored: Stored, source: WeightSource) -> Stored | None:
        """The tensor that gives each column's group, if one is saved."""
        return None

    def count_groups(self, stored: Stored) -> int:
        """The number of scales in a saved row."""
        return ceil_div(stored.shape[1], self._group) if self._group else 1

    def prepare(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        dividing = [size for size in _GROUP_SIZES if self._group % size == 0]
        group = max(dividing, default=min(_GROUP_SIZES))
        why = prove_weight_only(self._kind, group, device, dtype)
        if why:
            return [f"Weights are {self._name}, dequantized a layer at a time: {why}"]
        return [f"Weights are {self._name}, with weight-only GEMMs"]

    def _column_groups(self, part: Slice, stored: Stored | None, source: WeightSource | None) -> Tensor:
        """The group of each column of the whole matrix that `part` is cut from."""
        width = part.shape[1]
        consecutive = consecutive_groups(width, self._group)
        if source is None:
            return shuffled_groups(width, self._group) if self._activation_order else consecutive
        saved = self.find_groups(stored, source) if stored and stored.shape == part.shape else None
        if saved is None:
            return consecutive
        groups = source.read(saved).long().cpu()
        if groups.min() < 0 or groups.max() > consecutive[-1]:
            raise Refusal(f"Tensor {saved.key} names a group that has no scale.", "Download or copy it again.")
        return groups

    def _needs_sorting(self, part: Slice, groups: Tensor) -> bool:
        """Whether the slice is in activation order, or starts where no group size of the kernels would fit."""
        if not groups.equal(consecutive_groups(part.shape[1], self._group)):
            return True
        return math.gcd(self._group, part.ranges[1].start) % min(_GROUP_SIZES) != 0

    def create_weight(self, stack: Stack, allocate: Allocate) -> PackedTensor:
        group = BLOCK
        if self._group:
            source = stack.source
            slices = stack.slices if source else stack.slices[:1]  # with no checkpoint they are all alike
            groups = [self._column_groups(part, source.find(part.name) if source else None, source) for part in slices]
            if any(map(self._needs_sorting, slices, groups)):
                for part, column_groups in zip(slices, groups, strict=True):
                    self._sorted_for[part.name] = _checksum(column_groups)
                return self._create_sorted(stack, _groups_of_each_matrix(slices, groups, stack.matrices), allocate)
            group = math.gcd(self._group, stack.columns.start, BLOCK)
        return PackedTensor.empty(self._kind, stack.height, len(stack.columns), group, stack.dtype, allocate)

    def _create_sorted(self, stack: Stack, groups_by_matrix: list[Tensor], allocate: Allocate) -> PackedTensor:
        """A weight with sorted columns, in the group size that takes the least memory.

        Under TP a rank has only some columns of each saved group. Smaller groups need less padding, and more scales.
        """
        sizes = [size for size in _GROUP_SIZES if self._kind != "fp4" or size <= _MAX_FP4_GROUP_SIZE]
        widths = {size: padded(max(sorted_width(groups, size) for groups in groups_by_matrix)) for size in sizes}
        group = min(sizes, key=lambda size: widths[size] * (_CODE_BYTES + _SCALE_BYTES / size))
        width = widths[group]

        # The order is filled now, since the layers run once before they are loaded, to precompile their kernels.
        orders = []
        for groups in groups_by_matrix:
            columns = sort_columns(groups, group).order.clamp_(min=0)
            orders.append(F.pad(columns, (0, width - len(columns))))
        order = allocate((stack.matrices, width), torch.int32)
        order.copy_(torch.stack(orders))
        return PackedTensor.empty(
            self._kind, stack.height, len(stack.columns), group, stack.dtype, allocate, order=order.squeeze(0)
        )

    def load(self, weight: PackedTensor, source: WeightSource, stored: Stored, part: Slice) -> None:
        rows, columns = part.ranges
        device = weight.words.device
        codes, scales, zeros, factor = self.read_codes(MatrixReader(source, stored, device), rows, columns)
        # `saved_groups` has, for each of the weight's groups, the saved one whose scale it takes.
        if weight.order is None:
            first_columns = torch.arange(columns.start, columns.stop, weight.group, device=device)
            saved_groups = first_columns // (self._group or part.shape[1])
        else:
            groups = self._column_groups(part, stored, source)[columns.start : columns.stop]
            sorted_columns = sort_columns(groups, weight.group)
            order = sorted_columns.order.to(device)
            saved_groups = sorted_columns.run_groups.to(device)
            codes = codes[:, order].where(order >= 0, self._code_of_zero(zeros, saved_groups, weight.group))
        if zeros is not None:
            zeros = zeros[:, saved_groups]
        weight.fill(Codes(codes, scales[:, saved_groups], zeros, factor))

    def fits(self, weight: PackedTensor, source: WeightSource, stored: Stored, part: Slice) -> bool:
        if not self._group:
            return True
        groups = self._column_groups(part, stored, source)
        if weight.order is None:
            return not self._needs_sorting(part, groups)
        return self._sorted_for.get(part.name) == _checksum(groups)

    def _code_of_zero(self, zeros: Tensor | None, saved_groups: Tensor, group_size: int) -> Tensor | int:
        """The code that stands for a weight of 0 in each sorted column, which is what padding holds."""
        if zeros is not None:
            return zeros[:, saved_groups.repeat_interleave(group_size)]
        return 0 if self._kind == "fp4" else SYMMETRIC_ZERO

    def read_dequantized(self, source: WeightSource, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        stack = Stack([part], 1, torch.float32, source)
        weight = self.create_weight(stack, lambda shape, item_type: torch.empty(shape, dtype=item_type))
        self.load(weight, source, stored, part)
        return weight.dequantized(dtype)

    def fill_randomly(self, weight: PackedTensor, part: Slice, random: torch.Generator) -> None:
        if len(weight):
            weight.fill_randomly(random, 0.02)

    def linear(self, x: Input, weight: PackedTensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return kernels.packed_linear(x, weight, bias, activation)
        return x.fused_into(kernels.packed_norm_linear, weight, bias, activation)


def _checksum(groups: Tensor) -> int:
    return zlib.crc32(groups.numpy().tobytes())


def _groups_of_each_matrix(slices: Sequence[Slice], groups: list[Tensor], num_matrices: int) -> list[Tensor]:
    """The groups of this rank's columns in each of a stack's matrices, from those of each slice's whole matrix.

    The slices of one matrix, such as a gate and an up projection, share their input, so they must have one order.
    """
    local_groups = []
    for part, all_groups in zip(slices, groups, strict=True):
        columns = part.ranges[1]
        local_groups.append(all_groups[columns.start : columns.stop])
    slices_per_matrix = max(len(slices) // num_matrices, 1)
    for index, part in enumerate(slices):
        first = index - index % slices_per_matrix
        if not local_groups[index].equal(local_groups[first]):
            raise Refusal(
                f"{slices[first].name} and {part.name} have one input and different activation orders.",
                "Use a checkpoint that was quantized with one order for both, or with none.",
            )
    return local_groups[::slices_per_matrix]
