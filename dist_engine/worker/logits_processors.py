"""What some requests do to a float32 copy of their logits before sampling. The other requests pay for none of it."""

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import upload
from dist_engine.protocol import Sampling


class Restrictions:
    """One request's `logit_bias`, `allowed_token_ids` and `min_tokens`."""

    def __init__(self, sampling: Sampling, prompt_len: int, device: torch.device) -> None:
        biased_ids, allowed_ids, stop_ids, self._bias = upload(
            device,
            np.array(list(sampling.logit_bias), dtype=np.int32),
            np.array(sampling.allowed_ids, dtype=np.int32),
            np.array(list(sampling.stop_ids), dtype=np.int32),
            np.array(list(sampling.logit_bias.values()), dtype=float),
        )
        self._biased = biased_ids.long()
        self._allowed = allowed_ids.long()
        self._stops = stop_ids.long()
        self._may_stop_at = prompt_len + sampling.min_tokens

    def apply(self, logits: Tensor, length: int, is_masked: bool) -> None:
        """Change the logits [vocabulary] of a request that has `length` tokens.

        A masked request's `min_tokens` is left to its mask, which lets a finished grammar end.
        """
        if len(self._biased):
            logits.index_add_(0, self._biased, self._bias)
        if len(self._allowed):
            kept = logits[self._allowed]
            logits.fill_(-torch.inf).index_put_((self._allowed,), kept)
        if length < self._may_stop_at and not is_masked:
            logits.index_fill_(0, self._stops, -torch.inf)


def apply_masks(logits: Tensor, places: np.ndarray, words: np.ndarray) -> None:
    """Forbid tokens in the logits' rows `places`. `words` is int32 [places, words], where a 1 bit allows one."""
    rows, bitmasks = upload(logits.device, places, words)
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = (bitmasks.unsqueeze(-1) >> shifts) & 1
    forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0
    logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)
