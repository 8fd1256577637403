"""A checksum of the weights that a rank has loaded, by which replicas are known to serve the same model.

Hashing the files would take minutes. The device sums its weights at the speed of its memory, and only the sums are
hashed. The result depends on no file's path or time, so it holds across hosts and copies.
"""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

_ROW_WORDS = 4096
_ROW_BYTES = 8 * _ROW_WORDS


def checksum(tensors: Iterable[Tensor]) -> str:
    """Each tensor's bytes are read as rows of 64-bit words, and summed along the rows and along the columns.

    So any change to one, two or three words shows, and so do values that have only moved.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor.numel() == 0:
            continue
        data = tensor.flatten().view(torch.uint8)
        whole_rows_end = len(data) - len(data) % _ROW_BYTES
        words = data[:whole_rows_end].view(torch.int64).view(-1, _ROW_WORDS)
        for part in (words.sum(dim=1), words.sum(dim=0), data[whole_rows_end:]):
            digest.update(part.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
