"""From hidden states to tokens and log-probabilities, without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.buffers import upload
from dist_engine.kernels.sampling import noise_keys
from dist_engine.protocol import Masks, SchedulerOutput, StepResult, TokenLogprobs
from dist_engine.worker.cuda_graphs import SamplerGraphs
from dist_engine.worker.input_batch import SPECIAL, InputBatch
from dist_engine.worker.logits_processors import apply_masks, penalize

# Rows of the vocabulary's width, or of the context's, that the slower paths work on at a time.
SLICE = 64


class HiddenStates(NamedTuple):
    """Of the tokens that need logits, in the order of `logits_rows`. Padding can follow."""

    tensor: Tensor
    graph_size: int | None = None  # set if the tensor is the output of that decode graph


def _to_host(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True)


class _Scores:
    """The log-probabilities of some tokens, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: list[int]) -> None:
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
        chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])
        top = logprobs.topk(min(max(counts), logprobs.shape[1]))
        self._columns = [
            _to_host(x) for x in (chosen[:, 0], (logprobs > chosen).sum(dim=1) + 1, top.indices, top.values)
        ]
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
    usable_drafts: dict[int, int] = field(default_factory=dict)
    done: torch.cuda.Event | None = None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        tokens = [] if self.tokens is None else self.tokens.tolist()
        scores = {place: row for places, some in self.logprobs for place, row in zip(places, some.read(), strict=True)}
        result = StepResult(
            [], prompt_logprobs=[[x for some in each for x in some.read()] for each in self.prompt_logprobs]
        )
        if not self.step.drafts:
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
        tokens, drafts, kept, start = self.tokens.tolist(), self.drafts.tolist(), [], 0
        for place, index in enumerate(self.step.sampled):
            count = len(self.step.drafts.get(index, ()))
            last = start + self.usable_drafts.get(place, count)
            # A sample counts only if it was taken after drafts that all equal the samples before it.
            kept.append(range(start, 1 + next((n for n in range(start, last) if drafts[n] != tokens[n]), last)))
            start += count + 1
        return kept


class _Positions(NamedTuple):
    """Where a step samples: one entry for each request, and one more for each of its drafts."""

    rows: list[int]
    lengths: list[int]  # the tokens before the new one
    masked: list[int]  # which entries have a grammar's mask

    @classmethod
    def of(cls, step: SchedulerOutput) -> "_Positions":
        if not step.drafts:
            rows = [step.rows[index] for index in step.sampled]
            return cls(rows, [step.starts[index] + step.counts[index] for index in step.sampled], step.masked)
        positions, masked = cls([], [], []), set(step.masked)
        for place, index in enumerate(step.sampled):
            end, drafts = step.starts[index] + step.counts[index], len(step.drafts.get(index, ()))
            if place in masked:
                positions.masked.extend(range(len(positions.rows), len(positions.rows) + drafts + 1))
            positions.rows.extend([step.rows[index]] * (drafts + 1))
            positions.lengths.extend(range(end - drafts, end + 1))
        return positions


