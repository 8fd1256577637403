import gc

import pytest
import torch

from dist_engine.worker.cuda_graphs import GraphPool

pytestmark = pytest.mark.gpu


def test_a_graph_that_is_garbage_does_not_spoil_a_capture():
    """A closed engine's graphs lie in reference cycles until the collector runs."""
    x = torch.zeros(1, device="cuda")
    gc.collect()
    cycle = [GraphPool().capture(lambda: x.add_(1))]
    cycle.append(cycle)
    del cycle

    def allocate_and_add():
        containers = [[] for _ in range(200_000)]
        return x.add_(len(containers))

    graph, _ = GraphPool().capture(allocate_and_add)
    graph.replay()
    assert x.item() == 200_000
