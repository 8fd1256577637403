"""Each communicator on the CPU against the same worked examples. Ranks are threads here, whichever it is."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from dist_engine.parallel.communicator import C10dCommunicator
from dist_engine.parallel.groups import Group
from dist_engine.parallel.in_memory import InMemoryCommunicator

GLOO = partial(C10dCommunicator.gloo, address="127.0.0.1")
on_each_communicator = pytest.mark.parametrize("connect", [GLOO, InMemoryCommunicator], ids=["gloo", "memory"])


def on_ranks(connect, size, work, seconds=60):
    """Every rank's result of `work(group)`."""
    store = dist.HashStore()

    def join(rank):
        return Group(rank, range(size), connect(store, rank, size, timedelta(seconds=seconds)))

    with ThreadPoolExecutor(size) as threads:
        groups = list(threads.map(join, range(size)))
        return list(threads.map(work, groups))


@on_each_communicator
@pytest.mark.filterwarnings("error")
def test_every_collective_is_right_and_warns_of_nothing_under_the_installed_torch(connect):
    def work(group):
        x = torch.tensor([[1.0], [2.0], [3.0]]) * 10**group.rank
        results = [
            group.all_reduce(x.clone()),
            group.all_gather(x),
            group.all_to_all(x),
            group.reduce_scatter(x),
            group.swap(x.flatten(), 0, 2),
        ]
        return [result.flatten().tolist() for result in results]

    total = [111, 222, 333]
    gathered = [1, 2, 3, 10, 20, 30, 100, 200, 300]
    assert on_ranks(connect, 3, work) == [
        [total, gathered, [1, 10, 100], [111], [100, 200, 300]],
        [total, gathered, [2, 20, 200], [222], []],
        [total, gathered, [3, 30, 300], [333], [1, 2, 3]],
    ]


@on_each_communicator
def test_sends_arrive_in_order(connect):
    def work(group):
        if group.rank == 0:
            return [group.receive(torch.zeros(1), 1).item() for _ in range(3)]
        values = torch.tensor([[5.0], [6.0], [7.0]])
        for sending in [group.send(value, 0) for value in values]:
            sending.wait()
        values.zero_()

    assert on_ranks(connect, 2, work)[0] == [5, 6, 7]


@on_each_communicator
def test_a_rank_may_overwrite_its_input_as_soon_as_its_own_call_returns(connect):
    def work(group):
        x = torch.empty(4, 1)
        seen = []
        for turn in range(20):
            for collective in (group.all_reduce, group.all_gather, group.all_to_all, group.reduce_scatter):
                seen.append(collective(x.fill_(turn)).unique().item())
                x.fill_(-1)
        return seen

    wanted = [value for turn in range(20) for value in (4 * turn, turn, turn, 4 * turn)]
    assert on_ranks(connect, 4, work) == [wanted] * 4


@on_each_communicator
def test_a_rank_that_closes_its_group_fails_the_peer_that_waits_for_it(connect):
    def work(group):
        return group.close() if group.rank == 0 else group.all_reduce(torch.ones(4))

    with pytest.raises((RuntimeError, ConnectionError), match="closed|reset|Broken pipe"):
        on_ranks(connect, 2, work)


def test_in_memory_a_silent_rank_is_named():
    with pytest.raises(TimeoutError, match="rank 0 sent nothing within 0.01 s"):
        on_ranks(InMemoryCommunicator, 2, lambda group: group.rank and group.all_reduce(torch.ones(4)), seconds=0.01)


def test_in_memory_shapes_that_differ_are_an_error_although_they_would_broadcast():
    with pytest.raises(RuntimeError, match=r"rank 1 sent torch.float32 \[1\], where torch.float32 \[4\] was expected"):
        on_ranks(InMemoryCommunicator, 2, lambda group: group.all_reduce(torch.ones(1 if group.rank else 4)))
