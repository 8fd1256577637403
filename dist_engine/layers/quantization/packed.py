"""What the 4-bit formats share. Each reads its own packing, and all are repacked into the kernels' one layout.

There, equally many neighbouring columns share a scale. A rank's columns that start inside a group get smaller groups,
with the scales repeated. Under activation order the columns are sorted by group, and the inputs gathered to match.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.errors import Refusal
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.packed import BLOCK, SYMMETRIC_ZERO, Allocate, Codes, Kind, PackedTensor, nibbles, padded
from dist_engine.layers.quantization.base import QuantizationMethod, Stack, prove_weight_only
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice, Stored, WeightSource

_GROUPS = (128, 64, 32, 16)


class Saved(NamedTuple):
    """Reads a matrix, and what is saved beside it, onto the device that unpacks it."""

    source: WeightSource
    stored: Stored
    device: torch.device

    def read(self, tensor: Stored | None, rows: range, *columns: range, transposed: bool = False) -> Tensor:
        """From a tensor that has a row, or with `transposed` a column, for each of the matrix's rows."""
        assert tensor is not None
        shape = tensor.shape[len(self.stored.expert) :]
        aimed = replace(self.stored, file=tensor.file, key=tensor.key, shape=shape, transposed=transposed)
        return self.source.read(aimed, rows, *columns).to(self.device)

    def codes(self, rows: range, columns: range, per_item: int, transposed: bool = False) -> Tensor:
        """Of a matrix whose items each hold so many neighbouring columns."""
        items = self.source.find_key(self.stored.key)
        return _unpacked(lambda own: self.read(items, rows, own, transposed=transposed), columns, per_item)

    def packed_rows(
        self,
        tensor: Stored | None,
        rows: range,
        columns: range,
        transposed: bool = False,
        unpack: Callable[[Tensor], Tensor] = nibbles,
    ) -> Tensor:
        """From a tensor whose words each hold 8 of the matrix's rows."""
        assert tensor is not None
        aimed, first = replace(tensor, transposed=transposed), self.stored.first_row
        rows = range(first + rows.start, first + rows.stop)
        return _unpacked(lambda own: self.source.read(aimed, own, columns).to(self.device).T, rows, 8, unpack).T


