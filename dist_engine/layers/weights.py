"""Layers declare which slices of which checkpoint tensors they hold. The loader fills them afterwards."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_engine.layers.quantization import UNQUANTIZED, Quantization, QuantizationMethod
from dist_engine.layers.quantization.base import Stack
from dist_engine.layers.source import Slice, WeightSource


class Target(NamedTuple):
    """Where a slice goes, in the form that its method keeps."""

    part: Slice
    method: QuantizationMethod[Any]
    data: Any


class Weights:
    """One rank's weights. On the meta device it only counts. With no `source` at hand, it goes by the config."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization, source: WeightSource | None
    ) -> None:
        self.dtype, self.device, self.quantization, self.source = dtype, device, quantization, source
        self.targets: list[Target] = []
        self.elsewhere: set[str] = set()  # the model's tensors of which this rank holds nothing
        # How the names begin of tensors that go unread here, such as those of other pipeline stages.
        self.skipped_prefixes: tuple[str, ...] = ()
        self.bytes = 0
        self.tensors: list[Tensor] = []  # all that `checksum` covers. Emptied once they are loaded.
        self.checksum: str | None = None  # random weights have none

    def tensor(self, *slices: Slice, padded_to: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """One unquantized tensor that holds these slices, one below the other, and zeros up to `padded_to` rows."""
        height = sum(len(part.ranges[0]) for part in slices)
        tensor = self._allocate((max(height, padded_to), *map(len, slices[0].ranges[1:])), dtype or self.dtype)
        self._aim(slices, UNQUANTIZED, tensor)
        return tensor

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(Slice(name, (size,)), dtype=dtype)

    def method_for(self, slices: Sequence[Slice]) -> QuantizationMethod[Any]:
        """Slices that are stacked are quantized only if all of them are, and in the same format."""
        if not (slices and all(part.ranges[1] for part in slices) and any(part.ranges[0] for part in slices)):
            return UNQUANTIZED
        methods = {self.quantization.method_for(name, self.source) for name in {part.name for part in slices}}
        return methods.pop() if len(methods) == 1 else UNQUANTIZED

    def matrix(self, method: QuantizationMethod[Any], slices: Sequence[Slice], experts: int = 1) -> Any:
        """These slices, one below the other, in the method's own form."""
        matrix = method.create_weight(Stack(slices, experts, self.dtype, self.source), self._allocate)
        self._aim(slices, method, matrix)
        return matrix

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        tensor = torch.zeros(shape, dtype=dtype, device=self.device)  # zeros, so that padding has one checksum
        self.tensors.append(tensor)
        return tensor

    def _aim(self, slices: Sequence[Slice], method: QuantizationMethod[Any], whole: Any) -> None:
        row = 0
        for part in slices if self.device.type != "meta" else ():
            self.targets.append(Target(part, method, whole[row : (row := row + len(part.ranges[0]))]))

    def fill_randomly(self) -> None:
        """Seeded by slice, so that ranks that hold the same slice, and replicas, agree."""
        random = torch.Generator(self.device)
        for part, method, data in self.targets:
            method.fill_randomly(data, part, random.manual_seed(zlib.crc32(repr(part).encode())))
