from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from dist_engine.parallel import groups


@pytest.mark.filterwarnings("error")
def test_every_collective_is_right_and_warns_of_nothing_under_the_installed_torch():
    store = dist.HashStore()
    inputs = [torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0], [20.0]])]

    def on_rank(rank):
        backend = groups._connect(store, rank, 2, "cpu", "127.0.0.1", timedelta(seconds=60))
        group = groups.Group(rank, range(2), backend)
        x = inputs[rank]
        results = [
            group.all_reduce(x.clone()),
            group.all_gather(x),
            group.all_to_all(x),
            group.reduce_scatter(x),
            group.swap(x.flatten(), 0, 1),
        ]
        return [result.flatten().tolist() for result in results]

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(on_rank, range(2))
    assert first == [[11, 22], [1, 2, 10, 20], [1, 10], [11], [10, 20]]
    assert second == [[11, 22], [1, 2, 10, 20], [2, 20], [22], [1, 2]]
