"""A short test of every collective that serving uses."""

import torch

from dist_engine.errors import Refusal
from dist_engine.parallel.groups import Group


def prove_collectives(name: str, group: Group, device: torch.device) -> None:
    """Refuse wrong results. A collective that hangs meets the coordinator's start-up deadline."""
    if group.size == 1:
        return
    # Rank r holds row r, so every expected result is a row, a column or a sum of this table.
    table = torch.arange(group.size**2 * 4, dtype=torch.float32).view(group.size, group.size, 4)
    own = table[group.rank].to(device)
    results = {
        "all-reduce": (group.all_reduce(own.clone()), table.sum(dim=0)),
        "all-gather": (group.all_gather(own), table),
        "all-to-all": (group.all_to_all(own), table[:, group.rank]),
        "reduce-scatter": (group.reduce_scatter(own), table.sum(dim=0)[group.rank]),
    }
    if wrong := [collective for collective, (seen, wanted) in results.items() if not torch.equal(seen.cpu(), wanted)]:
        raise Refusal(
            f"Rank {group.rank} of the {name} group got wrong results from {', '.join(wrong)}.",
            "Check the link between the devices: NCCL_DEBUG=INFO shows it, and NCCL_P2P_DISABLE=1 avoids a faulty one.",
        )
