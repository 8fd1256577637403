"""From hidden states to tokens and log-probabilities, without waiting for the device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import as_int64, upload
from dist_engine.kernels import invariant
from dist_engine.layers.embedding import VocabShard
from dist_engine.models.base import Model
from dist_engine.models.drafter import Drafter
from dist_engine.protocol import TokenLogprobs
from dist_engine.step import Masks, SchedulerOutput, StepResult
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


class _Scores:
    """The log-probabilities of some tokens, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: list[int], deterministic: bool) -> None:
        most = min(max(counts), logits.shape[1])
        if deterministic:
            logprobs = invariant.log_softmax(logits)
            values = logprobs.gather(1, ids := invariant.top_ids(logprobs, most))
        else:
            logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
            values, ids = logprobs.topk(most)
        chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])
        self._columns = [_to_host(x) for x in (chosen[:, 0], (logprobs > chosen).sum(dim=1) + 1, ids, values)]
        self._counts = counts

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self._counts, *(column.tolist() for column in self._columns), strict=True)
        return [TokenLogprobs(logprob, rank, ids[:n], values[:n]) for n, logprob, rank, ids, values in rows]


@dataclass
class PendingResult:
    step: SchedulerOutput
    tokens: Tensor | None = None  # one for each sampled position
    logprobs: list[tuple[list[int], _Scores]] = field(default_factory=list)  # with their places in `tokens`
    prompt_logprobs: list[list[_Scores]] = field(default_factory=list)
    drafts: Tensor | None = None  # beside `tokens`: the draft that each sample is compared with
    usable_drafts: dict[int, int] = field(default_factory=dict)  # by row
    done: torch.cuda.Event | None = None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        tokens = [] if self.tokens is None else self.tokens.tolist()
        scores = {place: row for places, some in self.logprobs for place, row in zip(places, some.read(), strict=True)}
        result = StepResult(
            [], prompt_logprobs=[[x for some in each for x in some.read()] for each in self.prompt_logprobs]
        )
        if not self.step.verifying:
            result.tokens, result.logprobs = [[token] for token in tokens], {n: [row] for n, row in scores.items()}
            return result
        for place, kept in enumerate(self.kept_positions()):
            result.tokens.append(tokens[kept.start : kept.stop])
            if kept.start in scores:
                result.logprobs[place] = [scores[n] for n in kept]
        return result

    def kept_positions(self) -> list[range]:
        """For each sampled request, the sampled positions that count. With drafts, this waits for the device."""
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
            first_mismatch = next((n for n in range(start, last) if drafts[n] != tokens[n]), last)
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
            for length in range(request.end - request.num_drafts, request.end + 1):
                if request.is_masked:
                    positions.masked.append(len(positions.rows))
                positions.rows.append(request.row)
                positions.lengths.append(length)
        return positions


