"""Runs a step on one rank: in a CUDA graph where one fits, and else eagerly."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from dist_engine.attention.cache import CacheMemory
from dist_engine.attention.contract import AttentionBackend
from dist_engine.kernels.buffers import upload
from dist_engine.models.base import Model
from dist_engine.parallel.cache_layout import NULL_BLOCK, CacheLayout
from dist_engine.protocol import Admission, Masks, Sampling, SchedulerOutput
from dist_engine.worker import cuda_graphs
from dist_engine.worker.batch_builder import BatchBuilder, logits_rows
from dist_engine.worker.cuda_graphs import DecodeGraphs, PiecewiseGraphs
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.sampler import HiddenStates, PendingResult, Sampler


class ModelRunner:
    """On a GPU, `forward` and `sample` return before their work has run."""

    def __init__(self, model: Model, backend: AttentionBackend, device: torch.device, graphs: bool) -> None:
        self.model, context, self._device = model, model.context, device
        config = self._config = context.config
        self.memory = CacheMemory(config, context.rank)
        self.inputs = InputBatch(config, self.memory, device)
        self._builder = BatchBuilder(context, backend, self.inputs)
        self._sampler = Sampler(self.inputs, model.head, reports=context.rank.tp_rank == 0)
        self._decode = DecodeGraphs(model, self._builder, device, config.max_num_seqs) if graphs else None
        self._piecewise = None
        if graphs and not config.lockstep:  # under expert parallelism, the replicas would have to agree on a size
            self._piecewise = PiecewiseGraphs(
                model, self._builder, device, config.max_num_batched_tokens, self.memory.state_spec
            )
        self._captured = False

    @property
    def num_decode_graphs(self) -> int:
        return len(self._decode.sizes) if self._decode else 0

    def forward(self, step: SchedulerOutput) -> HiddenStates:
        self.inputs.update(step)
        for graphs in (self._decode, self._piecewise) if self._captured else ():
            if graphs and (size := graphs.size_for(step)):
                hidden, rows = graphs.replay(step, size), logits_rows(step)
                if rows is not None:
                    return HiddenStates(hidden.index_select(0, upload(self._device, rows)[0]))
                return HiddenStates(hidden, size if graphs is self._decode else None)
        return HiddenStates(self.model.forward(self._builder.for_eager(step)))

    def sample(self, step: SchedulerOutput, hidden: HiddenStates, masks: Masks | None = None) -> PendingResult:
        return self._sampler.sample(step, hidden, masks)

    def allocate_cache(self, slabs: int) -> None:
        self._builder.caches, self._builder.state_caches = self.memory.allocate(slabs, self._device)

    def dummy_step(self, counts: list[int], sampling: Sampling, start: int = 0) -> SchedulerOutput:
        """On the spare row, so it changes no request."""
        spare, config = self.inputs.spare, self._config
        return SchedulerOutput(
            admitted=[Admission(spare, [0], 1, sampling, long_rope=False)],
            rows=[spare] * len(counts),
            starts=[start] * len(counts),
            counts=counts,
            sampled=list(range(len(counts))),
            tokens_across_dp=[sum(counts)] * config.dp if config.lockstep else None,
        )

    def capture_graphs(self, announce: Callable[[str], Callable[[float], None]]) -> None:
        """Capture every graph and prove it, so that none first runs on a user's request."""
        if self._decode is None:
            return
        tp, length = self.model.context.groups.tp, self._cache_a_prompt()
        dummy = partial(self._dummy_decodes, length)
        replays = [self._decode.capture(dummy, announce("capturing CUDA graphs"))]
        if self._piecewise:
            replays.append(self._piecewise.capture(dummy))
        replays.append(self._sampler.graphs.capture(self._decode, dummy, partial(self._sampler.plain_inputs, [], [])))
        announce("checking CUDA graphs")
        for each in replays:
            cuda_graphs.prove(each, tp)
        self.inputs.update(self.dummy_step([1], Sampling()))  # which takes the prompt's blocks from the spare row
        self.memory.zero_slabs(1 + np.arange(len(CacheLayout.of(self._config).blocks_per_slab)))
        self._captured = True

    def _cache_a_prompt(self) -> int:
        """Compute up to a block of tokens in each group's own slab, for the spare row to read. Returns how many."""
        config, layout, rows = self._config, CacheLayout.of(self._config), (0, self.inputs.spare)
        length = min(layout.tokens.span, config.max_model_len, config.max_num_batched_tokens)
        tokens = np.linspace(0, config.model.vocab_size - 1, length + 2, dtype=int)[1:-1].tolist()
        step = self.dummy_step([length], Sampling())
        step.rows, step.admitted = [0], [Admission(row, tokens, length, Sampling(), long_rope=False) for row in rows]
        blocks = [(1 + group) * per_slab for group, per_slab in enumerate(layout.blocks_per_slab)]
        step.new_blocks = [(group, row, 0, blocks[group]) for group in range(len(layout.windows)) for row in rows]
        if layout.has_states:
            step.moved_states = [(0, NULL_BLOCK, blocks[-1]), (self.inputs.spare, blocks[-1], NULL_BLOCK)]
        self.forward(step)
        return length

    def _dummy_decodes(self, length: int, count: int, varied: bool) -> SchedulerOutput:
        step = self.dummy_step([1] * count, Sampling())
        if varied:
            step.starts = [length - 1 - index % length for index in range(count)]
        return step
