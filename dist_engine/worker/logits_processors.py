"""What some requests do to a float32 copy of their logits before sampling. The other requests pay for none of it."""

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import upload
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

    def apply(self, logits: Tensor, length: int, is_masked: bool) -> None:
        """A mask brings its own `min_tokens`, which lets a finished grammar end."""
        if len(self._biased):
            logits.index_add_(0, self._biased, self._bias)
        if len(self._allowed):
            kept = logits[self._allowed]
            logits.fill_(-torch.inf).index_put_((self._allowed,), kept)
        if length < self._may_stop_at and not is_masked:
            logits.index_fill_(0, self._stops, -torch.inf)


def apply_masks(logits: Tensor, places: np.ndarray, words: np.ndarray) -> None:
    index, bits = upload(logits.device, places, words)
    allowed = (bits.unsqueeze(-1) >> torch.arange(32, dtype=torch.int32, device=logits.device)) & 1
    logits[index] = logits[index].masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
