"""Brings one rank's model runner up, in stages that all ranks of a replica go through together."""

from collections.abc import Callable, Collection
from contextlib import ExitStack

import torch

from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig
from dist_engine.errors import Refusal
from dist_engine.kernels.choices import Recording
from dist_engine.kernels.cpu.library import library
from dist_engine.kernels.precompile import precompiling
from dist_engine.layers.quantization import Quantization
from dist_engine.models.drafter_loader import build_drafter, has_drafter, load_drafter, use_cheap_head
from dist_engine.models.loader import build_model, load_weights
from dist_engine.models.prefetch import ALONE, PrefetchShare
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.step import SchedulerOutput
from dist_engine.weight_commands import MemoryTag
from dist_engine.worker import memory
from dist_engine.worker.device import Device
from dist_engine.worker.expert_balancer import ExpertBalancer
from dist_engine.worker.gemm_tuning import GraphTimer, tune_gemms
from dist_engine.worker.invariance import prove_invariance
from dist_engine.worker.kernel_proofs import prove_calls
from dist_engine.worker.model_runner import ModelRunner
from dist_engine.worker.sampler import HiddenStates
from dist_engine.worker.sleep import SleepMemory, prove_sleep
from dist_engine.worker.trials import run_trials
from dist_engine.worker.warm_up import WarmUp
from dist_engine.worker.weight_updater import WeightUpdater

_GRAPH_BYTES = memory.GIB // 2


