"""Ranks that capture graphs together must run the same kernels."""

from types import SimpleNamespace

import pytest
import torch

from dist_engine.kernels import registry
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.parallel.groups import Group
from dist_engine.worker.fallbacks import Trial, prove_or_fall_back


@pytest.mark.parametrize("failing_group", ["tp", "dp"])
def test_a_rank_whose_proofs_hold_falls_back_with_one_whose_proof_failed(fresh_choices, failing_group):
    with_failure = SimpleNamespace(all_gather=lambda flag: torch.stack([flag, torch.ones(1)]))
    groups = SimpleNamespace(**{"tp": Group(), "dp": Group(), failing_group: with_failure})
    trial = Trial(kernels=[registry.kda], proofs=[], if_failed="It is slower.", fallback_fits_in_graphs=False)
    assert prove_or_fall_back(trial, groups, torch.device("cpu")) == ["It is slower. A proof failed on another rank"]
    assert KernelTable().proven(registry.kda) is registry.kda.reference
    assert not fresh_choices.fit_in_graphs
