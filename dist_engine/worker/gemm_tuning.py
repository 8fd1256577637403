"""Proves and times the GEMM kernels for decode batches on a model's own weights, and chooses for each shape."""

import logging
import math
import zlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.choices import Gemm, GemmLayers, GemmShape
from dist_engine.kernels.proof import Proof
from dist_engine.parallel.groups import Group
from dist_engine.worker.cuda_graphs import GraphPool

# Returns the seconds that some work takes.
Timer = Callable[[Callable[[], object]], float]

_MAX_LAYERS = 16
_REPEATS = 5
# Another kernel must take less than this share of the first one's time, so that noise seldom decides.
_MARGIN = 0.97
# Of the largest output. The first kernel can round a gate to 16 bits before its activation.
_TOLERANCE = 0.04
_PADDING = -1  # as the key of a timing

_log = logging.getLogger("dist_engine")


class GraphTimer:
    """The seconds that some work takes in a CUDA graph, with none of its operands in L2, as in a decode step."""

    def __init__(self, device: torch.device) -> None:
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._pool = GraphPool()
        self._evictor = torch.zeros(l2_bytes, dtype=torch.float32, device=device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool cannot be used again once its last graph is gone

    def __call__(self, work: Callable[[], object]) -> float:
        """`work` must have run before."""
        graph, _ = self._pool.capture(work)
        self._graphs.append(graph)
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPEATS)]
        for start, end in events:
            self._evictor.sum()  # which also keeps the device busy while the host launches the graph
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return min(start.elapsed_time(end) for start, end in events) / 1e3


def _largest_error(seen: Tensor, wanted: Tensor) -> float:
    """As a share of the largest output."""
    return float((seen - wanted).abs().max() / wanted.abs().max().clamp(min=torch.finfo(torch.float32).tiny))


def time_candidates(shape: GemmShape, same_shape: GemmLayers, tokens: int, timer: Timer) -> list[float]:
    """Return each candidate's seconds for a layer, or infinity if it fails or its result is not that of the first."""
    layers = same_shape.layers[:_MAX_LAYERS]
    first_weight, _ = layers[0]
    x = torch.randn(tokens, shape.k, generator=torch.Generator().manual_seed(0)).to(first_weight)

    def run(gemm: Gemm) -> Tensor:
        return [gemm(x, weight, bias, shape.activation) for weight, bias in layers][-1]

    (_, first), *others = same_shape.candidates.items()
    wanted = run(first)
    seconds = [timer(partial(run, first)) / len(layers)]
    for name, gemm in others:
        proof = Proof(
            name=f'The GEMM kernel "{name}"',
            run=partial(run, gemm),
            reference=wanted.float,
            tolerance=_TOLERANCE,
            fallback=lambda problem: _log.warning("%s for %s, and is not used there.", problem, shape),
            measure=_largest_error,
            if_wrong="gives a wrong result",
        )
        seconds.append(timer(partial(run, gemm)) / len(layers) if proof.check() else math.inf)
    return seconds


def tune_gemms(
    recorded: dict[GemmShape, GemmLayers], device: torch.device, groups: Iterable[Group], timer: Timer
) -> dict[tuple[GemmShape, int], Gemm]:
    """Return the fastest kernel for each shape and batch size.

    The ranks of `groups` choose alike for a shape, since a router that each computes must give each the same bits.
    """
    # Ranks can have different shapes, or none, so a case travels under a key that all compute alike.
    cases = {zlib.crc32(f"{shape} {size}".encode()): (shape, size) for shape in recorded for size in shape.batch_sizes}
    rows = [(_PADDING, 0, 0.0)]
    for key, (shape, size) in cases.items():
        for candidate, seconds in enumerate(time_candidates(shape, recorded[shape], size, timer)):
            rows.append((key, candidate, seconds))
    timings = torch.tensor(rows, dtype=torch.float64, device=device)
    for group in groups:
        max_rows = int(group.all_gather(torch.tensor([len(timings)], device=device)).max())
        timings = group.all_gather(F.pad(timings, (0, 0, 0, max_rows - len(timings)), value=_PADDING)).flatten(0, 1)

    keys, candidates, times = timings.cpu().unbind(dim=1)
    chosen = {}
    for key, (shape, size) in cases.items():
        totals = candidates[keys == key].long().bincount(times[keys == key])
        totals[0] *= _MARGIN
        name, gemm = list(recorded[shape].candidates.items())[int(totals.argmin())]
        _log.debug('Up to %d tokens take the GEMM kernel "%s" for %s.', size, name, shape)
        chosen[shape, size] = gemm
    return chosen
