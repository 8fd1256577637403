"""One rank: its weights, cache and graphs, and the running of a step on them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
from msgspec import structs
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, KVCache
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.errors import Refusal
from dist_engine.kernels.ahead import compiling_ahead
from dist_engine.kernels.cpu.library import library
from dist_engine.models.checkpoint import Checkpoint
from dist_engine.models.decoder import Decoder
from dist_engine.models.layers import Step
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, split_evenly
from dist_engine.protocol import Admission, Masks, Sampling, StepPlan
from dist_engine.worker import memory
from dist_engine.worker.device import Device
from dist_engine.worker.graphs import DecodeGraphs, graph_sizes
from dist_engine.worker.inputs import StepInputs
from dist_engine.worker.mixed_graphs import MixedGraphs
from dist_engine.worker.rows import Rows
from dist_engine.worker.sampler import PendingResult, Sampler

Report = Callable[[float], None]

# Between them these reach every kernel of the sampler. The last takes the most memory.
_WARM_UP_SAMPLING = [
    Sampling(temperature=1.0, top_k=top_k, repetition_penalty=penalty, logprobs=1)
    for penalty in (1.0, 1.1)
    for top_k in (0, 2)
]
# Kernels change their tiles with the number of tokens. With the largest step, these reach every range.
_WARM_UP_COUNTS = (2, 8, 24, 100, 600)


def weight_bytes(config: EngineConfig, place: ParallelRank) -> int:
    return Decoder(config, place, Groups(), torch.device("meta")).weights.bytes


class Worker:
    """Built in stages, which all ranks of a replica go through together: weights, profile, cache, graphs."""

    def __init__(
        self,
        config: EngineConfig,
        place: ParallelRank,
        groups: Groups,
        device: Device,
        backend: AttentionBackend,
    ) -> None:
        self._config, self._device = config, device
        self.cache_spec = RankShapes.of(config, place).cache
        form = config.settings.load_format
        self._checkpoint = None if form == "dummy" else Checkpoint(config.files.weights(form), config.model)
        self.model = Decoder(config, place, groups, device.torch, self._checkpoint)
        self.caches: list[KVCache] = []
        self._rows = Rows(config, device.torch)
        self._inputs = StepInputs(config, place, groups, backend, self._rows)
        self._sampler = Sampler(self._rows, self.model.logits, reports=place.tp_rank == 0)
        graphs = device.is_gpu and backend.capabilities.graphs and not config.settings.enforce_eager
        self.graphs = DecodeGraphs(self._inputs, self._forward) if graphs else None
        self._mixed = None
        if graphs and not config.lockstep:  # replicas that step together would have to agree on a size
            shapes = RankShapes.of(config, place)
            self._mixed = MixedGraphs(self._inputs, self._forward, shapes, config.max_num_batched_tokens, device.torch)
        self._held = self._peak = 0
        self.tokens_per_second: float | None = None  # in the largest step, on a GPU

    def forward(self, plan: StepPlan) -> Tensor:
        """The step's hidden states. On a GPU, this and `sample` return before their work has run."""
        self._rows.update(plan)
        hidden = self.graphs.replay(plan) if self.graphs else None
        if hidden is None and self._mixed:
            hidden = self._mixed.replay(plan)
        return self._forward(*self._inputs.build(plan)[:2]) if hidden is None else hidden

    def sample(self, plan: StepPlan, hidden: Tensor, masks: Masks | None = None) -> PendingResult:
        return self._sampler.sample(plan, hidden, masks)

    def _forward(self, places: Tensor, step: Step) -> Tensor:
        return self.model.forward(self._rows.tokens.view(-1).index_select(0, places), self.caches, step)

    def load(self, report: Report) -> None:
        """Fill the weights. On a GPU the kernels compile meanwhile, and all ranks must get here together."""
        with ExitStack() as meanwhile:
            if self._device.is_gpu:
                meanwhile.enter_context(compiling_ahead(self._device.torch))
                self._name_kernels()
            if self._checkpoint:
                self._checkpoint.load(self.model.weights, report)
            else:
                self.model.weights.fill_randomly()
        self._checkpoint = None
        self.model.finish_loading()

    def _name_kernels(self) -> None:
        """No kernel runs, so the drawn tokens are garbage, which must be neither scored nor embedded."""
        self.caches = self.cache_spec.allocate(1, self._device.torch)
        for plan in self._small_plans(logprobs=None):
            self._rehearse(plan)
            self._rows.tokens[self._rows.spare] = 0

    def _small_plans(self, logprobs: int | None) -> Iterator[StepPlan]:
        config = self._config
        for sampling in _WARM_UP_SAMPLING:
            yield self._dummy_plan([1], structs.replace(sampling, logprobs=logprobs))
        yield self._dummy_plan([1] * min(2, config.max_num_seqs), Sampling())
        for count in _WARM_UP_COUNTS:
            yield self._dummy_plan([min(count, config.max_num_batched_tokens, config.max_model_len)], Sampling())

    def profile(self) -> None:
        """Run the largest steps that can come, to learn their memory and to compile their kernels."""
        if not self._device.is_gpu:
            if self._config.dtype == "bfloat16":
                library()
            return
        config = self._config
        tokens = min(config.max_num_batched_tokens, config.max_num_seqs * config.max_model_len)
        crowd = [len(part) for part in reversed(split_evenly(tokens, config.max_num_seqs))]
        self._device.start_profile()
        try:
            for plan in self._small_plans(logprobs=1):
                self._rehearse(plan)
            self._rehearse(self._dummy_plan(crowd, _WARM_UP_SAMPLING[-1]))
            # With the whole context behind it, since some backends' scratch grows with that.
            chunk = min(tokens, config.max_model_len, 256)
            self._rehearse(self._dummy_plan([chunk], _WARM_UP_SAMPLING[-1], config.max_model_len - chunk))
        except torch.OutOfMemoryError:
            weights = memory.gib(self.model.weights.bytes)
            raise Refusal(
                f"Too little memory for a step of {tokens} tokens beside {weights} of weights.",
                f"Lower --max-num-batched-tokens or --max-num-seqs, or {memory.more_memory_remedies(config, False)}.",
            ) from None
        self._held, self._peak = self._device.end_profile()
        self.tokens_per_second = tokens / self._device.time(lambda: self.forward(self._dummy_plan(crowd, Sampling())))

    def most_blocks(self) -> int:
        room, free = self._device.budget() - self._held - self._peak, self._device.free() - self._peak
        if self._device.is_gpu:
            free -= memory.GIB // 2  # for the graphs
        return memory.count_blocks(self._config, self.cache_spec.block_bytes, room, free)

    def allocate_cache(self, blocks: int, report: Report) -> None:
        self.caches = self.cache_spec.allocate(blocks, self._device.torch)
        if self.graphs:
            plans = [self._dummy_plan([1] * size, Sampling()) for size in graph_sizes(self._config.max_num_seqs)]
            self.graphs.capture(plans, report)
            self._sampler.capture(self.graphs.outputs)
        if self._mixed:
            self._mixed.capture()

    def _rehearse(self, plan: StepPlan) -> None:
        self.sample(plan, self.forward(plan))

    def _dummy_plan(self, counts: list[int], sampling: Sampling, start: int = 0) -> StepPlan:
        spare, config = self._rows.spare, self._config
        return StepPlan(
            admitted=[Admission(spare, [0], 1, sampling, long_rope=False)],
            rows=[spare] * len(counts),
            starts=[start] * len(counts),
            counts=counts,
            sampled=list(range(len(counts))),
            tokens_across_dp=[sum(counts)] * config.dp if config.lockstep else None,
        )
