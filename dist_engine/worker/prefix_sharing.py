"""Decides, for each step, whether its decodes read their shared keys once."""

from operator import mul
from typing import NamedTuple

import numpy as np

from dist_engine.attention import shared_prefixes
from dist_engine.attention.contract import AttentionBackend, LayerShape
from dist_engine.attention.metadata import Planner
from dist_engine.attention.shared_prefixes import NO_PREFIXES, PrefixTree, find_prefixes, gains_from_sharing
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import TokenLayout
from dist_engine.step import ScheduledRequest, SchedulerOutput
from dist_engine.worker.block_tables import BlockTables


class StepSharing(NamedTuple):
    prefixes: PrefixTree  # those that are worth reading once
    pays: bool  # whether those, or the drafts, spare enough reading to be worth another CUDA graph


_NO_SHARING = StepSharing(NO_PREFIXES, pays=False)
# A request's drafts run side by side, so L2 serves all but about one in so many of their reads anyway.
_DRAFT_READS_FOR_ONE = 4


class PrefixSharing:
    """For one model's layers on a rank. It goes by the layer that sharing spares the most reading."""

    def __init__(
        self, config: EngineConfig, backend: AttentionBackend, planners: dict[int, Planner], tables: BlockTables
    ) -> None:
        self._tables = tables
        self._layout = TokenLayout.of(config)
        self._shares_prefixes = config.settings.enable_prefix_caching and not config.settings.disable_cascade_attn
        self._last: tuple[SchedulerOutput, StepSharing] | None = None
        self._layers: dict[int, LayerShape] = {}  # by cache group
        for group, planner in planners.items():
            layer = planner.sharing_layer
            if layer and backend.capabilities.shared_prefixes and gains_from_sharing(layer):
                self._layers[group] = layer
        self.can_pay = any(self._can_pay(layer, config) for layer in self._layers.values())

    def of(self, step: SchedulerOutput) -> StepSharing:
        """The step's operations must have been applied. Each graph and cache group asks, so the answer is kept."""
        if not self.can_pay or step.num_tokens < 2:
            return _NO_SHARING
        if self._last is None or self._last[0] is not step:
            self._last = (step, self._find(step))
        return self._last[1]

    def _can_pay(self, layer: LayerShape, config: EngineConfig) -> bool:
        """Whether it would pay if the largest batch shared all its keys."""
        shares_prefixes = self._shares_prefixes and layer.window is None
        if not (shares_prefixes or config.speculation):
            return False
        return self._pays(layer, (config.most_sampled - 1) * (layer.window or config.max_model_len))

    def _find(self, step: SchedulerOutput) -> StepSharing:
        all_reads = sum(map(mul, step.starts, step.counts))
        if not any(self._pays(layer, all_reads) for layer in self._layers.values()):
            return _NO_SHARING
        decodes = [request for request in step.requests if request.num_tokens == 1 + request.num_drafts]
        tree = self._find_prefixes(decodes)
        for layer in self._layers.values():
            saved_keys = 0 if layer.window else tree.saved_tokens
            if step.verifying:
                draft_reads = sum(request.num_drafts * _visible_keys(request, layer) for request in decodes)
                saved_keys += draft_reads // _DRAFT_READS_FOR_ONE
            if self._pays(layer, saved_keys):
                return StepSharing(tree, pays=True)
        return _NO_SHARING

    def _find_prefixes(self, decodes: list[ScheduledRequest]) -> PrefixTree:
        """Groups with no window all hold the same tokens, so the first one's blocks stand for the others'."""
        group = next((group for group, layer in self._layers.items() if layer.window is None), None)
        if not self._shares_prefixes or group is None or len(decodes) < 2:
            return NO_PREFIXES
        rows = np.array([request.row for request in decodes])
        prefix_lens = np.array([request.start for request in decodes])
        return find_prefixes(rows, prefix_lens, self._tables.on_host[group], self._layout.span)

    def _pays(self, layer: LayerShape, saved_keys: int) -> bool:
        return saved_keys * layer.key_bytes // self._layout.dcp >= shared_prefixes.MIN_SAVED_BYTES


def _visible_keys(request: ScheduledRequest, layer: LayerShape) -> int:
    return min(request.start, layer.window) if layer.window else request.start
