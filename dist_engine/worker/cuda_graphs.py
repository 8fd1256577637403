"""All of the engine's CUDA graphs: their capture, their replay, and their proof before the first request.

| Step | Runs as |
| --- | --- |
| Decode, with or without drafts | One graph, collectives included. Small batches are also sampled in a graph. |
| Any other small step | Piecewise graphs of everything but attention, whose shapes differ from step to step |
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.cache import StateSpec
from dist_engine.buffers import Buffers
from dist_engine.errors import Refusal
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.models.base import Model
from dist_engine.parallel.groups import Group
from dist_engine.step import SchedulerOutput
from dist_engine.worker.batch_builder import BatchBuilder, KeptPlans, StepMetadata

T = TypeVar("T")
# A step of so many decodes that changes no request. If the flag is set, they differ in their tokens and lengths.
DummyDecodes = Callable[[int, bool], SchedulerOutput]

# Close where padding costs the most: up to 16 rows a step reads weights, and later it computes.
_DECODE_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
_PIECEWISE_SIZES = (16, 32, *range(64, 513, 64))
# With more requests, the host no longer holds up a step.
_LARGEST_SAMPLED = 32
# Relative, for the median token and the worst. The same kernels run, so only a collective's order of sums can differ.
_TYPICAL_ERROR, _WORST_ERROR = 0.1, 0.5


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector could destroy a closed engine's graphs, which CUDA forbids on a thread that is capturing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphPool:
    """Its graphs share their memory, so only one may run at a time, and its outputs last until the next."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """`work` must have run before with these shapes, so that nothing is left to compile."""
        (graph,), result = self.capture_piecewise(work)
        return graph, result

    def capture_piecewise(self, work: Callable[[], T]) -> tuple[list[torch.cuda.CUDAGraph], T]:
        """`work` can call `cut`. The graphs must be replayed in order."""
        self._graphs: list[torch.cuda.CUDAGraph] = []
        torch.cuda.synchronize()
        # torch.cuda.graph would also empty the allocator's cache, for every graph.
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            torch.cuda.current_blas_handle()  # allocates this stream's cuBLAS workspace outside the pool
            self.cut()
            try:
                result = work()
            finally:
                self._graphs[-1].capture_end()
        return self._graphs, result

    def cut(self) -> None:
        """End one graph, and begin the next."""
        if self._graphs:
            self._graphs[-1].capture_end()
        self._graphs.append(torch.cuda.CUDAGraph())
        # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")


class Replayed(NamedTuple):
    name: str
    seen: Tensor  # [tokens, width]
    eager: Tensor


def prove(replays: Iterator[Replayed], tp: Group) -> None:
    """Refuse a graph that differs from its eager step, or between the ranks, which must all sample alike."""
    for name, seen, eager in replays:
        for other, wanted in (("an eager step", eager), ("TP rank 0", tp.all_gather(seen)[0])):
            # A model that overflows on the dummy tokens does so in both.
            ours, theirs = (x.float().nan_to_num(0.0, 0.0, 0.0) for x in (seen, wanted))
            errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-6)
            if errors.median() > _TYPICAL_ERROR or errors.max() > _WORST_ERROR:
                raise Refusal(
                    f"On TP rank {tp.rank}, the CUDA graph of {name} differs from {other}, "
                    f"by a relative error of up to {errors.max():.2g}.",
                    "To start, use --enforce-eager. With several ranks, NCCL_DEBUG=INFO shows how they are linked.",
                )


def _size_for(sizes: list[int], tokens: int) -> int | None:
    index = bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None


@dataclass(frozen=True)
class _DecodeGraph:
    graph: torch.cuda.CUDAGraph
    hidden: Tensor
    batch: ForwardBatch  # keeps alive the tensors that the graph reads
    plans: KeptPlans


class DecodeGraphs:
    def __init__(self, model: Model, builder: BatchBuilder, device: torch.device, most_tokens: int) -> None:
        self._model, self._builder, self._buffers = model, builder, Buffers(device, persistent=True)
        self.sizes = sorted({min(size, most_tokens) for size in _DECODE_SIZES})
        self.graphs: dict[int, _DecodeGraph] = {}

    def capture(self, dummy: DummyDecodes, report: Callable[[float], None]) -> Iterator[Replayed]:
        """Captures at once. Each graph is replayed as the result is read, on other inputs than it was captured with."""
        pool, eager = GraphPool(), {}
        # Largest first, so that the smaller ones fit in the buffers and the pool.
        for size in reversed(self.sizes):
            warm_up = self._builder.for_decode_graph(dummy(size, True), size, self._buffers, {})
            # A copy, since an earlier pipeline stage returns the buffer that the graph writes too.
            eager[size], plans = self._model.forward(warm_up).clone(), KeptPlans()
            batch = self._builder.for_decode_graph(dummy(size, False), size, self._buffers, plans)
            self.graphs[size] = _DecodeGraph(*pool.capture(partial(self._model.forward, batch)), batch, plans)
            report(len(self.graphs) / len(self.sizes))
        return (Replayed(f"{size} decodes", self.replay(dummy(size, True), size), eager[size]) for size in self.sizes)

    def size_for(self, step: SchedulerOutput) -> int | None:
        """Under expert parallelism, all replicas decide alike."""
        if step.across_dp is None:
            return self.size_of(step.num_tokens) if step.only_decodes else None
        if not all(size.only_decodes for size in step.across_dp):
            return None
        return self.size_of(max(size.num_tokens for size in step.across_dp))

    def size_of(self, tokens: int) -> int | None:
        return _size_for(self.sizes, tokens)

    def replay(self, step: SchedulerOutput, size: int) -> Tensor:
        chosen = self.graphs[size]
        self._builder.for_decode_graph(step, size, self._buffers, chosen.plans)
        chosen.graph.replay()
        return chosen.hidden


class _GraphBreak:
    """Stands for a cache group's attention in piecewise graphs. All its layers hand over through the same buffers.

    The group None is that of the recurrent states. The first `num_inputs` arguments of `attend` have a row for each
    token. The others, such as the layer's cache, are the same in every step.
    """

    def __init__(
        self,
        group: int | None,
        num_inputs: int,
        outputs: Tensor,
        on_break: Callable[["_GraphBreak", tuple[Any, ...]], None],
    ) -> None:
        self.group = group
        self.inputs: list[Tensor] = []
        self.outputs = outputs
        self._num_inputs = num_inputs
        self._on_break = on_break

    def attend(self, *arguments: Any) -> Tensor:
        inputs = arguments[: self._num_inputs]
        count = len(inputs[0])
        if not self.inputs:  # in the first warm-up
            self.inputs = [self._new_buffer(x) for x in inputs]
        for buffer, x in zip(self.inputs, inputs, strict=True):
            buffer[:count] = x
        self._on_break(self, arguments[self._num_inputs :])
        return self.outputs[:count]

    def _new_buffer(self, x: Tensor) -> Tensor:
        """Return room for the largest `x`. The delta net's kernels are compiled for its stride, which stays."""
        if self.group is None:
            return x.new_zeros(len(self.outputs), x.stride(0))[:, : x.shape[1]]
        return x.new_zeros(len(self.outputs), *x.shape[1:])


