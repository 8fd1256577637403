import pytest
import torch

from dist_engine.config.model import MoESpec
from dist_engine.kernels.activation import CLAMPED_SWIGLU
from dist_engine.kernels.fp8 import Fp8Tensor
from dist_engine.kernels.registry import (
    fused_experts,
    router_logits,
    select_experts,
)
from dist_engine.kernels.triton.experts.routing import Routing, route, sum_assignments
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

ROUTINGS = [
    {"count": 128, "active": 8, "normalize": True},
    {"count": 12, "active": 3, "normalize": False, "groups": 3, "active_groups": 2, "scale": 2.5},
    {"count": 30, "active": 4, "normalize": True, "groups": 5, "active_groups": 2, "scoring": "sigmoid"},
    {"count": 512, "active": 22, "normalize": True, "scale": 5.0, "scoring": "sigmoid"},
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


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("tokens", "down_bias"), [(1, True), (8, False), (8, True)])
def test_experts_with_biases_and_a_clamped_swiglu_equal_their_reference(tokens, down_bias, quantized):
    ids, weights = torch.rand(tokens, 5, device=DEVICE).topk(3).indices.int(), torch.rand(tokens, 3, device=DEVICE)
    matrices = randn(4, 80, 48) / 2, randn(4, 48, 40) / 64  # large enough to be clamped
    gate_up, down = map(Fp8Tensor.of, matrices) if quantized else matrices
    biases = (randn(4, 80) * 4).half(), randn(4, 48).half() if down_bias else None
    if not quantized:
        gate_up, down = gate_up.half(), down.half()
    arguments = (randn(tokens, 48).half(), ids, weights / 4, gate_up, down, 1, CLAMPED_SWIGLU, biases)
    assert_close(fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments))


def test_routing_with_a_scale_for_each_expert_equals_its_reference():
    arguments = randn(9, 12), None, MoESpec(count=12, active=3, width=8, normalize=True), randn(12)
    seen, wanted = (by_expert(*each(*arguments))[1] for each in (select_experts.on_gpu, select_experts.reference))
    assert_close(seen, wanted)


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_a_shared_expert_is_every_token_s_last_choice(routing, has_gate):
    spec = MoESpec(width=8, **routing)
    logits = randn(9, spec.count + has_gate)
    wanted_ids, wanted_weights = by_expert(*select_experts.reference(logits[:, : spec.count], None, spec))
    for select in (select_experts.on_gpu, select_experts.reference):
        ids, weights = by_expert(*select(logits, None, spec, None, True))
        assert ids[:, :-1].equal(wanted_ids) and (ids[:, -1] == spec.count).all()
        assert_close(weights[:, :-1], wanted_weights)
        assert_close(weights[:, -1], logits[:, -1].sigmoid() if has_gate else torch.ones(9, device=DEVICE))


@pytest.mark.parametrize("tokens", [1, 5, 70, 1100])
def test_the_router_keeps_float32_sums_of_16_bit_inputs(tokens):
    spec = MoESpec(count=32, active=4, width=8, normalize=True)
    x, weight = randn(tokens, 1100, dtype=DTYPES[-1]), randn(33, 1100, dtype=DTYPES[-1]) / 32
    logits, wanted = router_logits.on_gpu(x, weight), (x.double() @ weight.double().T).float()
    assert_close(logits.view(-1, tokens, 33).sum(dim=0), wanted)
    seen_weights = by_expert(*select_experts.on_gpu(logits[..., :9, :], None, spec, None, True))[1]
    assert_close(seen_weights, by_expert(*select_experts.reference(wanted[:9], None, spec, None, True))[1])


@pytest.mark.parametrize("tokens", [32, 200, 1024, 1500])
def test_each_assignment_is_listed_once_under_its_expert(tokens):
    ids = torch.rand(tokens, 9, device=DEVICE).topk(3).indices.int()
    routing = route(ids, ids.float(), 2, 4)
    for local, (listed, count) in enumerate(zip(routing.lists, routing.counts, strict=True)):
        assert listed[:count].sort().values.tolist() == (ids.flatten() == 2 + local).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("tokens", [3, 1025])
def test_the_sum_reads_only_the_rows_of_local_experts(tokens):
    ids, outputs = torch.rand(tokens, 4, device=DEVICE).topk(2).indices.int(), randn(tokens, 2, 1100)
    is_local = ((ids == 1) | (ids == 2))[..., None]
    seen = sum_assignments(outputs.where(is_local, torch.nan).flatten(0, 1), Routing(ids, ids, 1, None, None), 2)
    assert_close(seen, (outputs * is_local).sum(dim=1))
