"""Brings one rank's model runner up, in stages that all ranks of a replica go through together."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from msgspec import structs

from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig
from dist_engine.errors import Refusal
from dist_engine.kernels.cpu.library import library
from dist_engine.kernels.gemm_choice import GemmShape, SameShape, noting_gemms
from dist_engine.kernels.precompile import precompiling
from dist_engine.kernels.registry import Call, noting_calls
from dist_engine.layers.quantization import Quantization
from dist_engine.models.drafter_loader import build_drafter, has_drafter, load_drafter, use_cheap_head
from dist_engine.models.loader import build_model, load_weights
from dist_engine.models.prefetch import ALONE, PrefetchShare
from dist_engine.parallel.cache_layout import NULL_BLOCK, cache_groups
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, split_evenly
from dist_engine.protocol import Sampling
from dist_engine.step import CacheOperation, RollBackState, SchedulerOutput, ZeroBlocks, ZeroSlabs
from dist_engine.worker import memory
from dist_engine.worker.device import Device
from dist_engine.worker.gemm_tuning import GraphTimer, tune_gemms
from dist_engine.worker.graphed_model import GraphedModel
from dist_engine.worker.invariance import prove_invariance
from dist_engine.worker.kernel_proofs import prove_calls
from dist_engine.worker.model_runner import ModelRunner

# Between them these reach every kernel of the sampler. The last takes the most memory.
_WARM_UP_SAMPLING = [
    Sampling(temperature=1.0, top_k=top_k, repetition_penalty=penalty, logit_bias=bias, logprobs=1)
    for bias in ({}, {0: 1.0})
    for top_k, penalty in ((0, 1.0), (2, 1.1))
]
# Kernels change their tiles with the number of tokens. With the long step, these reach every range.
_WARM_UP_COUNTS = (2, 8, 24, 48, 100, 600)
_FURTHER_COUNTS = (4, 12, 160, 200, 400, 1500)  # for experts, and for quantized and batch-invariant GEMMs
_LONG_STEP = 2049
_HEAD_COUNTS = (48, 100, 160, 200)  # of requests, for those GEMMs as the output head, past the sampler's graphs
# From about so many tokens on, a step's time grows in proportion to them.
_MOST_TIMED = {"cuda": 512, "cpu": 16}


def prove_kernels(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Proves the GEMMs that the flags and the weights' formats call for. Returns the lines for the start-up log."""
    if config.deterministic:
        return prove_invariance(config, groups, device)
    notes = Quantization(config.model.quantization).prepare(device, getattr(torch, config.dtype))
    if config.speculation and (drafter := config.speculation.model):
        of_drafter = Quantization(drafter.quantization).prepare(device, getattr(torch, config.dtype))
        notes += [f"The drafter: {note}" for note in of_drafter if note not in notes]
    return notes


