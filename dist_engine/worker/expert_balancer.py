"""Measures the experts' load while the engine serves, and moves them so that the ranks get equal shares of it."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from dist_engine.config.eplb import EplbConfig
from dist_engine.errors import Refusal
from dist_engine.kernels.fp8 import Fp8Tensor, Matrix
from dist_engine.layers.expert_map import ExpertMap
from dist_engine.layers.quantization.base import LocalExperts
from dist_engine.parallel.balancing import imbalance, rebalance
from dist_engine.parallel.expert_moves import ExpertMoves
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ceil_div
from dist_engine.protocol import ExpertBalance


class ExpertBalancer:
    """All ranks of a stage in an expert group run the same steps, so each knows by counting them what to do when.

    Only one layer moves between two steps, so that no stream pauses for long.
    """

    def __init__(self, config: EplbConfig, layers: list[ExpertMap], groups: Groups) -> None:
        self._config = config
        self._layers = layers
        self._groups = groups
        self._num_ranks = groups.dp.size * groups.tp.size
        self._steps = 0  # since the last measurement
        # Each interval's load, [layers][experts]. A window that is longer than an interval takes several.
        self._window: deque[list[np.ndarray]] = deque(maxlen=ceil_div(config.window_size, config.step_interval))
        self._loads: list[np.ndarray] = []  # over the window
        self._next_layer = 0
        self._layers_left = 0  # to place by those loads
        self.balance = ExpertBalance()
        self._check_formats()

    def before_step(self) -> None:
        config = self._config
        if self._steps == config.step_interval:
            self._measure()
            self._steps = 0
        if self._steps == max(config.step_interval - config.window_size, 0):
            for layer in self._layers:
                layer.load.zero_()
        if self._layers_left:
            self._place(self._layers[self._next_layer], self._loads[self._next_layer])
            self._next_layer = (self._next_layer + 1) % len(self._layers)
            self._layers_left -= 1
        self._steps += 1

    def _measure(self) -> None:
        counts = [layer.load for layer in self._layers]
        totals = self._groups.dp.all_reduce(torch.cat(counts)).cpu()
        self._window.append([total.numpy() for total in totals.split([len(count) for count in counts])])
        self._loads = [np.sum(intervals, axis=0) for intervals in zip(*self._window, strict=True)]
        self._layers_left = len(self._layers)
        layer_loads = zip(self._layers, self._loads, strict=True)
        imbalances = [imbalance(layer.placement, load, self._num_ranks) for layer, load in layer_loads]
        self.balance.imbalance = float(np.mean(imbalances))

    def _place(self, layer: ExpertMap, load: np.ndarray) -> None:
        placement = rebalance(layer.placement, load, self._num_ranks)
        moves = ExpertMoves(layer.placement, placement, self._groups, layer.load.device)
        if moves.count:
            moves.apply(_weights_by_slot(layer.local_experts))
            layer.place(placement)
            self.balance.moved += moves.count

    def _check_formats(self) -> None:
        """Refuse unless every slot of a layer can hold every expert."""
        formats = [_describe_format(layer.local_experts) for layer in self._layers]
        for group in (self._groups.tp, self._groups.dp):
            for others in group.share(formats, list[str]) if group.size > 1 else ():
                for layer, own, other in zip(self._layers, formats, others, strict=True):
                    if own != other:
                        raise Refusal(
                            f"--enable-eplb cannot move {layer.name}, whose ranks keep their experts in different "
                            f"formats: {own}, and {other}.",
                            "Drop --enable-eplb, or use a checkpoint that has one format for a layer's experts.",
                        )


def _weights_by_slot(experts: LocalExperts) -> list[Tensor]:
    """Return views [local slots, ...] of all that belongs to an expert."""
    tensors = [*_matrix_parts(experts.gate_up), *_matrix_parts(experts.down), *experts.biases]
    return [tensor for tensor in tensors if tensor is not None]


def _matrix_parts(matrices: Matrix) -> list[Tensor | None]:
    if isinstance(matrices, Tensor):
        return [matrices]
    if isinstance(matrices, Fp8Tensor):
        return [matrices.values, matrices.scales]
    return [matrices.words.transpose(0, 1), matrices.scales.transpose(0, 1), matrices.factors, matrices.order]


def _describe_format(experts: LocalExperts) -> str:
    shapes = [f"{tensor.dtype} {list(tensor.shape[1:])}" for tensor in _weights_by_slot(experts)]
    return f"{_describe_scales(experts.gate_up)} and {_describe_scales(experts.down)} as {', '.join(shapes)}"


def _describe_scales(matrices: Matrix) -> str:
    if isinstance(matrices, Tensor):
        return "unquantized"
    if isinstance(matrices, Fp8Tensor):
        return f"fp8 in blocks of {matrices.block_rows} x {matrices.group}"
    return f"{matrices.kind} in groups of {matrices.group}"