def _unpacked(
    read: Callable[[range], Tensor], wanted: range, per_item: int, unpack: Callable[[Tensor], Tensor] = nibbles
) -> Tensor:
    first, skipped = divmod(wanted.start, per_item)
    items = read(range(first, padded(wanted.stop, per_item) // per_item))
    return unpack(items).flatten(1)[:, skipped : skipped + len(wanted)]


class PackedMethod(QuantizationMethod[PackedTensor]):
    alignment = BLOCK

    def __init__(self, name: str, kind: Kind, group: int, activation_order: bool = False) -> None:
        """A `group` of 0 is the whole row."""
        self._name, self._kind, self._group, self._activation_order = name, kind, group, activation_order

    @abstractmethod
    def read_codes(self, saved: Saved, rows: range, columns: range) -> Codes:
        """With the scales and zero points of all the rows' groups."""

    def find_groups(self, stored: Stored, source: WeightSource) -> Stored | None:
        """The tensor that gives each column's group, if one is saved."""
        return None

    def count_groups(self, stored: Stored) -> int:
        return padded(stored.shape[1], self._group) // self._group if self._group else 1

    def prepare(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        group = next((size for size in _GROUPS if self._group % size == 0), _GROUPS[-1])
        if why := prove_weight_only(self._kind, group, device, dtype):
            return [f"Weights are {self._name}, dequantized a layer at a time: {why}"]
        return [f"Weights are {self._name}, with weight-only GEMMs"]

    def _groups(self, part: Slice, stored: Stored | None, source: WeightSource | None) -> Tensor | None:
        """The group of each of the slice's columns, if they have to be sorted."""
        columns, width, groups = part.ranges[1], part.shape[1], None
        if not self._group:
            return None
        in_turn = _in_turn(width, self._group)
        if source is None:
            groups = _shuffled(width, self._group) if self._activation_order else None
        elif stored and stored.shape == part.shape and (saved := self.find_groups(stored, source)):
            groups = source.read(saved).long()
            if groups.min() < 0 or groups.max() > in_turn[-1]:
                raise Refusal(f"Tensor {saved.key} names a group that has no scale.", "Download or copy it again.")
        if groups is not None and not groups.equal(in_turn):
            return groups[columns.start : columns.stop]
        return (
            None if math.gcd(self._group, columns.start) % _GROUPS[-1] == 0 else in_turn[columns.start : columns.stop]
        )

    def create_weight(self, stack: Stack, allocate: Allocate) -> PackedTensor:
        source, slices = stack.source, stack.slices if stack.source else stack.slices[:1]
        groups = [self._groups(part, source.find(part.name) if source else None, source) for part in slices]
        if all(each is None for each in groups):
            group = math.gcd(self._group, stack.columns.start, BLOCK) if self._group else BLOCK
            return PackedTensor.empty(self._kind, stack.height, len(stack.columns), group, stack.dtype, allocate)
        own = [self._or_in_turn(each, part) for each, part in zip(groups, slices, strict=True)]
        step = max(len(slices) // stack.matrices, 1)
        for index, each in enumerate(own):
            if not each.equal(own[first := index - index % step]):
                raise Refusal(
                    f"{slices[first].name} and {slices[index].name} have one input and different activation orders.",
                    "Use a checkpoint that was quantized with one order for both, or with none.",
                )
        return self._create_sorted(stack, own[::step], allocate)

    def _or_in_turn(self, groups: Tensor | None, part: Slice) -> Tensor:
        columns = part.ranges[1]
        return _in_turn(part.shape[1], self._group)[columns.start : columns.stop] if groups is None else groups

    def _create_sorted(self, stack: Stack, groups: list[Tensor], allocate: Allocate) -> PackedTensor:
        """Under TP a rank has only some columns of each group. Smaller groups need less padding, and more scales."""
        counts, sizes = (
            [each.bincount() for each in groups],
            [size for size in _GROUPS if self._kind != "fp4" or size <= 32],
        )
        depths = {size: padded(max(int(_lengths(each, size).sum()) for each in counts)) for size in sizes}
        group = min(sizes, key=lambda size: depths[size] * (0.5 + 4 / size))
        order = allocate((stack.matrices, depths[group]), torch.int32)
        # Now, since the layers run once before they are loaded, to name their kernels.
        columns = (_sorted(each, group)[0].clamp_(min=0) for each in groups)
        order.copy_(torch.stack([F.pad(each, (0, depths[group] - len(each))) for each in columns]))
        shape = stack.height, len(stack.columns)
        return PackedTensor.empty(self._kind, *shape, group, stack.dtype, allocate, order.squeeze(0))

    def load(self, weight: PackedTensor, source: WeightSource, stored: Stored, part: Slice) -> None:
        (rows, columns), device = part.ranges, weight.words.device
        codes, scales, zeros, factor = self.read_codes(Saved(source, stored, device), rows, columns)
        if weight.order is None:
            owners = torch.arange(columns.start, columns.stop, weight.group, device=device)
            owners //= self._group or part.shape[1]
        else:
            groups = self._or_in_turn(self._groups(part, stored, source), part)
            order, owners = (each.to(device) for each in _sorted(groups, weight.group))
            nothing = 0 if self._kind == "fp4" else SYMMETRIC_ZERO
            padding = nothing if zeros is None else zeros[:, owners.repeat_interleave(weight.group)]
            codes = codes[:, order].where(order >= 0, padding)
        weight.fill(Codes(codes, scales[:, owners], None if zeros is None else zeros[:, owners], factor))

    def read_dequantized(self, source: WeightSource, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        stack = Stack([part], 1, torch.float32, source)
        weight = self.create_weight(stack, lambda shape, kind: torch.empty(shape, dtype=kind))
        self.load(weight, source, stored, part)
        return weight.dequantized(dtype)

    def fill_randomly(self, weight: PackedTensor, part: Slice, random: torch.Generator) -> None:
        if len(weight):
            weight.fill_randomly(random, 0.02)

    def linear(self, x: Input, weight: PackedTensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return kernels.packed_linear(x, weight, bias, activation)
        return x.fused_into(kernels.packed_norm_linear, weight, bias, activation)


@cache
def _in_turn(width: int, group: int) -> Tensor:
    return torch.arange(width) // group


@cache
def _shuffled(width: int, group: int) -> Tensor:
    """An activation order for `plan` and for random weights, which needs about as much padding as a real one."""
    return torch.randperm(width, generator=torch.Generator().manual_seed(0)) // group


def _lengths(counts: Tensor, size: int) -> Tensor:
    return counts + -counts % size


def _sorted(groups: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The columns by group, each padded with -1 to a multiple of `size`. Then the group of each `size` of them."""
    counts, columns = groups.bincount(), groups.argsort(stable=True)
    lengths = _lengths(counts, size)
    padding_before = (lengths - counts).cumsum(0) - (lengths - counts)
    order = torch.full([int(lengths.sum())], -1)
    order[torch.arange(len(groups)) + padding_before[groups[columns]]] = columns
    return order, torch.repeat_interleave(lengths // size)
