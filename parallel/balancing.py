"""Chooses which expert each slot holds, so that the ranks get equal loads. Pure, and free of torch.

A layer's slots are dealt evenly over the ranks. An expert with several slots shares its load equally among them.

    rank       0       1       2
    slot       0   1   2   3   4   5
    placement  0   1   2   3   4   0     five experts, and a copy of expert 0

Every rank plans for itself, and all must agree. So the arithmetic is in integers, and ties go to the lowest index.
"""

import numpy as np

from dist_engine.config.eplb import MAX_COPIES
from dist_engine.parallel.layout import split_evenly

# Moving weights holds up a step. These are percentages of the busiest rank's load.
_CLOSE_TO_THE_MEAN = 102
_WORTH_MOVING = 97


def first_placement(num_experts: int, num_slots: int) -> np.ndarray:
    return np.arange(num_slots) % num_experts


def rank_of_slots(num_slots: int, num_ranks: int) -> np.ndarray:
    return np.repeat(np.arange(num_ranks), [len(slots) for slots in split_evenly(num_slots, num_ranks)])


def imbalance(placement: np.ndarray, load: np.ndarray, num_ranks: int) -> float:
    """Return the busiest rank's load over the mean. `load` counts each expert's tokens."""
    rank_loads = _rank_loads(_slot_loads(placement, load), num_ranks)
    return float(rank_loads.max() / rank_loads.mean()) if rank_loads.any() else 1.0


def rebalance(placement: np.ndarray, load: np.ndarray, num_ranks: int) -> np.ndarray:
    """Return a better placement that differs from this one in few slots, or this one if little can be gained."""

    def peak(placement: np.ndarray) -> int:
        return int(_rank_loads(_slot_loads(placement, load), num_ranks).max())

    copies = _count_copies(load, len(placement), min(num_ranks, MAX_COPIES))
    balanced = _swap_experts(_with_copies(placement, copies, load, num_ranks), load, num_ranks)
    return balanced if 100 * peak(balanced) < _WORTH_MOVING * peak(placement) else placement


def _load_per_copy(load: np.ndarray, copies: np.ndarray) -> np.ndarray:
    return load * MAX_COPIES // copies  # scaled, so that the division loses little


def _slot_loads(placement: np.ndarray, load: np.ndarray) -> np.ndarray:
    return _load_per_copy(load, np.bincount(placement))[placement]


def _rank_loads(slot_loads: np.ndarray, num_ranks: int) -> np.ndarray:
    first_slots = [slots.start for slots in split_evenly(len(slot_loads), num_ranks)]
    return np.add.reduceat(slot_loads, first_slots)


def _count_copies(load: np.ndarray, num_slots: int, max_copies: int) -> np.ndarray:
    """Give each redundant slot in turn to the expert whose copies are the busiest."""
    copies = np.ones_like(load)
    for _ in range(num_slots - len(load)):
        busiest = np.where(copies < max_copies, _load_per_copy(load, copies), -1).argmax()
        copies[busiest] += 1
    return copies


def _with_copies(placement: np.ndarray, copies: np.ndarray, load: np.ndarray, num_ranks: int) -> np.ndarray:
    """Free the slots of surplus copies. Each missing copy, the busiest first, takes one on the least loaded rank."""
    placement = placement.copy()
    ranks = rank_of_slots(len(placement), num_ranks)
    load_per_copy = _load_per_copy(load, copies)
    slot_loads = load_per_copy[placement]
    missing = copies.copy()
    free_slots = []
    for slot, expert in enumerate(placement):
        if missing[expert]:
            missing[expert] -= 1
        else:
            free_slots.append(slot)
    slot_loads[free_slots] = 0

    busiest_first = np.argsort(-load_per_copy, kind="stable")
    for expert in np.repeat(busiest_first, missing[busiest_first]):
        rank_loads = _rank_loads(slot_loads, num_ranks)
        slot = free_slots.pop(rank_loads[ranks[free_slots]].argmin())
        placement[slot] = expert
        slot_loads[slot] = load_per_copy[expert]
    return placement


def _swap_experts(placement: np.ndarray, load: np.ndarray, num_ranks: int) -> np.ndarray:
    """Keep making the swap that relieves the busiest rank the most, until that is near the mean or none helps."""
    placement = placement.copy()
    ranks = rank_of_slots(len(placement), num_ranks)
    while True:
        slot_loads = _slot_loads(placement, load)
        rank_loads = _rank_loads(slot_loads, num_ranks)
        peak = rank_loads.max()
        if 100 * peak * num_ranks <= _CLOSE_TO_THE_MEAN * rank_loads.sum():
            return placement
        busy_slots = np.flatnonzero(ranks == rank_loads.argmax())
        relief = slot_loads[busy_slots, None] - slot_loads  # [the busiest rank's slots, all slots]
        pair_peaks = np.maximum(peak - relief, rank_loads[ranks] + relief)
        if pair_peaks.min() >= peak:
            return placement
        index, other_slot = np.unravel_index(pair_peaks.argmin(), pair_peaks.shape)
        busy_slot = busy_slots[index]
        placement[[busy_slot, other_slot]] = placement[[other_slot, busy_slot]]