def prove_kernels(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Prove the kernels that the model and the flags call for. Return the lines for the start-up log."""
    if config.settings.enable_sleep_mode and device.type == "cuda":
        prove_sleep(device)
    notes = prove_invariance(config, groups, device) if config.deterministic else _prove_formats(config, device)
    return notes + run_trials(config, groups, device)


def _prove_formats(config: EngineConfig, device: torch.device) -> list[str]:
    dtype = getattr(torch, config.dtype)
    notes = Quantization(config.model.quantization).prepare(device, dtype)
    if config.speculation and config.speculation.model:
        drafter_notes = Quantization(config.speculation.model.quantization).prepare(device, dtype)
        notes += [f"The drafter: {note}" for note in drafter_notes if note not in notes]
    return notes


class Worker:
    """The stages are `load`, `profile`, `allocate_cache`, `capture_graphs` and `reserve_step_memory`."""

    def __init__(
        self, config: EngineConfig, rank: ParallelRank, groups: Groups, device: Device, backend: AttentionBackend
    ) -> None:
        self._config = config
        self._device = device
        self._samples = rank.in_last_stage
        self._uses_graphs = device.is_gpu and backend.capabilities.graphs and not config.settings.enforce_eager
        regions = self._regions = SleepMemory(device.torch) if config.settings.enable_sleep_mode else None
        model = build_model(config, rank, groups, device.torch, regions.weights if regions else None)
        if not model.context.kernels.choices.fit_in_graphs:
            self._uses_graphs = False
        self._drafter = None
        if has_drafter(config, rank):
            self._drafter = build_drafter(model, regions.drafter if regions else None)
        self.updater = WeightUpdater([model, self._drafter] if self._drafter else [model])
        self.runner = ModelRunner(model, self._drafter, backend, device.torch)
        self.warm_up = WarmUp(self.runner)
        self.balancer: ExpertBalancer | None = None
        self.sample = self.runner.sample
        self._recording = Recording()
        self._held_bytes = 0  # between steps, without the cache
        self._step_bytes = 0  # beyond those, at the peak of the largest step
        self.tokens_per_second: float | None = None  # in the largest step, on a GPU, where steps are sized by time

    def forward(self, step: SchedulerOutput) -> HiddenStates:
        if self.balancer:
            self.balancer.before_step()
        return self.runner.forward(step)

    def apply(self, step: SchedulerOutput) -> None:
        """Take a step that computes nothing. With a call, return only once the device has run all steps up to it."""
        self.runner.prepare(step)
        if step.call and self._device.is_gpu:
            torch.cuda.current_stream().synchronize()

    def load(self, report: Callable[[float], None], share: PrefetchShare = ALONE) -> None:
        """Fill the weights. On a GPU the kernels compile meanwhile, and all ranks must get here together."""
        expert_maps = [layer for graphed in self.runner.models for layer in graphed.model.context.expert_maps]
        if self._config.eplb and expert_maps:
            self.balancer = ExpertBalancer(self._config.eplb, expert_maps, self.runner.model.context.groups)
        with ExitStack() as meanwhile:
            if self._device.is_gpu:
                choices = self.runner.model.context.kernels.choices
                meanwhile.enter_context(precompiling(self._device.torch))
                # Eagerly, the host's time for a launch would decide between GEMM kernels.
                self._recording = meanwhile.enter_context(choices.record(times_gemms=self._uses_graphs))
                self.warm_up.launch_every_kernel()
            load_weights(self.runner.model, report, share)
            if self._drafter:
                load_drafter(self._drafter, report)

    def profile(self) -> None:
        """Prove and choose the kernels. Then run the largest steps that can come, to learn their memory."""
        config = self._config
        if not self._device.is_gpu:
            if config.dtype == "bfloat16":
                library()  # builds the C kernels
            return
        max_tokens = self.warm_up.steps.max_tokens
        try:
            self._prove_calls()
            self._choose_kernels()
            self._recording = Recording()  # it can hold a weight that the model has dropped
            self._device.start_profile()
            self.warm_up.run_every_size()
        except torch.OutOfMemoryError:
            weights = memory.gib(self.runner.model.context.weights.bytes)
            raise Refusal(
                f"Too little memory for a step of {max_tokens} tokens beside {weights} of weights.",
                f"Lower --max-num-batched-tokens or --max-num-seqs, or {memory.more_memory_remedies(config, False)}.",
            ) from None
        self._held_bytes, self._step_bytes = self._device.end_profile()
        if self._regions:
            self._held_bytes += self._regions.weight_bytes
        # Those steps sent nothing to the next stage.
        self._step_bytes += self.runner.target.builder.activations.most_bytes_in_flight(max_tokens)
        if self.runner.model.tower:
            self._step_bytes += memory.encoded_image_bytes(config)
        if config.sizes_steps_by_time:
            self.tokens_per_second = self.warm_up.tokens_per_second(self._device)

    def _prove_calls(self) -> None:
        steps = self.warm_up.steps
        counts = {min(count, steps.max_tokens) for count in (1, *steps.token_counts, steps.max_tokens)}
        prove_calls(self._recording.calls.values(), sorted(counts))
        self._recording.calls.clear()

    def _choose_kernels(self) -> None:
        context = self.runner.model.context
        device = self._device.torch
        if self._drafter:
            use_cheap_head(self._drafter)
        if self._samples:
            for model in self.runner.models:
                model.sampler.picker.prove(context.weights.dtype)
        if self._uses_graphs and not self._config.deterministic:
            groups = (context.groups.tp, context.groups.dp)
            context.kernels.choices.gemms |= tune_gemms(self._recording.gemms, device, groups, GraphTimer(device))

    def most_slabs(self) -> int:
        """Return how many slabs of cache this rank has room for, or refuse if that is too few."""
        room = self._device.budget() - self._held_bytes - self._step_bytes
        free = self._device.free() - self._step_bytes
        if self._device.is_gpu:
            free -= _GRAPH_BYTES + memory.graph_slot_bytes(self._config)
        return memory.count_slabs(self._config, self.runner.memory, room, free)

    def allocate_cache(self, slabs: int) -> None:
        self.runner.allocate_cache(slabs, self._regions.cache if self._regions else None)

    def capture_graphs(self, announce: Callable[[str], Callable[[float], None]]) -> None:
        if self._uses_graphs:
            self.warm_up.capture_graphs(announce)

    def reserve_step_memory(self) -> None:
        self._device.reserve(self._step_bytes)

    def sleep(self, keeps_weights: bool) -> None:
        assert self._regions
        self._regions.sleep(self.runner.model.context.weights, keeps_weights)

    def wake_up(self, tags: Collection[MemoryTag]) -> None:
        assert self._regions
        self._regions.wake_up(tags)
        if "kv_cache" in tags:
            self.reserve_step_memory()

    def time_decodes(self) -> list[list[tuple[int, float]]]:
        return self.warm_up.time_decodes(self._device)
