"""The peer-memory kernels at DeepSeek-V3's shapes, for `offline_build`."""

import json
import math
import re
from functools import partial

import torch

from dist_engine.kernels.mailbox import Mailbox
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.triton import peer
from dist_engine.kernels.triton.experts import exchange


def collectives(dtype, ranks, width=7168, heads=16, dim=512):
    box, x = Mailbox.of([0] * ranks, 0, torch.device("meta")), torch.empty(8, width, dtype=dtype)
    peer.all_reduce(box, x)
    peer.all_reduce_add_norm(box, AddNorm(x, x, x[0], 1e-6))
    peer.all_gather(box, x)
    peer.merge_shards(box, torch.empty(8, heads * ranks, dim, dtype=dtype), torch.empty(8, heads * ranks))
    ids, bounds = torch.empty(8, 8, dtype=torch.int32), torch.empty(ranks, 2, dtype=torch.int32)
    slot_x, slot_ids, _ = exchange.dispatch(box, x, ids, ids.float(), bounds)
    exchange.combine(box, slot_x, slot_ids)


def peer_launches(everything):
    more = [(torch.float32, 2, 72, 5, 8), (torch.float16, 3, 600, 3, 96)] if everything else []
    return [partial(collectives, *each) for each in [(torch.bfloat16, 8), *more]]


def polled_tiles():
    """For each poll in Hopper's build: the kernel, the tile's shape, and the shape that its threads cover at once."""
    from tests.support.offline_build import compile_launches  # which imports this file

    compile_launches("sm90", dict(enumerate(peer_launches(everything=True))))
    collectives = (peer._all_reduce, peer._all_reduce_add_norm, peer._all_gather, peer._merge_shards)
    for kernel in (*collectives, exchange._dispatch, exchange._combine):
        for built in kernel.device_caches[0][0].values():
            text = built.asm["ttgir"]
            for rows, columns, name in re.findall(r"isVolatile = true.*tensor<(\d+)x(\d+)x.*, (#\w+)>", text):
                sizes = re.search(rf"{name} = .*?(\[.*?\]).*?(\[.*?\]).*?(\[.*?\])", text).groups()
                covered = map(math.prod, zip(*map(json.loads, sizes), strict=True))
                yield kernel.fn.__name__, [int(rows), int(columns)], list(covered)


if __name__ == "__main__":
    print(json.dumps(list(polled_tiles())))