@dataclass
class _Pieces:
    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    breaks: list[tuple[_GraphBreak, tuple[Any, ...]]] = field(default_factory=list)  # between each two graphs
    hidden: Tensor = field(default_factory=Tensor)


class PiecewiseGraphs:
    """For small steps that hold a prefill, whose hundreds of launches would take longer than their work."""

    def __init__(
        self, model: Model, builder: BatchBuilder, device: torch.device, most_tokens: int, state: StateSpec | None
    ) -> None:
        self._model, self._builder, self._buffers = model, builder, Buffers(device, persistent=True)
        self.sizes = list(_PIECEWISE_SIZES[: bisect_left(_PIECEWISE_SIZES, most_tokens) + 1])
        self._pieces: dict[int, _Pieces] = {}
        self._capturing: _Pieces | None = None
        zeros = partial(torch.zeros, self.sizes[-1], dtype=model.context.weights.dtype, device=device)
        outputs = {n: zeros(*shapes.output_shape, dtype=shapes.output_dtype) for n, shapes in builder.shapes.items()}
        self._breaks = StepMetadata(
            {n: _GraphBreak(n, 1, each, self._cut) for n, each in outputs.items()},
            _GraphBreak(None, 2, zeros(state.heads * state.spec.value_dim), self._cut) if state else None,
        )

    def capture(self, dummy: DummyDecodes) -> Iterator[Replayed]:
        """As `DecodeGraphs.capture`. Attention, which the checker has proven, is left out of the comparison."""
        self._pool, eager = GraphPool(), {}
        for size in reversed(self.sizes):
            eager[size] = self._model.forward(self._batch(dummy(size, True), size)).clone()
            batch = self._batch(dummy(size, False), size)
            pieces = self._pieces[size] = self._capturing = _Pieces()
            pieces.graphs, pieces.hidden = self._pool.capture_piecewise(partial(self._model.forward, batch))
            self._capturing = None
        return (Replayed(f"{n} mixed tokens", self._replay_alone(dummy(n, True), n), eager[n]) for n in self.sizes)

    def _batch(self, step: SchedulerOutput, size: int) -> ForwardBatch:
        return self._builder.for_piecewise_graph(step, size, self._buffers, self._breaks)

    def _cut(self, where: _GraphBreak, operands: tuple[Any, ...]) -> None:
        if self._capturing:
            self._capturing.breaks.append((where, operands))
            self._pool.cut()

    def _replay_alone(self, step: SchedulerOutput, size: int) -> Tensor:
        self._batch(step, size)
        for graph in self._pieces[size].graphs:
            graph.replay()
        return self._pieces[size].hidden

    def size_for(self, step: SchedulerOutput) -> int | None:
        return _size_for(self.sizes, step.num_tokens)

    def replay(self, step: SchedulerOutput, size: int) -> Tensor:
        pieces, count = self._pieces[size], step.num_tokens
        self._batch(step, size)
        pieces.graphs[0].replay()
        metadata = self._builder.metadata(step)
        attention: dict[Any, Any] = {**metadata.groups, None: metadata.states}
        for (where, operands), graph in zip(pieces.breaks, pieces.graphs[1:], strict=True):
            inputs = [buffer[:count] for buffer in where.inputs]
            where.outputs[:count] = attention[where.group].attend(*inputs, *operands)
            graph.replay()
        return pieces.hidden[:count]


