"""The peer-memory kernels at DeepSeek-V3's shapes, for `offline_build`."""

from functools import partial

import torch

from dist_engine.kernels.mailbox import Mailbox
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.triton import peer


def collectives(dtype, ranks):
    box, x = Mailbox.of([0] * ranks, 0, torch.device("meta")), torch.empty(8, 7168, dtype=dtype)
    peer.all_reduce(box, x)
    peer.all_reduce_add_norm(box, AddNorm(x, x, x[0], 1e-6))
    peer.all_gather(box, x)
    peer.merge_shards(box, torch.empty(8, 16 * ranks, 512, dtype=dtype), torch.empty(8, 16 * ranks))


def peer_launches(everything):
    more = [(torch.float32, 2), (torch.float16, 3), (torch.bfloat16, 4)] if everything else []
    return [partial(collectives, *each) for each in [(torch.bfloat16, 8), *more]]
