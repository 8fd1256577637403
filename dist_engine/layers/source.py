"""A checkpoint as the layers see it: the slices that they ask for, and the tensors that those come from."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slice:
    """Some rows and columns of a tensor, under the name that Llama and Qwen checkpoints would give it."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: range | None = None  # None is all
    columns: range | None = None
    # An unquantized tensor holds its stored values times `factor`, plus `offset`.
    factor: float = field(default=1.0, repr=False)
    offset: float = field(default=0.0, repr=False)
    num_ids: int = field(default=0, repr=False)  # if it is a table of ids, they are below this

    @cached_property
    def ranges(self) -> tuple[range, ...]:
        """The indices that it takes in each dimension."""
        chosen = zip(chain((self.rows, self.columns), repeat(None)), self.shape, strict=False)
        return tuple(range(size) if part is None else part for part, size in chosen)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_multiplier(self) -> bool:
        """Whether it scales its input, as a norm's weight does, so that random values for it should be near 1."""
        return "norm" in self.name or self.name.endswith(("scale", "scalar"))


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies: a whole stored tensor, or some rows of it, or of one expert's matrix in it."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # under safetensors' name
    expert: tuple[int, ...] = ()  # its index, if the stored tensor holds all the experts
    first_row: int = 0
    row_step: int = 1  # 2 where a gate's rows alternate with the others
    transposed: bool = False  # saved as [in, out]. `shape` and the rows are still those of [out, in].
    packed: bool = False  # its items each hold several weights, and `shape` counts the weights


class WeightSource(Protocol):
    """A checkpoint's tensors."""

    def find(self, name: str) -> Stored | None:
        """A tensor, by the name that a `Slice` gives it."""

    def find_key(self, key: str) -> Stored | None:
        """A whole tensor, by the name that it was saved under."""

    def host_tensors(self, prefix: str) -> dict[str, Stored]:
        """The tensors of an n-gram embedding whose names begin so, by the rest of their names."""

    def read(self, stored: Stored, *ranges: range) -> Tensor:
        """These rows and columns in their stored type, or with no ranges the whole saved tensor."""

    def read_dequantized(self, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        """A slice as plain numbers, whatever format it is saved in."""

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """What a layer's keys and values are divided by in an FP8 cache."""
