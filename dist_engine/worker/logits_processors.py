"""What some requests do to their float32 logits before sampling. The other requests pay for none of it."""

import numpy as np
import torch
from torch import Tensor

from dist_engine.kernels.buffers import upload
from dist_engine.protocol import Sampling


class Restrictions:
    """One request's `logit_bias`, `allowed_token_ids` and `min_tokens`."""

    def __init__(self, sampling: Sampling, prompt_len: int, device: torch.device) -> None:
        lists = (list(sampling.logit_bias), sampling.allowed_ids, list(sampling.stop_ids))
        *ids, self._bias = upload(
            device,
            *(np.array(each, dtype=np.int32) for each in lists),
            np.array(list(sampling.logit_bias.values()), dtype=float),
        )
        self._biased, self._allowed, self._stops = (each.long() for each in ids)
        self._may_stop_at = prompt_len + sampling.min_tokens

    def apply(self, logits: Tensor, length: int) -> None:
        if len(self._biased):
            logits.index_add_(0, self._biased, self._bias)
        if len(self._allowed):
            kept = logits[self._allowed]
            logits.fill_(-torch.inf).index_put_((self._allowed,), kept)
        if length < self._may_stop_at:
            logits.index_fill_(0, self._stops, -torch.inf)


def penalize(
    logits: Tensor, places: np.ndarray, history: Tensor, rows: np.ndarray, lengths: np.ndarray, settings: np.ndarray
) -> None:
    """Repetition counts the prompt and the output; presence and frequency count the output alone."""
    columns = (settings[name] for name in ("prompt_len", "repetition_penalty", "presence_penalty", "frequency_penalty"))
    uploaded = upload(logits.device, places, rows, lengths, *columns)
    index, row, length, prompt_len, repetition, presence, frequency = (x[:, None] for x in uploaded)
    positions = torch.arange(int(lengths.max()), device=logits.device)
    # A shorter row is filled up with its last token, which then gets the same new value several times.
    ids = history[row, torch.minimum(positions, length - 1)].long()
    in_output = ((positions >= prompt_len) & (positions < length)).float()
    counts = logits.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, ids, in_output).gather(1, ids)
    seen = logits[index, ids]
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    logits[index, ids] = seen - frequency * counts - presence * (counts > 0)


def apply_masks(logits: Tensor, places: np.ndarray, words: np.ndarray) -> None:
    index, bits = upload(logits.device, places, words)
    allowed = (bits.unsqueeze(-1) >> torch.arange(32, dtype=torch.int32, device=logits.device)) & 1
    logits[index] = logits[index].masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
