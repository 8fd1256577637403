"""Adapters on linear layers, the head and the embedding."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dist_engine.kernels.invariant import Leaves, fixed_point
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.layers.lora.slots import AdaptedLayer, AdapterSlots, Capacity, FindMatrices
from dist_engine.layers.quantization.base import Gemms
from dist_engine.layers.residual import Input, as_tensor
from dist_engine.layers.source import Slice


def part_of(tensor: Tensor, dim: int, indices: range) -> Tensor:
    return tensor.narrow(dim, indices.start, len(indices)) if indices else tensor.narrow(dim, 0, 0)


class LowRankProduct:
    """Adds x @ a.T @ b.T to an output, with each row's own slot of `a` and `b`."""

    def __init__(
        self, kernels: KernelTable, a: Tensor, b: Tensor, modules: Tensor | None = None, leaves: Leaves | None = None
    ) -> None:
        """`kernels/lora.py` has the shapes. With `leaves`, the output is a row-parallel term in fixed point."""
        self._kernels = kernels.lora
        self._activate = kernels.gated_activation
        self._a = a
        self._b = b
        self._modules = modules
        self._leaves = leaves

    def add_to(self, out: Tensor, x: Tensor, slots: Tensor) -> None:
        if x.numel() == 0 or out.numel() == 0:
            return
        if self._leaves is None:
            self._expand(self._shrink(x, self._a, slots), slots, out)
            return
        for start, stop in pairwise(self._leaves.bounds):
            terms = self._shrink(x[:, start:stop], self._a[..., start:stop], slots)
            out += fixed_point(self._expand(terms, slots, x.new_zeros(out.shape)))

    def added_to_result(self, base: Callable[[], Tensor], x: Tensor, slots: Tensor, activation: str | None) -> Tensor:
        """Return the base layer's result plus the product, with any gated activation applied to the sum.

        The shrink goes first, since the base layer's GEMM can fetch its first weights meanwhile.
        """
        is_empty = x.numel() == 0 or self._b.numel() == 0
        if is_empty or self._leaves is not None:
            out = base().contiguous()
            self.add_to(out, x, slots)
            return self._activate(out, activation) if activation else out
        terms = self._shrink(x, self._a, slots)
        return self._expand(terms, slots, base().contiguous(), activation)

    def _shrink(self, x: Tensor, a: Tensor, slots: Tensor) -> Tensor:
        return self._kernels.shrink(x if x.stride(1) == 1 else x.contiguous(), slots, a)

    def _expand(self, terms: Tensor, slots: Tensor, out: Tensor, activation: str | None = None) -> Tensor:
        return self._kernels.expand(terms, slots, self._b, self._modules, out, activation)


class LinearAdapters(AdaptedLayer):
    """For one GEMM, whose weight is slices of one or more modules.

    a    | q's ranks | k's ranks | v's ranks |  by  this rank's input columns
    b    | q's rows  | k's rows  | v's rows  |  by  rank

    Under TP it needs no collective: a row-parallel layer's term of the update joins its term of the output.
    """

    def __init__(
        self,
        slots: AdapterSlots,
        kernels: KernelTable,
        slices: Sequence[Slice],
        leaves: Leaves | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._slots = slots
        self._slices = slices
        self._rank = slots.config.max_lora_rank
        self.capacities = {
            part.module: Capacity(part.shape, self._rank) for part in slices if slots.config.adapts(part.module)
        }
        # The rows of a module with no slots stay zero in `b`, so they can read any other module's ranks.
        numbers = {module: number for number, module in enumerate(self.capacities)}
        row_modules = [numbers.get(part.module, 0) for part in slices for _ in part.ranges[0]]
        a = slots.allocate(len(numbers) * self._rank, len(slices[0].ranges[1]), dtype=dtype)
        b = slots.allocate(len(row_modules), self._rank, dtype=dtype)
        modules = torch.tensor(row_modules, dtype=torch.int32, device=slots.device) if len(numbers) > 1 else None
        self._product = LowRankProduct(kernels, a, b, modules, leaves)
        self.buffers = [a, b]
        slots.layers.append(self)

    def pack(self, find: FindMatrices, *slot: Tensor) -> None:
        a, b = slot
        a_by_module = dict(zip(self.capacities, a.split(self._rank), strict=True))
        b_by_slice = b.split([len(part.ranges[0]) for part in self._slices])
        for part, b_rows in zip(self._slices, b_by_slice, strict=True):
            matrices = find(part.module)
            if matrices:
                rows, columns = part.ranges
                rank = len(matrices.a)
                a_by_module[part.module][:rank] = part_of(matrices.a, 1, columns)
                b_rows[:, :rank] = part_of(matrices.b, 0, rows)

    def add_to(self, out: Tensor, x: Tensor) -> None:
        self._product.add_to(out, x, self._slots.of_tokens(len(x)))

    def added_to_result(self, base: Callable[[], Tensor], x: Tensor, activation: str | None) -> Tensor:
        return self._product.added_to_result(base, x, self._slots.of_tokens(len(x)), activation)


class AdaptedGemms(Gemms[Any]):
    """A layer's GEMM and its adapters. These need its input and its output, so it fuses no norm or activation."""

    def __init__(self, base: Gemms[Any], adapters: LinearAdapters) -> None:
        self._base = base
        self._adapters = adapters

    def linear(self, x: Input, weight: Any, bias: Tensor | None, activation: str | None = None) -> Tensor:
        x = as_tensor(x)
        return self._adapters.added_to_result(partial(self._base.linear, x, weight, bias), x, activation)


class EmbeddingAdapters(AdaptedLayer):
    """An embedding is a linear layer from a token's one-hot vector, so its shrink is a lookup."""

    def __init__(self, slots: AdapterSlots, kernels: KernelTable, table: Slice, num_rows: int) -> None:
        """`table` is this rank's ids of the embedding, which it pads to `num_rows`."""
        vocab_size, width = table.shape
        rank = slots.config.max_lora_rank
        self._slots = slots
        self._table = table
        self._expand = kernels.lora.expand
        self.capacities = {table.module: Capacity((width, vocab_size), rank)}
        self.buffers = [slots.allocate(num_rows, rank), slots.allocate(width, rank)]
        slots.layers.append(self)

    def pack(self, find: FindMatrices, *slot: Tensor) -> None:
        a, b = slot
        matrices = find(self._table.module)
        assert matrices
        ids = self._table.ranges[0]
        rank = len(matrices.a)
        a[: len(ids), :rank] = part_of(matrices.a, 1, ids).T
        b[:, :rank] = matrices.b

    def add_to(self, embeddings: Tensor, local_ids: Tensor) -> None:
        a, b = self.buffers
        slots = self._slots.of_tokens(len(local_ids))
        shrunk = a[slots.clamp(min=0), local_ids].float()
        self._expand(shrunk[None], slots, b, None, embeddings)
