"""From hidden states to tokens and log-probabilities, without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dist_engine.kernels.sampling import draw_tokens, find_floors, noise_keys
from dist_engine.kernels.staging import Staging
from dist_engine.protocol import Masks, StepPlan, StepResult, TokenLogprobs
from dist_engine.worker.adjustments import apply_masks, penalize
from dist_engine.worker.rows import Rows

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

    def sample(self, plan: StepPlan, hidden: Tensor, masks: Masks | None = None) -> PendingResult:
        result, counts = PendingResult(), np.array(plan.counts, dtype=np.int64)
        # The states are those of all tokens, or of each request's last.
        ends = np.arange(1, len(counts) + 1) if len(hidden) < counts.sum() else counts.cumsum()
        for index in plan.scored:
            chunk = hidden[ends[index] - counts[index] : ends[index]]
            result.prompt_logprobs.append(self._score_prompt(plan.rows[index], plan.starts[index], chunk))
        if plan.sampled:
            sampled = np.array(plan.sampled)
            if len(sampled) < ends[-1]:
                hidden = hidden.index_select(0, self._staging.upload(ends[sampled] - 1)[0])
            lengths = (np.array(plan.starts) + counts)[sampled]
            logits, rows = self._logits_of(hidden[: len(sampled)]), np.array(plan.rows)[sampled]
            self._draw(logits, self._adjust(logits, rows, lengths, plan.masked, masks), rows, lengths, result)
        if hidden.is_cuda and self._reports:
            result.done = torch.cuda.Event()
            result.done.record()
        return result

    def _adjust(
        self, logits: Tensor, rows: np.ndarray, lengths: np.ndarray, masked: list[int], masks: Masks | None
    ) -> Tensor:
        """The logits to draw from. Log-probabilities are those of the model's own."""
        settings = self._rows.settings[rows]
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
        self, logits: Tensor, adjusted: Tensor, rows: np.ndarray, lengths: np.ndarray, result: PendingResult
    ) -> None:
        settings, history = self._rows.settings[rows], self._rows.tokens
        temperatures, keys, places = self._staging.upload(
            settings["temperature"], noise_keys(settings["seed"], lengths), rows * history.shape[1] + lengths
        )
        floors = None
        if settings["filtered"].any():
            filters = self._staging.upload(settings["top_k"], settings["top_p"], settings["min_p"])
            floors = find_floors(adjusted, temperatures, *filters)
        tokens = draw_tokens(adjusted, temperatures, keys, floors)
        history.view(-1).index_put_((places,), tokens)
        if not self._reports:
            return
        result.tokens = _to_host(tokens)
        for some in _slices(np.flatnonzero(settings["logprobs"] >= 0)):
            (index,) = self._staging.upload(some)
            result.logprobs.append(
                (some.tolist(), _Scores(logits[index], tokens[index], settings["logprobs"][some].tolist()))
            )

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