class SamplerGraphs:
    """From a small decode graph's hidden states to this rank's logits and the tokens, for one way to `sample`."""

    def __init__(
        self, name: str, head: Callable[[Tensor], Tensor], sample: Callable[..., Tensor], device: torch.device
    ) -> None:
        self._name, self._head, self._sample, self._buffers = name, head, sample, Buffers(device, persistent=True)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}

    def capture(
        self,
        decode: DecodeGraphs,
        dummy: DummyDecodes,
        padding: Callable[[int], list[np.ndarray]],
        gather: Callable[[Tensor], Tensor],
    ) -> Iterator[Replayed]:
        """Captures each graph as the result is read. `padding` gives the sampler's inputs for so many spare rows."""
        pool = GraphPool()
        for size in (size for size in reversed(decode.sizes) if size <= _LARGEST_SAMPLED):
            hidden, inputs = decode.replay(dummy(size, True), size), self._buffers.upload("sampling", *padding(size))
            eager_logits, _ = self._run(hidden, inputs)
            self.graphs[size] = pool.capture(partial(self._run, hidden, inputs))
            logits, tokens = self.replay(size, padding(size))
            yield Replayed(f"the logits of {size} requests", gather(logits), gather(eager_logits))
            eager_tokens = self._sample(logits, *inputs)
            yield Replayed(f"{self._name} for {size} requests", tokens[:, None], eager_tokens[:, None])

    def _run(self, hidden: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits = self._head(hidden)
        return logits, self._sample(logits, *inputs)

    def replay(self, size: int, inputs: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        graph, results = self.graphs[size]
        self._buffers.upload("sampling", *inputs)
        graph.replay()
        return results
