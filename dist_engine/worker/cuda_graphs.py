"""All of the engine's CUDA graphs: their capture, their replay, and their proof before the first request.

| Step | Runs as |
| --- | --- |
| Decode, with or without drafts | One graph, collectives included. Small batches are also sampled in a graph. |
| Decode whose requests share keys | The same, from a second set of graphs, which spares other steps its launches |
| Any other small step | Piecewise graphs of everything but the mixers, whose shapes differ from step to step |
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.metadata import KeptPlans
from dist_engine.buffers import Buffers
from dist_engine.kernels.proof import Proof
from dist_engine.layers.forward_batch import ForwardBatch, Mixer
from dist_engine.models.base import Model
from dist_engine.parallel.groups import Group
from dist_engine.parallel.workload import max_graph_tokens
from dist_engine.step import SchedulerOutput
from dist_engine.worker.batch_builder import BatchBuilder

T = TypeVar("T")


class DummyDecodes(NamedTuple):
    """Each makes a step of so many decodes that changes no request."""

    alike: Callable[[int], SchedulerOutput]  # to capture with
    varied: Callable[[int], SchedulerOutput]  # with other tokens and lengths, to prove with


# Close where padding costs the most: up to 16 rows a step reads weights, and later it computes.
_DECODE_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
_PIECEWISE_SIZES = (16, 32, *range(64, 513, 64))
# With more requests, the host no longer holds up a step.
_LARGEST_SAMPLED = 32
# Relative, for the median token and the worst. The same kernels run, so only a collective's order of sums can differ.
_TYPICAL_ERROR = 0.1
_WORST_ERROR = 0.5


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
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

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
    """A graph's result, beside that of the same step without a graph."""

    name: str
    seen: Tensor  # [tokens, width]
    eager: Tensor


def prove_graphs(replays: Iterable[Replayed], tp: Group) -> None:
    """Refuse a graph that differs from its eager step, or between the ranks, which must all sample alike."""
    for name, seen, eager in replays:
        references = {"an eager step": eager, "TP rank 0": tp.all_gather(seen)[0]}
        for other, wanted in references.items():
            for statistic, tolerance in ((torch.max, _WORST_ERROR), (torch.median, _TYPICAL_ERROR)):
                Proof(
                    name=f"On TP rank {tp.rank}, the CUDA graph of {name}",
                    run=seen.float,
                    reference=wanted.float,
                    tolerance=tolerance,
                    measure=partial(_token_error, statistic),
                    if_wrong=f"differs from {other}, by a relative error of {{error:.2g}}",
                    remedy="To start, use --enforce-eager. With several ranks, NCCL_DEBUG=INFO shows how they are "
                    "linked.",
                ).check()


def _token_error(statistic: Callable[[Tensor], Tensor], seen: Tensor, wanted: Tensor) -> float:
    # A model that overflows on the dummy tokens does so in both.
    seen = seen.nan_to_num(0.0, 0.0, 0.0)
    wanted = wanted.nan_to_num(0.0, 0.0, 0.0)
    errors = (seen - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-6)
    return float(statistic(errors.nan_to_num(0.0)))


def _size_for(sizes: list[int], num_tokens: int) -> int | None:
    """Return the smallest graph that holds so many tokens, if any does."""
    index = bisect_left(sizes, num_tokens)
    return sizes[index] if index < len(sizes) else None


@dataclass(frozen=True)
class _DecodeGraph:
    graph: torch.cuda.CUDAGraph
    hidden: Tensor
    batch: ForwardBatch  # keeps alive the tensors that the graph reads
    plans: KeptPlans


class DecodeGraphs:
    """A graph for each size. With `shares_keys`, their attention reads what the decodes share once."""

    def __init__(self, model: Model, builder: BatchBuilder, device: torch.device, shares_keys: bool = False) -> None:
        self._model = model
        self._build = partial(builder.for_decode_graph, shares_keys=shares_keys)
        self._refresh = partial(builder.refresh_decode_graph, shares_keys=shares_keys)
        self._buffers = Buffers(device, persistent=True)
        self.sizes = sorted({min(size, max_graph_tokens(model.context.config)) for size in _DECODE_SIZES})
        self.graphs: dict[int, _DecodeGraph] = {}

    def capture(self, dummy: DummyDecodes, report: Callable[[float], None]) -> Iterator[Replayed]:
        """Capture at once. Each graph is replayed as the result is read, on other inputs than it was captured with."""
        pool = GraphPool()
        eager = {}
        # Largest first, so that the smaller ones fit in the buffers and the pool.
        for size in reversed(self.sizes):
            warm_up = self._build(dummy.varied(size), size, self._buffers, {})
            # A copy, since an earlier pipeline stage returns the buffer that the graph writes too.
            eager[size] = self._model.forward(warm_up).clone()
            plans: KeptPlans = {}
            batch = self._build(dummy.alike(size), size, self._buffers, plans)
            graph, hidden = pool.capture(partial(self._model.forward, batch))
            self.graphs[size] = _DecodeGraph(graph, hidden, batch, plans)
            report(len(self.graphs) / len(self.sizes))
        return (Replayed(f"{size} decodes", self.replay(dummy.varied(size), size), eager[size]) for size in self.sizes)

    def size_for(self, step: SchedulerOutput) -> int | None:
        """Return the graph that serves a step, if any does. Under expert parallelism, all replicas decide alike."""
        if step.across_dp is None:
            return self.size_of(step.num_tokens) if step.only_decodes else None
        if not all(size.only_decodes for size in step.across_dp):
            return None
        return self.size_of(max(size.num_tokens for size in step.across_dp))

    def size_of(self, num_tokens: int) -> int | None:
        return _size_for(self.sizes, num_tokens)

    def replay(self, step: SchedulerOutput, size: int) -> Tensor:
        chosen = self.graphs[size]
        self._refresh(step, size, self._buffers, chosen.plans)
        chosen.graph.replay()
        return chosen.hidden


