"""Layers declare which slices of which checkpoint tensors they hold. The loader fills them afterwards."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor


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


class Weights:
    """One rank's weights. On the meta device it only counts."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.targets: list[tuple[Slice, Tensor]] = []
        self.elsewhere: set[str] = set()  # the model's tensors of which this rank holds nothing
        self.bytes = 0

    def declare(self, *slices: Slice, padded_to: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds these slices, one below the other, and zeros up to `padded_to` rows."""
        heights = [len(part.ranges[0]) for part in slices]
        shape = (max(sum(heights), padded_to), *map(len, slices[0].ranges[1:]))
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        tensor[sum(heights) :] = 0
        self.targets += zip(slices, tensor[: sum(heights)].split(heights), strict=True)
        self.bytes += tensor.nbytes
        return tensor

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.declare(Slice(name, (size,)), dtype=dtype)

    def fill_randomly(self) -> None:
        """Seeded by slice, so that ranks that hold the same slice, and replicas, agree."""
        random = torch.Generator(self.device)
        for part, target in self.targets:
            random.manual_seed(zlib.crc32(repr(part).encode()))
            target.normal_(1.0 if "norm" in part.name else 0.0, 0.02, generator=random)
