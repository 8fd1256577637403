"""What start-up decides about one rank's kernels, by proving and timing them on its device.

Layers find the choices in `context.kernels`. A kernel's launcher, far below any layer, finds the same ones through
its thread. Every rank has a thread of its own, so engines that share a process choose apart.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

# It takes the input, the weight, any bias and any activation.
Gemm = Callable[[Tensor, Tensor, Tensor | None, str | None], Tensor]

# Small and large batches have different candidates. Each choice serves batches up to one of these sizes.
SMALL_BATCHES = (4, 8)
LARGE_BATCHES = (32, 64, 128, 256)


class GemmShape(NamedTuple):
    n: int  # the weight's rows
    k: int
    has_bias: bool
    activation: str | None
    dtype: torch.dtype
    batch_sizes: tuple[int, ...]


class GemmLayers(NamedTuple):
    """The layers of one shape, and the kernels that could serve them."""

    candidates: dict[str, Gemm]
    layers: list[tuple[Tensor, Tensor | None]]  # weights and biases


class KernelCall(NamedTuple):
    kernel: Any  # of the registry
    arguments: tuple[Any, ...]


@dataclass
class Recording:
    """What some dummy steps ran, for start-up to prove and to time once the weights are loaded."""

    calls: dict[Hashable, KernelCall] = field(default_factory=dict)  # one for each kernel and shape of weights
    gemms: dict[GemmShape, GemmLayers] = field(default_factory=dict)
    times_gemms: bool = True  # or `gemms` stays empty


@dataclass
class KernelChoices:
    gemms: dict[tuple[GemmShape, int], Gemm] = field(default_factory=dict)  # by shape and batch size
    # For each weight format whose weight-only kernels were put to the proof: what failed, if anything.
    weight_only_proofs: dict[Hashable, str | None] = field(default_factory=dict)
    dequantized_formats: set[str] = field(default_factory=set)  # "fp8" or "4 bits", after such a failure
    failed_kernels: set[str] = field(default_factory=set)  # by `Kernel.triton`: those whose fallbacks serve
    fit_in_graphs: bool = True  # false if one of those fallbacks waits for the device
    recording: Recording | None = None

    @contextmanager
    def record(self, times_gemms: bool = True) -> Iterator[Recording]:
        """Record what runs inside."""
        recording = self.recording = Recording(times_gemms=times_gemms)
        try:
            yield recording
        finally:
            self.recording = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.choices = KernelChoices()


_thread = _Thread()


def rank_choices() -> KernelChoices:
    """Return the choices of the rank that runs on this thread."""
    return _thread.choices


def chosen_linear(
    candidates: dict[str, Gemm], x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """Multiply a decode batch with the candidate that `worker.gemm_tuning` chose, or else with the first."""
    choices = rank_choices()
    sizes = SMALL_BATCHES if len(x) <= SMALL_BATCHES[-1] else LARGE_BATCHES
    shape = GemmShape(len(weight), weight.shape[1], bias is not None, activation, weight.dtype, sizes)
    first, *others = candidates.values()
    if choices.recording and choices.recording.times_gemms:
        layers = choices.recording.gemms.setdefault(shape, GemmLayers(candidates, [])).layers
        if not layers:
            for gemm in others:  # so that they are precompiled too
                gemm(x, weight, bias, activation)
        if not any(weight is known for known, _ in layers):
            layers.append((weight, bias))
    size = next(size for size in sizes if len(x) <= size)
    return choices.gemms.get((shape, size), first)(x, weight, bias, activation)