class _Handover:
    """The buffers through which all mixers of a cache group get their inputs from one graph, and feed the next."""

    def __init__(self, output: Tensor) -> None:
        self.inputs: list[Tensor] = []
        self.output = output

    def write_inputs(self, per_token: tuple[Tensor, ...]) -> None:
        if not self.inputs:  # in the first warm-up
            self.inputs = [self._new_buffer(tensor) for tensor in per_token]
        for buffer, tensor in zip(self.inputs, per_token, strict=True):
            buffer[: len(tensor)] = tensor

    def _new_buffer(self, tensor: Tensor) -> Tensor:
        """Return room for the largest such tensor."""
        if tensor.dim() == 2:  # it can be some columns of a projection, and kernels are compiled for its stride
            return tensor.new_zeros(len(self.output), tensor.stride(0))[:, : tensor.shape[1]]
        return tensor.new_zeros(len(self.output), *tensor.shape[1:])


class _GraphBreak(NamedTuple):
    """A layer's mixer, which runs between two graphs."""

    group: int
    mixer: Mixer
    cache: Any


@dataclass
class _Pieces:
    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    breaks: list[_GraphBreak] = field(default_factory=list)  # between each two graphs
    hidden: Tensor = field(default_factory=Tensor)


class PiecewiseGraphs:
    """For small steps that hold a prefill, whose hundreds of launches would take longer than their work."""

    def __init__(self, model: Model, builder: BatchBuilder, device: torch.device, max_tokens: int) -> None:
        self._model = model
        self._builder = builder
        self._buffers = Buffers(device, persistent=True)
        self.sizes = list(_PIECEWISE_SIZES[: bisect_left(_PIECEWISE_SIZES, max_tokens) + 1])
        self._pieces: dict[int, _Pieces] = {}
        self._capturing: _Pieces | None = None
        self._handovers = {}
        for group, planner in builder.planners.items():
            output = torch.zeros(self.sizes[-1], *planner.output_shape, dtype=planner.output_dtype, device=device)
            self._handovers[group] = _Handover(output)

    def capture(self, dummy: DummyDecodes) -> Iterator[Replayed]:
        """As `DecodeGraphs.capture`. The mixers, which the checker has proven, are left out of the comparison."""
        self._pool = GraphPool()
        eager = {}
        for size in reversed(self.sizes):
            eager[size] = self._model.forward(self._batch(dummy.varied(size), size)).clone()
            batch = self._batch(dummy.alike(size), size)
            pieces = self._pieces[size] = _Pieces()
            self._capturing = pieces
            pieces.graphs, pieces.hidden = self._pool.capture_piecewise(partial(self._model.forward, batch))
            self._capturing = None
        return (
            Replayed(f"{size} mixed tokens", self._replay_without_mixers(dummy.varied(size), size), eager[size])
            for size in self.sizes
        )

    def _batch(self, step: SchedulerOutput, size: int) -> ForwardBatch:
        graph_breaks = {group: partial(self._break_graph, group) for group in self._handovers}
        return self._builder.for_piecewise_graph(step, size, self._buffers, graph_breaks)

    def _break_graph(self, group: int, mixer: Mixer, cache: Any, *per_token: Tensor) -> Tensor:
        """Stand in for a mixer: end the graph with its inputs, and begin the next with its output."""
        handover = self._handovers[group]
        handover.write_inputs(per_token)
        if self._capturing:
            self._capturing.breaks.append(_GraphBreak(group, mixer, cache))
            self._pool.cut()
        return handover.output[: len(per_token[0])]

    def _replay_without_mixers(self, step: SchedulerOutput, size: int) -> Tensor:
        self._batch(step, size)
        for graph in self._pieces[size].graphs:
            graph.replay()
        return self._pieces[size].hidden

    def size_for(self, step: SchedulerOutput) -> int | None:
        return _size_for(self.sizes, step.num_tokens)

    def replay(self, step: SchedulerOutput, size: int) -> Tensor:
        pieces = self._pieces[size]
        num_tokens = step.num_tokens
        self._batch(step, size)
        pieces.graphs[0].replay()
        metadata = self._builder.eager_metadata(step)  # while the first graph runs
        for (group, mixer, cache), graph in zip(pieces.breaks, pieces.graphs[1:], strict=True):
            handover = self._handovers[group]
            inputs = [buffer[:num_tokens] for buffer in handover.inputs]
            handover.output[:num_tokens] = mixer(metadata[group], cache, *inputs)
            graph.replay()
        return pieces.hidden[:num_tokens]


class SamplerGraphs:
    """From a small decode graph's hidden states to this rank's logits and the tokens, for one way to `sample`."""

    def __init__(
        self, name: str, head: Callable[[Tensor], Tensor], sample: Callable[..., Tensor], device: torch.device
    ) -> None:
        self._name = name
        self._head = head
        self._sample = sample
        self._buffers = Buffers(device, persistent=True)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}

    def capture(
        self,
        decode: DecodeGraphs,
        dummy: DummyDecodes,
        padding: Callable[[int], list[np.ndarray]],
        gather: Callable[[Tensor], Tensor],
    ) -> Iterator[Replayed]:
        """Capture each graph as the result is read. `padding` gives the sampler's inputs for so many dummy rows."""
        pool = GraphPool()
        for size in reversed(decode.sizes):
            if size > _LARGEST_SAMPLED:
                continue
            hidden = decode.replay(dummy.varied(size), size)
            inputs = self._buffers.upload("sampling", *padding(size))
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
