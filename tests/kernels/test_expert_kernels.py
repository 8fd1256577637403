import pytest
import torch

from dist_engine.config.model import MoESpec
from dist_engine.kernels.registry import (
    fused_experts,
    select_experts,
)
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

ROUTINGS = [
    {"count": 128, "active": 8, "normalize": True},
    {"count": 12, "active": 3, "normalize": False, "groups": 3, "active_groups": 2, "scale": 2.5},
    {"count": 30, "active": 4, "normalize": True, "groups": 5, "active_groups": 2, "scoring": "sigmoid"},
]


def by_expert(ids, weights):
    order = ids.argsort(dim=1)
    return ids.gather(1, order), weights.gather(1, order)


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_routing_equals_its_reference(routing):
    spec = MoESpec(width=8, **routing)
    logits, bias = randn(9, spec.count), randn(spec.count) / 4 if spec.scoring == "sigmoid" else None
    ids, weights = by_expert(*select_experts.on_gpu(logits, bias, spec))
    wanted_ids, wanted_weights = by_expert(*select_experts.reference(logits, bias, spec))
    assert ids.equal(wanted_ids)
    assert_close(weights, wanted_weights)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_a_row_of_nan_still_chooses_distinct_experts(routing):
    spec = MoESpec(width=8, **routing)
    (ids,) = select_experts.on_gpu(randn(1, spec.count) * torch.nan, None, spec)[0].tolist()
    assert len(set(ids) & set(range(spec.count))) == spec.active


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "held", "first", "hidden", "width"), [(1, 7, 0, 256, 128), (20, 3, 2, 48, 24), (200, 3, 4, 64, 40)]
)
def test_experts_equal_their_reference(dtype, tokens, held, first, hidden, width):
    ids = torch.rand(tokens, 7, device=DEVICE).topk(3).indices.int()
    ids[1::5] = -1
    x, weights = randn(tokens, hidden, dtype=dtype), torch.rand(tokens, 3, device=DEVICE)
    gate_up = randn(held, 2 * width, hidden, dtype=dtype) / hidden**0.5
    down = randn(held, hidden, width, dtype=dtype) / width**0.5
    arguments = (x, ids, weights, gate_up, down, first, "silu")
    assert_close(fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments))
