"""The steps that start-up runs. Their requests are all on the dummy row, so they change no real one."""

from collections.abc import Iterator

import numpy as np
from msgspec import structs

from dist_engine.cache.layout import CacheLayout
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import split_evenly
from dist_engine.protocol import Prompt, Sampling
from dist_engine.step import Admission, CacheOperation, ScheduledRequest, SchedulerOutput, StepSize, ZeroSlabs

_GREEDY = Sampling()
# Between them these reach every kernel of the sampler. The last takes the most memory.
_SAMPLINGS = [
    Sampling(temperature=1.0, top_k=top_k, repetition_penalty=penalty, logit_bias=bias, logprobs=1)
    for bias in ({}, {0: 1.0})
    for top_k, penalty in ((0, 1.0), (2, 1.1))
]
# Kernels change their tiles with the number of tokens. With the long step, these reach every range.
_TOKEN_COUNTS = (2, 8, 24, 48, 100, 600)
_FURTHER_TOKEN_COUNTS = (4, 12, 160, 200, 400, 1500)  # for experts, and for quantized and batch-invariant GEMMs
_LONG_STEP = 2049
_HEAD_COUNTS = (48, 100, 160, 200)  # of requests, for those GEMMs as the output head, past the sampler's graphs
_SHARED_KEYS = 256  # on each rank. Attention reads fewer again for each decode.


def _admission(row: int, tokens: list[int], sampling: Sampling = _GREEDY) -> Admission:
    return Admission(row, Prompt.of(tokens).tokens, len(tokens), sampling, long_rope=False)