class Sampler:
    """Every rank of a replica samples the same tokens. Only one that `reports` takes log-probabilities."""

    def __init__(self, model: Model, inputs: InputBatch, reports: bool) -> None:
        self._head, self._inputs, self._reports, self._device = model.head, inputs, reports, inputs.device
        self._shard, self._drafts = VocabShard(model.context), isinstance(model, Drafter)
        deterministic = model.context.config.deterministic
        self._scores = partial(_Scores, deterministic=deterministic)
        self.picker = TokenPicker(self._shard, model.context.groups.tp, inputs.flat_tokens, deterministic)
        # By whether any request has a top-k, top-p, min-p or a penalty.
        self._graphs = {
            False: SamplerGraphs("sampling", model.head, self.picker.from_shards, self._device),
            True: SamplerGraphs("filtered sampling", model.head, self._gather_and_pick, self._device),
        }

    def capture(self, decode: DecodeGraphs, dummy: DummyDecodes) -> Iterator[Replayed]:
        if self.picker.fits_graphs:
            for filters, graphs in self._graphs.items():
                yield from graphs.capture(decode, dummy, partial(self._arrays, [], [], filters), self._shard.gather)

    def sample(self, step: SchedulerOutput, hidden: HiddenStates, masks: Masks | None = None) -> PendingResult:
        result = PendingResult(step)
        positions = _Positions.of(step)
        if step.verifying:
            result.drafts = self._read_drafts(positions)  # which the samples are about to overwrite
            result.usable_drafts = masks.usable_drafts if masks else {}
        start = len(positions.rows)
        for request in step.scored:
            chunk = hidden.tensor[start : start + request.num_tokens]
            result.prompt_logprobs.append(self._score_prompt(request.row, request.start, chunk))
            start += request.num_tokens
        if step.sampled:
            settings = self._inputs.settings.take(positions.rows)  # many times faster than indexing
            logits, tokens = self._sample(hidden, positions, settings, masks)
            if self._reports or step.verifying:
                result.tokens = _to_host(tokens[: len(settings)])
            if not self._drafts:
                self._report(logits, tokens, settings["logprobs"], result)
        if (self._reports or step.verifying) and self._device.type == "cuda":
            result.done = torch.cuda.Event()
            result.done.record()
        return result

    def _read_drafts(self, positions: _Positions) -> Tensor:
        offsets = np.array(positions.rows) * self._inputs.row_length + positions.lengths
        (places,) = upload(self._device, as_int64(offsets))
        return _to_host(self._inputs.flat_tokens.index_select(0, places))

    def _sample(
        self, hidden: HiddenStates, positions: _Positions, settings: np.ndarray, masks: Masks | None
    ) -> tuple[Tensor, Tensor]:
        """This rank's logits and the tokens, which can be followed by those of padding."""
        rows, lengths, size = positions.rows, positions.lengths, hidden.graph_size
        filters = any(np.count_nonzero(settings[name]) for name in ("filtered", "penalized"))
        restricted = masks or np.count_nonzero(settings["restricted"])
        if not restricted and size and size in self._graphs[filters].graphs:
            return self._graphs[filters].replay(size, self._arrays(rows, lengths, filters, size))
        inputs = upload(self._device, *self._arrays(rows, lengths, filters, len(rows)))
        logits = self._head(hidden.tensor[: len(rows)])
        if restricted:
            return logits, self.picker.from_whole(self._restrict(logits, positions, settings, masks), *inputs)
        return logits, (self._gather_and_pick if filters else self.picker.from_shards)(logits, *inputs)

    def _gather_and_pick(self, logits: Tensor, *inputs: Tensor) -> Tensor:
        return self.picker.from_whole(self._shard.gather(logits), *inputs)

    def _restrict(self, logits: Tensor, positions: _Positions, settings: np.ndarray, masks: Masks | None) -> Tensor:
        """The whole vocabulary's logits to sample from. Log-probabilities are those of the model's own."""
        logits = self._shard.gather(logits).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        masked_places = set(positions.masked) if masks else set()
        for place in np.flatnonzero(settings["restricted"]).tolist():
            restrictions = self._inputs.restrictions[positions.rows[place]]
            restrictions.apply(logits[place], positions.lengths[place], is_masked=place in masked_places)
        if masks:
            masked = np.array(positions.masked)
            words = np.frombuffer(masks.bits, dtype=np.int32).reshape(len(masked), -1)
            for some in _slices(np.arange(len(masked))):
                apply_masks(logits, masked[some], words[some])
        return logits

    def _arrays(self, rows: list[int], lengths: list[int], filters: bool, padded_to: int) -> list[np.ndarray]:
        padding = padded_to - len(rows)
        index, positions = np.array(rows + [self._inputs.dummy_row] * padding), np.array(lengths + [1] * padding)
        where = self._inputs.settings.take(index), index * self._inputs.row_length, positions
        return plain_inputs(*where) + filter_inputs(*where) if filters else plain_inputs(*where)

    def _report(self, logits: Tensor, tokens: Tensor, counts: np.ndarray, result: PendingResult) -> None:
        for some in _slices(np.flatnonzero(counts >= 0)):
            (index,) = upload(self._device, some)
            whole = self._shard.gather(logits[index])  # a collective, so every rank takes part
            if self._reports:
                result.logprobs.append((some.tolist(), self._scores(whole, tokens[index], counts[some].tolist())))

    def _score_prompt(self, row: int, start: int, hidden: Tensor) -> list[_Scores]:
        settings, scores = self._inputs.settings[row], []
        targets = self._inputs.tokens[row, start + 1 : min(start + 1 + len(hidden), settings["prompt_len"])]
        for states, tokens in zip(hidden[: len(targets)].split(SLICE), targets.split(SLICE), strict=True):
            logits = self._shard.gather(self._head(states))
            if self._reports:
                scores.append(self._scores(logits, tokens, [int(settings["prompt_logprobs"])] * len(tokens)))
        return scores


def _slices(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + SLICE] for start in range(0, len(indices), SLICE)]
