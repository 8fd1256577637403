"""From hidden states to tokens and log-probabilities, without waiting for the device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import as_int64, upload
from dist_engine.layers.embedding import VocabShard
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.models.base import Model
from dist_engine.models.drafter import Drafter
from dist_engine.protocol import TokenLogprobs
from dist_engine.step import Masks, ScheduledRequest, SchedulerOutput, StepResult
from dist_engine.worker.cuda_graphs import DecodeGraphs, DummyDecodes, Replayed, SamplerGraphs
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.logits_processors import apply_masks
from dist_engine.worker.token_picker import TokenPicker, filter_inputs, plain_inputs

# Rows of the vocabulary's width that the slower paths work on at a time.
SLICE = 64


class HiddenStates(NamedTuple):
    """Of the tokens that need logits, in the order of `logits_rows`. Padding can follow."""

    tensor: Tensor
    graph_size: int | None = None  # set if the tensor is the output of that decode graph


def _to_host(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True)


class _PendingLogprobs:
    """The log-probabilities of some tokens, on their way to the host."""

    def __init__(
        self, logits: Tensor, tokens: Tensor, counts: list[int], kernels: KernelTable, normalizes: bool = True
    ) -> None:
        """`counts` says how many of the likeliest tokens each row reports. Unless it `normalizes`, they are logits."""
        logprobs = kernels.log_softmax(logits) if normalizes else logits.float()
        top_logprobs, top_ids = kernels.top_logprobs(logprobs, min(max(counts), logits.shape[1]))
        chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])
        ranks = (logprobs > chosen).sum(dim=1) + 1
        self._columns = [_to_host(column) for column in (chosen[:, 0], ranks, top_ids, top_logprobs)]
        self._counts = counts

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self._counts, *(column.tolist() for column in self._columns), strict=True)
        return [TokenLogprobs(logprob, rank, ids[:count], values[:count]) for count, logprob, rank, ids, values in rows]


@dataclass
class PendingResult:
    """A step's samples, on their way to the host."""

    step: SchedulerOutput
    tokens: Tensor | None = None  # one for each sampled position
    logprobs: list[tuple[list[int], _PendingLogprobs]] = field(default_factory=list)  # with their places in `tokens`
    prompt_logprobs: list[list[_PendingLogprobs]] = field(default_factory=list)  # in slices, for each scored request
    drafts: Tensor | None = None  # beside `tokens`: the draft that each sample is compared with
    usable_drafts: dict[int, int] = field(default_factory=dict)  # by row
    routed_experts: Tensor | None = None
    done: torch.cuda.Event | None = None
    _kept: list[range] | None = field(default=None, init=False)  # both the drafter and `wait` ask for it

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        tokens = [] if self.tokens is None else self.tokens.tolist()
        logprobs_at: dict[int, TokenLogprobs] = {}
        for places, pending in self.logprobs:
            logprobs_at.update(zip(places, pending.read(), strict=True))
        result = StepResult([])
        if self.routed_experts is not None:
            result.routed_experts = self.routed_experts.numpy().tobytes()
        for slices in self.prompt_logprobs:
            result.prompt_logprobs.append([entry for pending in slices for entry in pending.read()])
        if not self.step.verifying:
            result.tokens = [[token] for token in tokens]
            result.logprobs = {place: [entry] for place, entry in logprobs_at.items()}
            return result
        for index, kept in enumerate(self.kept_positions()):
            result.tokens.append(tokens[kept.start : kept.stop])
            if kept.start in logprobs_at:
                result.logprobs[index] = [logprobs_at[place] for place in kept]
        return result

    def kept_positions(self) -> list[range]:
        """Return each sampled request's sampled positions that count. With drafts, this waits for the device."""
        if self._kept is None:
            self._kept = self._find_kept()
        return self._kept

    def _find_kept(self) -> list[range]:
        if self.tokens is None or self.drafts is None:
            return [range(place, place + 1) for place in range(len(self.step.sampled))]
        if self.done is not None:
            self.done.synchronize()
        tokens = self.tokens.tolist()
        drafts = self.drafts.tolist()
        kept = []
        start = 0
        for request in self.step.sampled:
            last = start + self.usable_drafts.get(request.row, request.num_drafts)
            # A sample counts only if it was taken after drafts that all equal the samples before it.
            first_mismatch = next((place for place in range(start, last) if drafts[place] != tokens[place]), last)
            kept.append(range(start, first_mismatch + 1))
            start += request.num_drafts + 1
        return kept


