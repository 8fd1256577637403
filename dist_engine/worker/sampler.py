"""From hidden states to tokens and log-probabilities, without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dist_engine.kernels.sampling import find_thresholds, noise_keys, sample_tokens
from dist_engine.kernels.staging import Staging
from dist_engine.protocol import Masks, StepPlan, StepResult, TokenLogprobs
from dist_engine.worker.adjustments import apply_masks, penalize
from dist_engine.worker.graphs import DrawGraphs
from dist_engine.worker.rows import SPECIAL, Rows

# Rows of the vocabulary's width, or of the context's, that the slower paths work on at a time.
SLICE = 64


def _to_host(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True)


class _Scores:
    """The log-probabilities of some tokens, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: list[int]) -> None:
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
        chosen = logprobs.gather(1, tokens.long()[:, None])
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
    tokens: Tensor | None = None
    logprobs: list[tuple[list[int], _Scores]] = field(default_factory=list)
    prompt_logprobs: list[list[_Scores]] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        return StepResult(
            [] if self.tokens is None else self.tokens.tolist(),
            {place: row for places, scores in self.logprobs for place, row in zip(places, scores.read(), strict=True)},
            [[row for scores in slices for row in scores.read()] for slices in self.prompt_logprobs],
        )


class Sampler:
    """Every rank of a replica draws the same tokens. Only one that `reports` sends anything to its host."""

    def __init__(self, rows: Rows, logits_of: Callable[[Tensor], Tensor], reports: bool) -> None:
        self._rows, self._logits_of, self._reports = rows, logits_of, reports
        self._staging = Staging(rows.tokens.device)
        self._graphs: DrawGraphs | None = None

    def capture(self, outputs: list[Tensor]) -> None:
        """`outputs` are the tensors in which the decode graphs leave their hidden states."""
        self._graphs = DrawGraphs(self._staging.device, self._draw_plainly)
        for hidden in (hidden for hidden in outputs if len(hidden) <= DrawGraphs.LARGEST):
            self._graphs.capture(hidden, self._draw_inputs([], [], len(hidden)))

    def sample(self, plan: StepPlan, hidden: Tensor, masks: Masks | None = None) -> PendingResult:
        result, ends = PendingResult(), list(accumulate(plan.counts))
        if ends and len(hidden) < ends[-1]:  # the states are those of each request's last token alone
            ends = list(range(1, len(ends) + 1))
        for index in plan.scored:
            chunk = hidden[ends[index] - plan.counts[index] : ends[index]]
            result.prompt_logprobs.append(self._score_prompt(plan.rows[index], plan.starts[index], chunk))
        if plan.sampled:
            if len(plan.sampled) < ends[-1]:
                hidden = hidden.index_select(0, self._staging.upload(np.array(ends)[plan.sampled] - 1)[0])
            rows = [plan.rows[index] for index in plan.sampled]
            settings = self._rows.settings.take(rows)  # many times faster than indexing
            logits, tokens = self._draw(plan, hidden, rows, settings, masks)
            if self._reports:
                self._report(logits, tokens[: len(rows)], settings["logprobs"], result)
        if hidden.is_cuda and self._reports:
            result.done = torch.cuda.Event()
            result.done.record()
        return result

    def _adjust(
        self, logits: Tensor, rows: np.ndarray, lengths: np.ndarray, masked: list[int], masks: Masks | None
    ) -> Tensor:
        """The logits to draw from. Log-probabilities are those of the model's own."""
        settings = self._rows.settings.take(rows)
        if not (masks or settings["restricted"].any() or settings["penalized"].any()):
            return logits
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for place in np.flatnonzero(settings["restricted"]).tolist():
            self._rows.restrictions[rows[place]].apply(logits[place], lengths[place])
        for some in _slices(np.flatnonzero(settings["penalized"])):
            penalize(logits, some, self._rows.tokens, rows[some], lengths[some], settings[some])
        if masks:
            words = np.frombuffer(masks.bits, dtype=np.int32).reshape(len(masked), -1)
            for some in _slices(np.arange(len(masked))):
                apply_masks(logits, np.array(masked)[some], words[some])
        return logits

    def _draw(
        self, plan: StepPlan, hidden: Tensor, rows: list[int], settings: np.ndarray, masks: Masks | None
    ) -> tuple[Tensor, Tensor]:
        """The logits and the tokens, which can be followed by those of padding."""
        lengths = [plan.starts[index] + plan.counts[index] for index in plan.sampled]
        plain = not (masks or any(np.count_nonzero(settings[name]) for name in SPECIAL))
        if plain and self._graphs and self._graphs.covers(hidden):
            return self._graphs.replay(hidden, self._draw_inputs(rows, lengths, len(hidden)))
        temperatures, keys, places = self._staging.upload(*self._draw_inputs(rows, lengths, len(rows)))
        logits, thresholds = self._logits_of(hidden[: len(rows)]), None
        adjusted = self._adjust(logits, np.array(rows), np.array(lengths), plan.masked, masks)
        if settings["filtered"].any():
            filters = self._staging.upload(settings["top_k"], settings["top_p"], settings["min_p"])
            thresholds = find_thresholds(adjusted, temperatures, *filters)
        return logits, self._keep(sample_tokens(adjusted, temperatures, keys, thresholds), places)

    def _draw_inputs(self, rows: list[int], lengths: list[int], padded_to: int) -> list[np.ndarray]:
        padding = padded_to - len(rows)
        index, positions = np.array(rows + [self._rows.spare] * padding), np.array(lengths + [1] * padding)
        settings, places = self._rows.settings.take(index), index * self._rows.tokens.shape[1] + positions
        return [settings["temperature"], noise_keys(settings["seed"], positions), places]

    def _draw_plainly(
        self, hidden: Tensor, temperatures: Tensor, keys: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = self._logits_of(hidden)
        return logits, self._keep(sample_tokens(logits, temperatures, keys), places)

    def _keep(self, tokens: Tensor, places: Tensor) -> Tensor:
        self._rows.tokens.view(-1).index_put_((places,), tokens)
        return tokens

    def _report(self, logits: Tensor, tokens: Tensor, counts: np.ndarray, result: PendingResult) -> None:
        result.tokens = _to_host(tokens)
        for some in _slices(np.flatnonzero(counts >= 0)):
            (index,) = self._staging.upload(some)
            result.logprobs.append((some.tolist(), _Scores(logits[index], tokens[index], counts[some].tolist())))

    def _score_prompt(self, row: int, start: int, hidden: Tensor) -> list[_Scores]:
        settings, scores = self._rows.settings[row], []
        targets = self._rows.tokens[row, start + 1 : min(start + 1 + len(hidden), settings["prompt_len"])]
        for states, tokens in zip(hidden[: len(targets)].split(SLICE), targets.split(SLICE), strict=True):
            logits = self._logits_of(states)  # a collective, so every rank takes part
            if self._reports:
                scores.append(_Scores(logits, tokens, [int(settings["prompt_logprobs"])] * len(tokens)))
        return scores


def _slices(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + SLICE] for start in range(0, len(indices), SLICE)]
