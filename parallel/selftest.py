"""A short test of every collective that serving uses. One that hangs meets the coordinator's start-up deadline."""

from collections.abc import Callable

import torch

from dist_engine.errors import Refusal
from dist_engine.parallel.groups import Group, Groups

# Tells the coordinator what this rank does next, so that a hang is reported with the group that it is in.
Announce = Callable[[str], object]

LINK_HINT = "Check the link between the devices: NCCL_DEBUG=INFO shows it, and NCCL_P2P_DISABLE=1 avoids a faulty one."
_SENT_VALUES = 1 << 16


def wrong_collective(name: str, group: Group, fault: str) -> Refusal:
    return Refusal(f"In the {name} group of {group}, {fault}.", LINK_HINT)


def prove_groups(groups: Groups, device: torch.device, announce: Announce) -> None:
    for name, group in groups.named():
        announce(f"testing collectives in the {name} group of {group}")
        prove_collectives(name, group, device)
    if groups.leaders.size > 1:
        announce(f"testing collectives between the leaders, {groups.leaders}")
        prove_collectives("leaders'", groups.leaders, torch.device("cpu"))
    for pair in groups.stage_pairs:  # from the first stage on, so none waits for a later one
        announce(f"testing the link between the pipeline stages of {pair}")
        prove_send(pair, device)


def prove_send(pair: Group, device: torch.device) -> None:
    """Test the link between two stages. The earlier sends twice before it waits, as it does with steps in flight."""
    sent = torch.arange(2 * _SENT_VALUES, dtype=torch.float32, device=device).view(2, -1)
    if pair.rank == 1:  # the earlier stage
        pending_sends = [pair.send(row, to=0) for row in sent]
        for pending in pending_sends:
            pending.wait()
        return
    received = [pair.receive(torch.zeros_like(row), sender=1) for row in sent]
    if not torch.stack(received).equal(sent):
        later, earlier = pair.ranks
        raise wrong_collective("pipeline", pair, f"rank {later} received other values than rank {earlier} sent")


def prove_collectives(name: str, group: Group, device: torch.device) -> None:
    # Rank r holds row r, so every expected result is a row, a column or a sum of this table.
    table = torch.arange(group.size**2 * 4, dtype=torch.float32).view(group.size, group.size, 4)
    row = table[group.rank].to(device)
    results = {
        "all-reduce": (group.all_reduce(row.clone()), table.sum(dim=0)),
        "all-gather": (group.all_gather(row), table),
        "all-to-all": (group.all_to_all(row), table[:, group.rank]),
        "reduce-scatter": (group.reduce_scatter(row), table.sum(dim=0)[group.rank]),
    }
    wrong = [collective for collective, (seen, wanted) in results.items() if not torch.equal(seen.cpu(), wanted)]
    if wrong:
        raise wrong_collective(name, group, f"rank {group.ranks[group.rank]} got wrong results from {', '.join(wrong)}")