class DummySteps:
    def __init__(self, config: EngineConfig, dummy_row: int) -> None:
        self._config = config
        self._row = dummy_row
        self._layout = CacheLayout.of(config)
        # The most that one step can have.
        self.max_tokens = min(config.max_num_batched_tokens, config.most_sampled * config.max_model_len)
        # Of the prompt that `caching_a_prompt` computes.
        self._prompt_len = min(self._layout.tokens.span, config.max_model_len, config.max_num_batched_tokens)

    def step(self, counts: list[int], sampling: Sampling = _GREEDY, starts: list[int] | None = None) -> SchedulerOutput:
        """Return a step with so many tokens for each request."""
        starts = starts or [0] * len(counts)
        requests = [
            ScheduledRequest(self._row, start, count, samples=True) for start, count in zip(starts, counts, strict=True)
        ]
        return self._on_all_replicas(SchedulerOutput(requests, [_admission(self._row, [0], sampling)]))

    def _on_all_replicas(self, step: SchedulerOutput) -> SchedulerOutput:
        """Return the step as it is when every replica runs its like."""
        if not self._config.lockstep:
            return step
        return structs.replace(step, across_dp=[step.size] * self._config.ep_replicas)

    def with_drafting(self, step: SchedulerOutput) -> SchedulerOutput | None:
        """Return the step with two drafts asked for each request, unless the context has no room for those."""
        draft_length = 2
        if step.starts[0] + max(step.counts) + draft_length > self._config.max_model_len:
            return None
        requests = [structs.replace(request, wants_drafts=True) for request in step.requests]
        return self._on_all_replicas(structs.replace(step, requests=requests, draft_length=draft_length))

    # To compile the kernels.

    @property
    def token_counts(self) -> tuple[int, ...]:
        """Sizes of a step that together reach every tiling of this model's kernels."""
        config = self._config
        has_further_tilings = config.model.quantization or config.model.is_moe or config.deterministic
        further_counts = _FURTHER_TOKEN_COUNTS if has_further_tilings else ()
        return *_TOKEN_COUNTS, *further_counts, _LONG_STEP

    def reaching_every_kernel(self, logprobs: int | None) -> Iterator[SchedulerOutput]:
        config = self._config
        for sampling in _SAMPLINGS:
            yield self.step([1], structs.replace(sampling, logprobs=logprobs))
        operations: list[CacheOperation] = [ZeroSlabs([0])]
        for group, retention in enumerate(self._layout.retentions):
            operations += retention.harmless_operations(group)
        yield structs.replace(self.step([1] * min(2, config.max_num_seqs)), operations=operations)
        for count in self.token_counts:
            yield self.step([min(count, config.max_num_batched_tokens, config.max_model_len)])
        if config.lockstep:
            yield from self._beside_a_long_step()
        head_counts = _HEAD_COUNTS if config.model.quantization or config.deterministic else ()
        for count in (*head_counts, config.most_sampled):
            yield self.step([1] * min(count, config.most_sampled))
        yield self._decodes_that_share_keys()
        if config.most_draft_tokens and config.max_model_len > 1:
            step = self.step([2])
            verification = structs.replace(step.requests[0], drafts=[0])
            yield self._on_all_replicas(structs.replace(step, requests=[verification]))

    def _decodes_that_share_keys(self) -> SchedulerOutput:
        """Return decodes after a common prefix. Attention has kernels of its own for those, which drafts take too."""
        config = self._config
        prefix_len = min(_SHARED_KEYS * config.dcp, config.max_model_len - 1)
        return self.step([1] * config.most_sampled, starts=[prefix_len] * config.most_sampled)

    def _beside_a_long_step(self) -> Iterator[SchedulerOutput]:
        """Yield small steps that send exact counts, as they do while another replica has a long one."""
        config = self._config
        across_dp = [StepSize(self.max_tokens, only_decodes=False)] * config.ep_replicas
        for count in (1, *self.token_counts[:-1]):
            step = self.step([min(count, config.max_num_batched_tokens, config.max_model_len)])
            yield structs.replace(step, across_dp=across_dp)

    # To measure memory and speed.

    def fullest(self, sampling: Sampling = _GREEDY, prefix_len: int = 0) -> SchedulerOutput:
        """Return a step with the most tokens, and the most requests."""
        counts = [len(part) for part in reversed(split_evenly(self.max_tokens, self._config.most_sampled))]
        return self.step(counts, sampling, [prefix_len] * len(counts))

    def taking_most_memory(self) -> Iterator[SchedulerOutput]:
        config = self._config
        fullest = self.fullest(_SAMPLINGS[-1])
        yield fullest
        # After a prefix, MLA and sparse attention take forms that need more memory for each token.
        prefix_len = min(config.model.long_prefix, config.max_model_len - max(fullest.counts))
        if prefix_len > 0:
            yield self.fullest(prefix_len=prefix_len)
        # With the whole context behind it, since some backends' scratch grows with that.
        chunk = min(self.max_tokens, config.max_model_len, 256)
        yield self.step([chunk], _SAMPLINGS[-1], [config.max_model_len - chunk])

    def decodes_of_many_tokens(self, count: int) -> SchedulerOutput:
        """Return decodes of different tokens. Those of one token would all go to the same experts."""
        tokens = self._spread_tokens(min(64, self._config.max_model_len))
        starts = [index % max(len(tokens) - 1, 1) for index in range(count)]
        return structs.replace(self.step([1] * count, starts=starts), admitted=[_admission(self._row, tokens)])

    def _spread_tokens(self, count: int) -> list[int]:
        return np.linspace(0, self._config.model.vocab_size - 1, count + 2, dtype=int)[1:-1].tolist()

    # To capture and prove the CUDA graphs.

    def caching_a_prompt(self) -> SchedulerOutput:
        """Return a step that computes up to a block of tokens in row 0, for the dummy row to read.

        It writes to the slabs of `CacheLayout.one_block_in_each_group`.
        """
        tokens = self._spread_tokens(self._prompt_len)
        operations: list[CacheOperation] = []
        for group, block in enumerate(self._layout.one_block_in_each_group()):
            operations += self._layout.retentions[group].lend_block(group, block, writer=0, reader=self._row)
        step = SchedulerOutput(
            requests=[ScheduledRequest(row=0, start=0, num_tokens=len(tokens), samples=True)],
            admitted=[_admission(0, tokens), _admission(self._row, tokens)],
            operations=operations,
        )
        return self._on_all_replicas(step)

    def forgetting_the_prompt(self) -> SchedulerOutput:
        """Return a step of operations alone, which takes that prompt's blocks from the dummy row and zeroes them."""
        slabs = list(range(1, 1 + len(self._layout.retentions)))
        return SchedulerOutput(admitted=[_admission(self._row, [0])], operations=[ZeroSlabs(slabs)])

    def decodes(self, count: int) -> SchedulerOutput:
        return self.step([1] * count)

    def decodes_in_the_prompt(self, count: int) -> SchedulerOutput:
        """Return decodes at different positions of the prompt that `caching_a_prompt` computes."""
        starts = [self._prompt_len - 1 - index % self._prompt_len for index in range(count)]
        return self.step([1] * count, starts=starts)
