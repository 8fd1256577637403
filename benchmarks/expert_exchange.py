"""The cost of dispatch and combine through peer memory, for DeepSeek-V3 at EP 8, with each rank as a stream of one GPU.

python -m benchmarks.expert_exchange

No byte crosses an NVLink, and the ranks share one GPU's memory bandwidth. So the times are projections.
"""

import os
from collections.abc import Callable

import torch

from benchmarks.collectives import GPU, QUEUES, microseconds
from dist_engine.config.model import MoESpec
from dist_engine.kernels.experts import select_experts
from dist_engine.parallel.layout import split_evenly
from dist_engine.parallel.peer_memory import PeerMemory
from dist_engine.parallel.routed import ExpertRanges, Routed

DEEPSEEK_V3 = MoESpec(count=256, active=8, width=2048, normalize=True, scoring="sigmoid", groups=8, active_groups=4)
HIDDEN = 7168
RANKS = 8


def routed_tokens(tokens: int, seed: int, hidden: int = HIDDEN, device: torch.device = GPU) -> Routed:
    """Return random tokens, routed by DeepSeek-V3's rule from random logits."""
    random = torch.Generator().manual_seed(seed)
    ids, weights = select_experts(torch.randn(tokens, DEEPSEEK_V3.count, generator=random), None, DEEPSEEK_V3)
    states = torch.randn(tokens, hidden, generator=random).bfloat16()
    return Routed(states.to(device), ids.to(device), weights.to(device))


def round_trip(inputs: list[Routed]) -> Callable[[PeerMemory], torch.Tensor]:
    """Return a rank's dispatch and combine. Each rank returns the tokens that it gets, so no expert takes time."""
    ranges = ExpertRanges.of(split_evenly(DEEPSEEK_V3.count, len(inputs)), inputs[0].tokens.device)

    def call(peers: PeerMemory) -> torch.Tensor:
        dispatched = peers.dispatch(inputs[peers.mailbox.rank], ranges)
        return peers.combine(dispatched.tokens, dispatched)

    return call


@torch.inference_mode()
def main() -> None:
    os.environ.update(QUEUES)
    print(f"{torch.cuda.get_device_name()}: dispatch and combine of DeepSeek-V3 in bfloat16, on {RANKS} ranks")
    for tokens in (1, 8, 32, 128):
        inputs = [routed_tokens(tokens, seed=rank) for rank in range(RANKS)]
        print(f"{tokens} on each rank: {microseconds(RANKS, round_trip(inputs)):.1f} us")


if __name__ == "__main__":
    main()
