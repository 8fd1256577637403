"""The peer-memory kernels' own cost, with each rank as a stream of one GPU. No byte crosses an NVLink.

python benchmarks/collectives.py

On several GPUs, `dist-engine check MODEL --distributed` times them against NCCL.
"""

import os
from collections.abc import Callable

import torch

from dist_engine.kernels.mailbox import EXPERT_CHANNELS, Mailbox, inbox_bytes
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import precompiling
from dist_engine.parallel.peer_memory import PeerMemory

GPU = torch.device("cuda", 0)
WIDTH = 8192
HEADS = 16
CALLS = 100  # in a graph
REPLAYS = 50
# Streams that share one of the GPU's queues would wait for each other. It is read when CUDA starts.
QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}


class StreamRanks:
    """Each rank replays a graph of its own `work(peers)`."""

    def __init__(self, ranks: int, work: Callable[[PeerMemory], object]) -> None:
        self._inboxes = torch.zeros(ranks, inbox_bytes(ranks, EXPERT_CHANNELS), dtype=torch.uint8, device=GPU)
        addresses = [inbox.data_ptr() for inbox in self._inboxes]
        self._peers = [PeerMemory(Mailbox.of(addresses, rank, GPU, EXPERT_CHANNELS)) for rank in range(ranks)]
        self.streams = [torch.cuda.Stream() for _ in range(ranks)]
        self._graphs = [torch.cuda.CUDAGraph() for _ in range(ranks)]
        with precompiling(GPU):  # loading a kernel would wait for one that polls
            for peers in self._peers:
                peers.mailbox.set_timeout(10, fatal=False)
                work(peers)
        for peers, stream, graph in zip(self._peers, self.streams, self._graphs, strict=True):
            with torch.cuda.graph(graph, stream=stream):
                work(peers)

    def replay(self, before: Callable[[], object] = lambda: None) -> None:
        for stream, graph in zip(self.streams, self._graphs, strict=True):
            with torch.cuda.stream(stream):
                before()
                graph.replay()

    def finish(self) -> None:
        torch.cuda.synchronize()
        assert all(peers.mailbox.late_rank is None for peers in self._peers), "a poll ran out"


def microseconds(ranks: int, call: Callable[[PeerMemory], object]) -> float:
    group = StreamRanks(ranks, lambda peers: [call(peers) for _ in range(CALLS)])
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    for _ in range(5):
        group.replay()
    start.record(group.streams[0])
    for _ in range(REPLAYS):
        group.replay()
    end.record(group.streams[0])
    group.finish()
    return start.elapsed_time(end) * 1e3 / (CALLS * REPLAYS)


def calls_for(ranks: int) -> dict[str, Callable[[PeerMemory], object]]:
    """Return each collective's call for one token. The last two have DeepSeek-V3's heads."""

    def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.zeros(ranks, *shape, dtype=dtype, device=GPU)

    x = zeros(1, WIDTH)
    weight = zeros(WIDTH)[0]
    q = zeros(1, HEADS, 576)
    outputs = zeros(1, ranks * HEADS, 512)
    lses = zeros(1, ranks * HEADS, dtype=torch.float32)
    return {
        "all-reduce": lambda peers: peers.all_reduce(x[peers.mailbox.rank]),
        "with RMSNorm": lambda peers: peers.all_reduce_add_norm(AddNorm(x[0], x[peers.mailbox.rank], weight, 1e-6)),
        "query gather": lambda peers: peers.gather_heads(q[peers.mailbox.rank]),
        "LSE merge": lambda peers: peers.merge_shards(outputs[peers.mailbox.rank], lses[peers.mailbox.rank]),
    }


@torch.inference_mode()
def main() -> None:
    os.environ.update(QUEUES)
    print(f"{torch.cuda.get_device_name()}: one token in bfloat16, of {WIDTH} values or {HEADS} heads for each rank")
    for ranks in (2, 4, 8):
        times = (f"{name} {microseconds(ranks, call):.2f} us" for name, call in calls_for(ranks).items())
        print(f"{ranks} ranks: {', '.join(times)}")


if __name__ == "__main__":
    main()
