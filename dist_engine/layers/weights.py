"""Layers declare which slices of which checkpoint tensors they hold. The loader fills them afterwards."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_engine.config.vision import TOWER_PREFIX
from dist_engine.layers.quantization import UNQUANTIZED, Quantization, QuantizationMethod
from dist_engine.layers.quantization.base import Stack
from dist_engine.layers.source import Slice, WeightSource
from dist_engine.parallel.virtual_memory import Region


class Target(NamedTuple):
    """Where a slice goes, in the form that its method keeps."""

    part: Slice
    method: QuantizationMethod[Any]
    data: Any


class Weights:
    """Allocates one rank's weights, and lists the slices that belong in them.

    On the meta device it only counts bytes. With no `source`, the config alone decides each matrix's format.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization,
        source: WeightSource | None,
        region: Region | None = None,
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.quantization = quantization
        self.source = source
        self._region = region  # which the tensors come from, under --enable-sleep-mode
        self.targets: list[Target] = []
        self.elsewhere: set[str] = set()  # the model's tensors of which this rank holds nothing
        # The prefixes of the tensors that are not read here, such as those of other pipeline stages. A tower
        # can have some that no image passes through.
        self.skipped_prefixes: tuple[str, ...] = (TOWER_PREFIX,)
        self.bytes = 0
        self.count = 0  # of single weights, without their scales
        # The routed experts' part of those two.
        self.expert_bytes = 0
        self.expert_count = 0
        self.tensors: list[Tensor] = []  # all that `checksum` covers
        self.cache_scales: dict[tuple[str, str], float] = {}  # of an FP8 cache, by attention layer and "k" or "v"
        self.checksum: str | None = None  # random weights have none

    def tensor(self, *slices: Slice, padded_to: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """One unquantized tensor that holds these slices, one below the other, and zeros up to `padded_to` rows."""
        height = sum(len(part.ranges[0]) for part in slices)
        row_shape = [len(indices) for indices in slices[0].ranges[1:]]
        tensor = self._allocate((max(height, padded_to), *row_shape), dtype or self.dtype)
        self.count += tensor.numel()
        self._add_targets(slices, UNQUANTIZED, tensor)
        return tensor

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(Slice(name, (size,)), dtype=dtype)

    def method_for(self, slices: Sequence[Slice]) -> QuantizationMethod[Any]:
        """The method for a stack of slices. It is quantized only if all of them are, and in the same format."""
        has_rows = any(part.ranges[0] for part in slices)
        has_columns = all(part.ranges[1] for part in slices)
        if not (has_rows and has_columns):
            return UNQUANTIZED
        names = {part.name for part in slices}
        methods = {self.quantization.method_for(name, self.source) for name in names}
        return methods.pop() if len(methods) == 1 else UNQUANTIZED

    def stand_ins(self, experts: Sequence[str], matrices: tuple[str, ...]) -> Sequence[str]:
        """The names to declare these experts under. While only counting, the first of alike ones stands for all.

        `plan` counts many layouts of a model, whose experts have tens of thousands of matrices.
        """
        is_counting = self.device.type == "meta" and self.source is None
        if is_counting and self.quantization.are_configured_alike(experts, matrices):
            return list(experts[:1]) * len(experts)
        return experts

    def matrix(self, method: QuantizationMethod[Any], slices: Sequence[Slice], experts: int | None = None) -> Any:
        """These slices, one below the other, in the method's own form. `experts` is how many routed ones they make."""
        bytes_before = self.bytes
        stack = Stack(slices, experts or 1, self.dtype, self.source)
        matrix = method.create_weight(stack, self._allocate)
        count = stack.height * len(stack.columns)
        self.count += count
        if experts:
            self.expert_count += count
            self.expert_bytes += self.bytes - bytes_before
        self._add_targets(slices, method, matrix)
        return matrix

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        # Zeros, so that padding has one checksum.
        if self._region:
            tensor = self._region.zeros(shape, dtype)
        else:
            tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        self.tensors.append(tensor)
        return tensor

    def drop(self, name: str, tensor: Tensor) -> None:
        """Forget a loaded tensor that only repeats another."""
        self.bytes -= tensor.nbytes
        self.tensors = [kept for kept in self.tensors if kept is not tensor]
        self.targets = [target for target in self.targets if target.part.name != name]

    def _add_targets(self, slices: Sequence[Slice], method: QuantizationMethod[Any], whole: Any) -> None:
        """Note which rows of `whole` each slice is to be loaded into."""
        if self.device.type == "meta":
            return
        start = 0
        for part in slices:
            stop = start + len(part.ranges[0])
            self.targets.append(Target(part, method, whole[start:stop]))
            start = stop

    def fill_randomly(self) -> None:
        """Make dummy weights. Each slice has its own seed, so that all ranks and replicas that hold it agree."""
        random = torch.Generator(self.device)
        for part, method, data in self.targets:
            random.manual_seed(zlib.crc32(repr(part).encode()))
            method.fill_randomly(data, part, random)