class _Positions(NamedTuple):
    """Where a step samples: one entry for each request, and one more for each of its drafts."""

    rows: list[int]
    lengths: list[int]  # the tokens before the new one
    masked: list[int]  # which entries have a grammar's mask

    @classmethod
    def of(cls, step: SchedulerOutput) -> "_Positions":
        if not (step.verifying or step.masked):
            rows = [request.row for request in step.sampled]
            return cls(rows, [request.start + request.num_tokens for request in step.sampled], [])
        positions = cls([], [], [])
        for request in step.sampled:
            end = request.end
            lengths = range(end - request.num_drafts, end + 1)
            if request.is_masked:
                first = len(positions.rows)
                positions.masked.extend(range(first, first + len(lengths)))
            positions.rows.extend([request.row] * len(lengths))
            positions.lengths.extend(lengths)
        return positions

    def take(self, places: np.ndarray) -> "_Positions":
        """Return some of the entries, without their masks."""
        return _Positions([self.rows[place] for place in places], [self.lengths[place] for place in places], [])


class Sampler:
    """Every rank of a replica samples the same tokens. Only one that `reports` takes log-probabilities."""

    def __init__(self, model: Model, inputs: InputBatch, reports: bool) -> None:
        context = model.context
        self._head = model.head
        self._lora = context.lora
        self._inputs = inputs
        self._device = inputs.device
        self._reports = reports
        self._is_drafter = isinstance(model, Drafter)
        self._shard = VocabShard(context)
        self._kernels = context.kernels
        self._reports_processed = context.config.settings.logprobs_mode.startswith("processed")
        self._normalizes = context.config.settings.logprobs_mode.endswith("logprobs")
        self.picker = TokenPicker(self._shard, context.groups.tp, inputs.flat_tokens, context.kernels)
        # By whether any request has a top-k, top-p, min-p or a penalty.
        self._graphs = {
            False: SamplerGraphs("sampling", model.head, self.picker.from_shards, self._device),
            True: SamplerGraphs("filtered sampling", model.head, self._gather_and_pick, self._device),
        }

    def capture(self, decode: DecodeGraphs, dummy: DummyDecodes) -> Iterator[Replayed]:
        if self.picker.fits_graphs:
            for has_filters, graphs in self._graphs.items():
                padding = partial(self._picker_inputs, _Positions([], [], []), has_filters)
                yield from graphs.capture(decode, dummy, padding, self._shard.gather)

    def sample(self, step: SchedulerOutput, hidden: HiddenStates, masks: Masks | None = None) -> PendingResult:
        result = PendingResult(step)
        positions = _Positions.of(step)
        if step.verifying:
            result.drafts = self._read_drafts(positions)  # which the samples are about to overwrite
            result.usable_drafts = masks.usable_drafts if masks else {}
        start = len(positions.rows)
        for request in step.scored:
            result.prompt_logprobs.append(
                self._score_prompt(request, hidden.tensor[start : start + request.num_tokens])
            )
            start += request.num_tokens
        host_reads_tokens = self._reports or bool(step.verifying)
        if step.sampled:
            settings = self._inputs.settings.take(positions.rows)  # many times faster than indexing
            logits, tokens, restricted = self._sample(hidden, positions, settings, masks)
            if host_reads_tokens:
                result.tokens = _to_host(tokens[: len(settings)])
            if not self._is_drafter:
                self._take_logprobs(logits, restricted, tokens, positions, settings, result)
        if host_reads_tokens and self._device.type == "cuda":
            result.done = torch.cuda.Event()
            result.done.record()
        return result

    def _read_drafts(self, positions: _Positions) -> Tensor:
        offsets = np.array(positions.rows) * self._inputs.row_length + positions.lengths
        (places,) = upload(self._device, as_int64(offsets))
        return _to_host(self._inputs.flat_tokens.index_select(0, places))

    def _sample(
        self, hidden: HiddenStates, positions: _Positions, settings: np.ndarray, masks: Masks | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return this rank's logits, the tokens, and any result of `_restrict`. Padding can follow the first two."""
        has_filters = _has_filters(settings)
        is_restricted = bool(masks or np.count_nonzero(settings["restricted"]))
        if self._lora:
            self._lora.select(settings["adapter_slot"])
        graphs = self._graphs[has_filters]
        if not is_restricted and hidden.graph_size and hidden.graph_size in graphs.graphs:
            padded_inputs = self._picker_inputs(positions, has_filters, hidden.graph_size)
            logits, tokens = graphs.replay(hidden.graph_size, padded_inputs)
            return logits, tokens, None
        inputs = upload(self._device, *self._picker_inputs(positions, has_filters, len(positions.rows)))
        logits = self._head(hidden.tensor[: len(positions.rows)])
        if is_restricted:
            restricted = self._restrict(logits, positions, settings, masks)
            return logits, self.picker.from_whole(restricted, *inputs), restricted
        if has_filters:
            return logits, self._gather_and_pick(logits, *inputs), None
        return logits, self.picker.from_shards(logits, *inputs), None

    def _gather_and_pick(self, logits: Tensor, *inputs: Tensor) -> Tensor:
        return self.picker.from_whole(self._shard.gather(logits), *inputs)

    def _restrict(self, logits: Tensor, positions: _Positions, settings: np.ndarray, masks: Masks | None) -> Tensor:
        """Return a copy of the whole vocabulary's logits with biases and masks, to sample from."""
        logits = self._shard.gather(logits).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        masked_places = set(positions.masked) if masks else set()
        for place in np.flatnonzero(settings["restricted"]).tolist():
            restrictions = self._inputs.restrictions[positions.rows[place]]
            restrictions.apply(logits[place], positions.lengths[place], is_masked=place in masked_places)
        if masks:
            masked = np.array(positions.masked)
            words = np.frombuffer(masks.bits, dtype=np.int32).reshape(len(masked), -1)
            for indices in _slices(np.arange(len(masked))):
                apply_masks(logits, masked[indices], words[indices])
        return logits

    def _picker_inputs(self, positions: _Positions, has_filters: bool, padded_to: int) -> list[np.ndarray]:
        padding = padded_to - len(positions.rows)
        rows = np.array(positions.rows + [self._inputs.dummy_row] * padding)
        lengths = np.array(positions.lengths + [1] * padding)
        settings = self._inputs.settings.take(rows)
        starts = rows * self._inputs.row_length
        inputs = plain_inputs(settings, starts, lengths)
        if has_filters:
            inputs += filter_inputs(settings, starts, lengths)
        return inputs

    def _take_logprobs(
        self,
        logits: Tensor,
        restricted: Tensor | None,
        tokens: Tensor,
        positions: _Positions,
        settings: np.ndarray,
        result: PendingResult,
    ) -> None:
        """Add the log-probabilities of the positions that want them to the result."""
        counts = settings["logprobs"]
        (wanted,) = (counts >= 0).nonzero()
        for places in _slices(wanted):
            (index,) = upload(self._device, places)
            if self._reports_processed and restricted is not None:
                whole = restricted[index]
            else:
                whole = self._shard.gather(logits[index])  # a collective, so every rank takes part
            if not self._reports:
                continue
            if self._reports_processed:
                inputs = self._picker_inputs(positions.take(places), _has_filters(settings[places]), len(places))
                whole = self.picker.processed_logits(whole, tokens[index], *upload(self._device, *inputs))
            pending = _PendingLogprobs(whole, tokens[index], counts[places].tolist(), self._kernels, self._normalizes)
            result.logprobs.append((places.tolist(), pending))

    def _score_prompt(self, request: ScheduledRequest, hidden: Tensor) -> list[_PendingLogprobs]:
        """Return the log-probability of the prompt's token after each of these."""
        settings = self._inputs.settings[request.row]
        targets = self._inputs.tokens[request.row, request.start + 1 : min(request.end + 1, settings["prompt_len"])]
        if self._lora:
            self._lora.select(np.full(SLICE, settings["adapter_slot"]))
        slices = []
        for states, tokens in zip(hidden[: len(targets)].split(SLICE), targets.split(SLICE), strict=True):
            logits = self._shard.gather(self._head(states))
            if self._reports:
                counts = [int(settings["prompt_logprobs"])] * len(tokens)
                slices.append(_PendingLogprobs(logits, tokens, counts, self._kernels))
        return slices


def _has_filters(settings: np.ndarray) -> bool:
    return bool(np.count_nonzero(settings["filtered"]) or np.count_nonzero(settings["penalized"]))


def _slices(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + SLICE] for start in range(0, len(indices), SLICE)]
