"""The comparison that start-up makes of each CUDA graph. tests/gpu makes it of real graphs."""

import threading
from types import SimpleNamespace

import pytest
import torch

from dist_engine.errors import Refusal
from dist_engine.worker.cuda_graphs import Replayed, prove_graphs
from tests.support.engines import start
from tests.support.simulated_graphs import Graph, simulate_graphs

HIDDEN = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def second_rank(first_ranks):
    return SimpleNamespace(rank=1, all_gather=lambda own: torch.stack([first_ranks, own]))


def test_one_wrong_row_is_refused_and_rounding_is_not():
    rounded, wrong = HIDDEN.bfloat16(), torch.cat([HIDDEN[:7], HIDDEN[:1]])
    with pytest.raises(Refusal, match="graph of 8 decodes differs from an eager step"):
        prove_graphs(
            [Replayed("4 decodes", rounded, HIDDEN), Replayed("8 decodes", wrong, HIDDEN)], second_rank(rounded)
        )


def test_ranks_that_disagree_are_refused():
    with pytest.raises(Refusal, match="On TP rank 1, .* differs from TP rank 0"):
        prove_graphs([Replayed("8 decodes", HIDDEN, HIDDEN)], second_rank(HIDDEN.flip(0)))


def test_graphs_that_do_nothing_are_refused_in_the_first_pipeline_stage(tiny, monkeypatch):
    replay = Graph.replay
    simulate_graphs(monkeypatch)
    monkeypatch.setattr(Graph, "replay", lambda graph: threading.current_thread().name == "rank 1" or replay(graph))
    with pytest.raises(Refusal, match="differs from an eager step"), start(tiny("llama").path, pp=2, max_num_seqs=4):
        pass