class Sampler:
    """Every rank of a replica samples the same tokens. Only one that `reports` takes log-probabilities."""

    def __init__(self, inputs: InputBatch, logits_of: Callable[[Tensor], Tensor], reports: bool) -> None:
        self._inputs, self._logits_of, self._reports, self._device = inputs, logits_of, reports, inputs.device
        self.graphs = SamplerGraphs(self._sample_plainly, self._device)

    def sample(self, step: SchedulerOutput, hidden: HiddenStates, masks: Masks | None = None) -> PendingResult:
        result, positions = PendingResult(step), _Positions.of(step)
        if step.drafts:  # which the samples are about to overwrite
            result.drafts, result.usable_drafts = self._read_drafts(positions), masks.usable_drafts if masks else {}
        start = len(positions.rows)
        for index in step.scored:
            chunk = hidden.tensor[start : (start := start + step.counts[index])]
            result.prompt_logprobs.append(self._score_prompt(step.rows[index], step.starts[index], chunk))
        if step.sampled:
            settings = self._inputs.settings.take(positions.rows)  # many times faster than indexing
            logits, tokens = self._sample(hidden, positions, settings, masks)
            if self._reports or step.drafts:
                result.tokens = _to_host(tokens[: len(settings)])
            if self._reports:
                self._report(logits, tokens, settings["logprobs"], result)
        if (self._reports or step.drafts) and self._device.type == "cuda":
            result.done = torch.cuda.Event()
            result.done.record()
        return result

    def _read_drafts(self, positions: _Positions) -> Tensor:
        (places,) = upload(self._device, np.array(positions.rows) * self._inputs.row_length + positions.lengths)
        return _to_host(self._inputs.flat_tokens.index_select(0, places))

    def _sample(
        self, hidden: HiddenStates, positions: _Positions, settings: np.ndarray, masks: Masks | None
    ) -> tuple[Tensor, Tensor]:
        """The logits and the tokens, which can be followed by those of padding."""
        rows, lengths, size = positions.rows, positions.lengths, hidden.graph_size
        plain = not (masks or any(np.count_nonzero(settings[name]) for name in SPECIAL))
        if plain and size and size in self.graphs.graphs:
            return self.graphs.replay(size, self.plain_inputs(rows, lengths, size))
        temperatures, keys, places = upload(self._device, *self.plain_inputs(rows, lengths, len(rows)))
        logits, thresholds = self._logits_of(hidden.tensor[: len(rows)]), None
        processed = self._process(logits, positions, settings, masks)
        if settings["filtered"].any():
            filters = upload(self._device, settings["top_k"], settings["top_p"], settings["min_p"])
            thresholds = kernels.find_thresholds(processed, temperatures, *filters)
        return logits, self._keep(kernels.sample_tokens(processed, temperatures, keys, thresholds), places)

    def _process(self, logits: Tensor, positions: _Positions, settings: np.ndarray, masks: Masks | None) -> Tensor:
        """The logits to sample from. Log-probabilities are those of the model's own."""
        if not (masks or settings["restricted"].any() or settings["penalized"].any()):
            return logits
        rows, lengths = np.array(positions.rows), np.array(positions.lengths)
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for place in np.flatnonzero(settings["restricted"]).tolist():
            self._inputs.restrictions[rows[place]].apply(logits[place], lengths[place])
        for some in _slices(np.flatnonzero(settings["penalized"])):
            penalize(logits, some, self._inputs.tokens, rows[some], lengths[some], settings[some])
        if masks:
            masked = np.array(positions.masked)
            words = np.frombuffer(masks.bits, dtype=np.int32).reshape(len(masked), -1)
            for some in _slices(np.arange(len(masked))):
                apply_masks(logits, masked[some], words[some])
        return logits

    def plain_inputs(self, rows: list[int], lengths: list[int], padded_to: int) -> list[np.ndarray]:
        """Temperatures, noise keys, and where in the token table each new token goes."""
        padding = padded_to - len(rows)
        index, positions = np.array(rows + [self._inputs.spare] * padding), np.array(lengths + [1] * padding)
        settings, places = self._inputs.settings.take(index), index * self._inputs.row_length + positions
        return [settings["temperature"], noise_keys(settings["seed"], positions), places]

    def _sample_plainly(
        self, hidden: Tensor, temperatures: Tensor, keys: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = self._logits_of(hidden)
        return logits, self._keep(kernels.sample_tokens(logits, temperatures, keys), places)

    def _keep(self, tokens: Tensor, places: Tensor) -> Tensor:
        # The next step embeds the token before the host can have seen that it is `NOT_FINITE`.
        self._inputs.flat_tokens.index_put_((places,), tokens.clamp(min=0))
        return tokens

    def _report(self, logits: Tensor, tokens: Tensor, counts: np.ndarray, result: PendingResult) -> None:
        for some in _slices(np.flatnonzero(counts >= 0)):
            (index,) = upload(self._device, some)
            result.logprobs.append((some.tolist(), _Scores(logits[index], tokens[index], counts[some].tolist())))

    def _score_prompt(self, row: int, start: int, hidden: Tensor) -> list[_Scores]:
        settings, scores = self._inputs.settings[row], []
        targets = self._inputs.tokens[row, start + 1 : min(start + 1 + len(hidden), settings["prompt_len"])]
        for states, tokens in zip(hidden[: len(targets)].split(SLICE), targets.split(SLICE), strict=True):
            logits = self._logits_of(states)  # a collective, so every rank takes part
            if self._reports:
                scores.append(_Scores(logits, tokens, [int(settings["prompt_logprobs"])] * len(tokens)))
        return scores


def _slices(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + SLICE] for start in range(0, len(indices), SLICE)]
