"""Proves and times the GEMM kernels for decode batches on a model's own weights, and chooses for each shape."""

import logging
import math
import zlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.gemm_choice import Gemm, GemmShape, SameShape, choose
from dist_engine.parallel.groups import Group
from dist_engine.worker.cuda_graphs import GraphPool

Timer = Callable[[Callable[[], object]], float]

_MOST_LAYERS, _REPEATS = 16, 5
# Another kernel must take less than this share of the first one's time, so that noise seldom decides.
_MARGIN = 0.97
# Of the largest output. The first kernel can round a gate to 16 bits before its activation.
_TOLERANCE = 0.04

_log = logging.getLogger("dist_engine")


class GraphTimer:
    """The seconds that some work takes in a CUDA graph, with none of its operands in L2, as in a decode step."""

    def __init__(self, device: torch.device) -> None:
        size = torch.cuda.get_device_properties(device).L2_cache_size
        self._pool, self._evictor = GraphPool(), torch.zeros(size, dtype=torch.float32, device=device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool cannot be used again once its last graph is gone

    def __call__(self, work: Callable[[], object]) -> float:
        """`work` must have run before."""
        self._graphs.append(graph := self._pool.capture(work)[0])
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
        for start, end in spans:
            self._evictor.sum()  # which also keeps the device busy while the host launches the graph
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return min(start.elapsed_time(end) for start, end in spans) / 1e3


def time_candidates(shape: GemmShape, same: SameShape, tokens: int, timer: Timer) -> list[float]:
    """Each one's seconds for a layer, or infinity if it fails or its result is not that of the first."""
    layers, seconds = same.layers[:_MOST_LAYERS], []
    x = torch.randn(tokens, shape.depth, generator=torch.Generator().manual_seed(0)).to(layers[0][0])

    def run(gemm: Gemm) -> Tensor:
        return [gemm(x, weight, bias, shape.activation) for weight, bias in layers][-1]

    (_, first), *others = same.candidates.items()
    wanted = run(first).float()
    seconds.append(timer(partial(run, first)) / len(layers))
    for name, gemm in others:
        try:
            right = (run(gemm) - wanted).abs().max() <= _TOLERANCE * wanted.abs().max()
            problem = "" if right else "gives a wrong result"
        except Exception as error:  # such as a compiler's
            problem = f"fails with {error!r}"
        if problem:
            _log.warning('The GEMM kernel "%s" %s for %s, and is not used there.', name, problem, shape)
        seconds.append(math.inf if problem else timer(partial(run, gemm)) / len(layers))
    return seconds


def tune_gemms(noted: dict[GemmShape, SameShape], device: torch.device, groups: Iterable[Group], timer: Timer) -> None:
    """The ranks of `groups` choose alike for a shape: a router that each computes must give each the same bits."""
    cases = {zlib.crc32(f"{shape} {size}".encode()): (shape, size) for shape in noted for size in shape.batch_sizes}
    own = [
        (key, place, seconds)
        for key, (shape, size) in cases.items()
        for place, seconds in enumerate(time_candidates(shape, noted[shape], size, timer))
    ]
    # Ranks can have different shapes, or none. The key of padding is -1.
    timings = torch.tensor([(-1, 0, 0), *own], dtype=torch.float64, device=device)
    for group in groups:
        most = int(group.all_gather(torch.tensor([len(timings)], device=device)).max())
        timings = group.all_gather(F.pad(timings, (0, 0, 0, most - len(timings)), value=-1)).flatten(0, 1)
    keys, places, times = timings.cpu().unbind(dim=1)
    for key, (shape, size) in cases.items():
        totals = places[keys == key].long().bincount(times[keys == key])
        totals[0] *= _MARGIN
        name, gemm = list(noted[shape].candidates.items())[int(totals.argmin())]
        _log.debug('Up to %d tokens take the GEMM kernel "%s" for %s.', size, name, shape)
        choose(device, shape, size, gemm)