class Worker:
    """The stages are `load`, `profile`, the runner's `allocate_cache`, `capture_graphs` and `reserve_step_memory`."""

    def __init__(
        self, config: EngineConfig, rank: ParallelRank, groups: Groups, device: Device, backend: AttentionBackend
    ) -> None:
        self._config, self._device = config, device
        self._uses_graphs = device.is_gpu and backend.capabilities.graphs and not config.settings.enforce_eager
        model, self._samples = build_model(config, rank, groups, device.torch), rank.in_last_stage
        self._drafter = build_drafter(model) if has_drafter(config, rank) else None
        self.runner = ModelRunner(model, self._drafter, backend, device.torch)
        self.forward, self.sample = self.runner.forward, self.runner.sample
        self._held = self._peak = 0
        self._gemms: dict[GemmShape, SameShape] = {}
        self._calls: dict[Hashable, Call] = {}
        self.tokens_per_second: float | None = None  # in the largest step, on a GPU, where steps are sized by time

    def load(self, report: Callable[[float], None], share: PrefetchShare = ALONE) -> None:
        """Fill the weights. On a GPU the kernels compile meanwhile, and all ranks must get here together."""
        with ExitStack() as meanwhile:
            if self._device.is_gpu:
                meanwhile.enter_context(precompiling(self._device.torch))
                self._calls = meanwhile.enter_context(noting_calls())
                if self._uses_graphs:
                    self._gemms = meanwhile.enter_context(noting_gemms())
                self.name_kernels()
            load_weights(self.runner.model, report, share)
            if self._drafter:
                load_drafter(self._drafter, report)

    def name_kernels(self) -> None:
        """While compiling ahead no kernel runs, so the sampled tokens are garbage, and must not be embedded."""
        runner = self.runner
        runner.allocate_cache(0)
        for step in self._small_steps(logprobs=None):
            runner.inputs.update(step)
            for model in runner.models:
                self._pass(model, step)
                runner.inputs.tokens[runner.inputs.dummy_row] = 0

    def _further_counts(self) -> tuple[int, ...]:
        model = self._config.model
        has_experts = any(layer.moe for layer in model.layers)
        return _FURTHER_COUNTS if model.quantization or has_experts or self._config.deterministic else ()

    def _small_steps(self, logprobs: int | None) -> Iterator[SchedulerOutput]:
        config, dummy = self._config, self.runner.dummy_step
        for sampling in _WARM_UP_SAMPLING:
            yield dummy([1], structs.replace(sampling, logprobs=logprobs))
        zeroing: list[CacheOperation] = [ZeroSlabs([0])]
        zeroing += [ZeroBlocks(group, [NULL_BLOCK]) for group in range(len(cache_groups(config.model)))]
        yield structs.replace(dummy([1] * min(2, config.max_num_seqs), Sampling()), operations=zeroing)
        for count in (*_WARM_UP_COUNTS, *self._further_counts(), _LONG_STEP):
            yield dummy([min(count, config.max_num_batched_tokens, config.max_model_len)], Sampling())
        head_counts = _HEAD_COUNTS if config.model.quantization or config.deterministic else ()
        for count in (*head_counts, config.most_sampled):
            yield dummy([1] * min(count, config.most_sampled), Sampling())
        if config.most_draft_tokens and config.max_model_len > 1:
            step = dummy([2], Sampling())
            request = structs.replace(step.requests[0], drafts=[0])
            step = structs.replace(step, requests=[request], operations=[RollBackState(NULL_BLOCK, 1)])
            yield self.runner.on_all_replicas(step)

    def _pass(self, model: GraphedModel, step: SchedulerOutput) -> None:
        """One model's forward pass and sampling."""
        hidden = model.forward(step)
        if self._samples:
            model.sampler.sample(step, hidden)

    def _rehearse(self, step: SchedulerOutput) -> None:
        """With a drafter, both as a busy server runs it and with drafting."""
        steps, config = [step], self._config
        if self._drafter and step.starts[0] + max(step.counts) + 2 <= config.max_model_len:
            requests = [structs.replace(request, wants_drafts=True) for request in step.requests]
            steps.append(self.runner.on_all_replicas(structs.replace(step, requests=requests, draft_length=2)))
        for each in steps:
            hidden = self.forward(each, alone=True)
            if self._samples:
                self.sample(each, hidden)

    def profile(self) -> None:
        """Run the largest steps that can come, to learn their memory and to compile their kernels."""
        config, dummy = self._config, self.runner.dummy_step
        if not self._device.is_gpu:
            if config.dtype == "bfloat16":
                library()
            return
        tokens = min(config.max_num_batched_tokens, config.most_sampled * config.max_model_len)
        crowd = [len(part) for part in reversed(split_evenly(tokens, config.most_sampled))]
        try:
            self._prove_calls(tokens)
            self._choose_kernels()
            self._device.start_profile()
            for step in self._small_steps(logprobs=1):
                self._rehearse(step)
            self._rehearse(dummy(crowd, _WARM_UP_SAMPLING[-1]))
            # After a prefix, MLA takes a form that needs more memory for each token.
            if prefix := max(min(config.model.mla_prefix, config.max_model_len - max(crowd)), 0):
                self._rehearse(dummy(crowd, Sampling(), [prefix] * len(crowd)))
            # With the whole context behind it, since some backends' scratch grows with that.
            chunk = min(tokens, config.max_model_len, 256)
            self._rehearse(dummy([chunk], _WARM_UP_SAMPLING[-1], [config.max_model_len - chunk]))
        except torch.OutOfMemoryError:
            weights = memory.gib(self.runner.model.context.weights.bytes)
            raise Refusal(
                f"Too little memory for a step of {tokens} tokens beside {weights} of weights.",
                f"Lower --max-num-batched-tokens or --max-num-seqs, or {memory.more_memory_remedies(config, False)}.",
            ) from None
        self._held, self._peak = self._device.end_profile()
        self._peak += self.runner.target.builder.activations.most_bytes_in_flight(tokens)  # these steps send nothing
        if config.sizes_steps_by_time:
            self.tokens_per_second = tokens / self._device.time(lambda: self.forward(dummy(crowd, Sampling()), True))

    def _prove_calls(self, most_tokens: int) -> None:
        counts = (1, *_WARM_UP_COUNTS, *self._further_counts(), _LONG_STEP, most_tokens)
        prove_calls(self._calls.values(), sorted({min(count, most_tokens) for count in counts}))
        self._calls = {}

    def _choose_kernels(self) -> None:
        context, device = self.runner.model.context, self._device.torch
        if self._drafter:
            use_cheap_head(self._drafter)
        for model in self.runner.models if self._samples else ():
            model.sampler.picker.prove(context.weights.dtype)
        # Eagerly, the host's time for a launch would decide.
        if self._uses_graphs and not self._config.deterministic:
            tune_gemms(self._gemms, device, (context.groups.tp, context.groups.dp), GraphTimer(device))
        self._gemms = {}  # which can hold a weight that the model has dropped

    def capture_graphs(self, announce: Callable[[str], Callable[[float], None]]) -> None:
        if self._uses_graphs:
            self.runner.capture_graphs(announce)

    def reserve_step_memory(self) -> None:
        self._device.reserve(self._peak)

    def time_decodes(self) -> list[list[tuple[int, float]]]:
        """For the model and any drafter: the seconds of a decode step with so many tokens. All ranks take part."""
        most = min(self._config.most_sampled, _MOST_TIMED[self._config.device])
        sizes = [min(2**n, most) for n in range((most - 1).bit_length() + 1)]

        def seconds(model: GraphedModel, size: int) -> float:
            step = self.runner.dummy_decodes_of_many_tokens(size)
            self.runner.inputs.update(step)
            return self._device.time(partial(self._pass, model, step))

        return [[(size, min(seconds(model, size) for _ in range(2))) for size in sizes] for model in self.runner.models]

    def most_slabs(self) -> int:
        room, free = self._device.budget() - self._held - self._peak, self._device.free() - self._peak
        if self._device.is_gpu:
            free -= memory.GIB // 2  # for the graphs
        return memory.count_slabs(self._config, self.runner.memory, room, free)
