"""Runs dummy steps at start-up, so that no kernel, allocation or CUDA graph first meets a user's request."""

from collections.abc import Callable
from functools import partial

from dist_engine.step import SchedulerOutput
from dist_engine.worker.cuda_graphs import DummyDecodes, prove_graphs
from dist_engine.worker.device import Device
from dist_engine.worker.dummy_steps import DummySteps
from dist_engine.worker.graphed_model import GraphedModel
from dist_engine.worker.model_runner import ModelRunner

# From about so many tokens on, a step's time grows in proportion to them.
_MAX_TIMED_TOKENS = {"cuda": 512, "cpu": 16}


class WarmUp:
    """All ranks of a stage must call each method together. The other stages take no part."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._context = runner.model.context
        self._config = self._context.config
        self._samples = self._context.rank.in_last_stage
        self.steps = DummySteps(self._config, runner.inputs.dummy_row)

    def launch_every_kernel(self) -> None:
        """For precompiling, during which no kernel runs. So the sampled tokens are garbage, and must be wiped."""
        inputs = self._runner.inputs
        self._runner.allocate_cache(0)
        for step in self.steps.reaching_every_kernel(logprobs=None):
            inputs.update(step)
            for model in self._runner.models:
                self._run_model(model, step)
                inputs.tokens[inputs.dummy_row] = 0

    def run_every_size(self) -> None:
        """Run the small steps and the largest that can come, which shows the peak of their memory."""
        if self._runner.target.builder.encoder:
            self._runner.target.builder.encoder.encode_largest()
        for step in (*self.steps.reaching_every_kernel(logprobs=1), *self.steps.taking_most_memory()):
            self._dummy_run(step)  # as a busy server runs it, with no drafts
            drafting_step = self.steps.with_drafting(step) if len(self._runner.models) > 1 else None
            if drafting_step:
                self._dummy_run(drafting_step)

    def capture_graphs(self, announce: Callable[[str], Callable[[float], None]]) -> None:
        """Capture every graph and prove it."""
        runner = self._runner
        runner.forward(self.steps.caching_a_prompt(), alone=True)
        dummy = DummyDecodes(alike=self.steps.decodes, varied=self.steps.decodes_in_the_prompt)
        # One model after the other, since proving a sampler changes the dummy row's tokens.
        for model in runner.models:
            # Under expert parallelism, the replicas would have to agree on the size of a piecewise graph.
            piecewise = model is runner.target and not self._config.lockstep
            all_replays = model.capture(dummy, announce("capturing CUDA graphs"), piecewise)
            announce("checking CUDA graphs")
            for replays in all_replays:
                prove_graphs(replays, self._context.groups.tp)
        runner.inputs.update(self.steps.forgetting_the_prompt())

    def tokens_per_second(self, device: Device) -> float:
        """Return the speed of the largest step."""
        return self.steps.max_tokens / device.time(lambda: self._runner.forward(self.steps.fullest(), alone=True))

    def time_decodes(self, device: Device) -> list[list[tuple[int, float]]]:
        """For the model and any drafter: return the seconds of a decode step, at some numbers of tokens."""
        largest = min(self._config.most_sampled, _MAX_TIMED_TOKENS[self._config.device])
        sizes = [min(2**exponent, largest) for exponent in range((largest - 1).bit_length() + 1)]

        def seconds(model: GraphedModel, size: int) -> float:
            step = self.steps.decodes_of_many_tokens(size)
            self._runner.inputs.update(step)
            return device.time(partial(self._run_model, model, step))

        def best_seconds(model: GraphedModel, size: int) -> float:
            return min(seconds(model, size) for _ in range(2))

        return [[(size, best_seconds(model, size)) for size in sizes] for model in self._runner.models]

    def _run_model(self, model: GraphedModel, step: SchedulerOutput) -> None:
        """Run one model's forward pass and sampling."""
        hidden = model.forward(step)
        if self._samples:
            model.sampler.sample(step, hidden)

    def _dummy_run(self, step: SchedulerOutput) -> None:
        hidden = self._runner.forward(step, alone=True)
        if self._samples:
            self._runner.sample(step, hidden)
