"""Layers declare which slices of which checkpoint tensors they hold. The loader fills them afterwards."""

import math
import re
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_engine.config.model import Fp8Spec
from dist_engine.kernels.fp8 import FP8, Fp8Tensor, Matrix
from dist_engine.parallel.layout import ceil_div, split_width


@dataclass(frozen=True)
class Slice:
    """Rows and columns of a tensor, under the name that Llama and Qwen checkpoints would give it. None is all."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None

    @property
    def ranges(self) -> tuple[range, ...]:
        chosen = zip((self.rows, self.columns), self.shape, strict=False)
        return tuple(range(size) if part is None else part for part, size in chosen)


class Catalog:
    """What the layers must know of a checkpoint before it is read. With none at hand, this goes by the config."""

    has_head = False

    def __init__(self, fp8: Fp8Spec | None) -> None:
        self.fp8 = fp8
        self._ignored = re.compile("|".join(fp8.ignored)) if fp8 and fp8.ignored else None

    def is_quantized(self, name: str) -> bool:
        return self.fp8 is not None and not (self._ignored and self._ignored.match(name.removesuffix(".weight")))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """What a layer's keys and values are divided by in an FP8 cache."""
        return 1.0, 1.0

    def group(self, columns: range) -> int:
        """How many of these columns, from their first, always share a scale. A slice can start inside a block."""
        return math.gcd(self.fp8.block[1], columns.start) if self.fp8 and self.fp8.block else max(len(columns), 1)

    def split_width(self, width: int, parts: int) -> list[range]:
        """Along the scales' blocks, unless those are too few to share out evenly."""
        block = self.fp8.block[1] if self.fp8 and self.fp8.block else 16
        return split_width(width, parts, block if width >= 4 * block * parts else min(block, 32))


class Weights:
    """One rank's weights. On the meta device it only counts."""

    def __init__(self, dtype: torch.dtype, device: torch.device, catalog: Catalog) -> None:
        self.dtype, self.device, self.catalog = dtype, device, catalog
        self.targets: list[tuple[Slice, Matrix]] = []
        self.elsewhere: set[str] = set()  # the model's tensors of which this rank holds nothing
        self.bytes = 0

    def declare(self, *slices: Slice, padded_to: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds these slices, one below the other, and zeros up to `padded_to` rows."""
        height = sum(len(part.ranges[0]) for part in slices)
        tensor = self._allocate((max(height, padded_to), *map(len, slices[0].ranges[1:])), dtype or self.dtype)
        tensor[height:] = 0
        self._aim(slices, tensor)
        return tensor

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.declare(Slice(name, (size,)), dtype=dtype)

    def matrix(self, *slices: Slice) -> Matrix:
        """As `declare`, but in 8 bits if all the slices are stored so, or are to be converted."""
        height, columns = sum(len(part.ranges[0]) for part in slices), slices[0].ranges[1]
        if not (height and columns and all(self.catalog.is_quantized(part.name) for part in slices)):
            return self.declare(*slices)
        group = self.catalog.group(columns)
        scales = self._allocate((ceil_div(len(columns), group), height), torch.float32)
        self._aim(slices, matrix := Fp8Tensor(self._allocate((height, len(columns)), FP8), scales, group))
        return matrix

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _aim(self, slices: tuple[Slice, ...], whole: Matrix) -> None:
        row = 0
        for part in slices if self.device.type != "meta" else ():
            self.targets.append((part, whole[row : (row := row + len(part.ranges[0]))]))

    def fill_randomly(self) -> None:
        """Seeded by slice, so that ranks that hold the same slice, and replicas, agree."""
        random = torch.Generator(self.device)
        for part, target in self.targets:
            random.manual_seed(zlib.crc32(repr(part).encode()))
            if isinstance(target, Fp8Tensor):
                target.values.copy_(torch.randn(target.shape, generator=random, device=self.device) * 50)
                target.scales.fill_(0.02 / 50)
            else:
                target.normal_(1.0 if "norm" in part.name else 0.0, 0.02, generator=random)
