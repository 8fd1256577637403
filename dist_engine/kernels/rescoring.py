"""Makes the largest of some approximate logits exact."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Ids are dealt to the classes in turn, since a vocabulary has its common tokens side by side.
CLASSES = 256


def rescore_best(logits: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Compute the largest logit of each class of ids anew, for each token and in place.

    `logits` approximates `x` [tokens, in] times the transposed `weight` [ids, in], and has at least `CLASSES` ids.
    """
    by_class = F.pad(logits, (0, -len(weight) % CLASSES), value=-torch.inf).unflatten(1, (-1, CLASSES))
    ids = by_class.argmax(dim=1) * CLASSES + torch.arange(CLASSES, device=x.device)
    exact = torch.einsum("tcd,td->tc", weight[ids].float(), x.float())
    return logits.scatter_(1, ids, exact.to(logits.dtype))
