"""A checkpoint as the layers see it: the slices that they ask for, and the tensors that those come from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slice:
    """Rows and columns of a tensor, under the name that Llama and Qwen checkpoints would give it. None is all."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    # An unquantized tensor holds its stored values times `factor`, plus `offset`.
    factor: float = field(default=1.0, repr=False)
    offset: float = field(default=0.0, repr=False)

    @property
    def ranges(self) -> tuple[range, ...]:
        chosen = zip((self.rows, self.columns, None), self.shape, strict=False)
        return tuple(range(size) if part is None else part for part, size in chosen)


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies: a whole stored tensor, or some rows of it, or of one expert's matrix in it."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # under safetensors' name
    expert: tuple[int, ...] = ()
    first_row: int = 0
    row_step: int = 1  # 2 where a gate's rows alternate with the others
    transposed: bool = False  # saved as [in, out]. `shape` and the rows are still those of [out, in].
    packed: bool = False  # its items each hold several weights, and `shape` counts the weights


class WeightSource(Protocol):
    def find(self, name: str) -> Stored | None:
        """By the name that a `Slice` gives it."""

    def find_key(self, key: str) -> Stored | None:
        """A whole tensor, by the name that it was saved under."""

    def read(self, stored: Stored, *ranges: range) -> Tensor:
        """As it is stored: these rows and columns, or with no ranges the whole saved tensor."""

    def read_dequantized(self, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor: ...

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """What a layer's keys and values are divided by in an FP8 cache."""
