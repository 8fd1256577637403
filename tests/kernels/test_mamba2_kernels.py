"""The kernels for Mamba-2 and ungated experts. test_families.py compares their references with transformers."""

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.model import RecurrenceSpec
from dist_engine.config.settings import Settings
from dist_engine.kernels.activation import SQUARED_RELU
from dist_engine.kernels.fp8 import Fp8Tensor
from dist_engine.kernels.mamba2 import Mamba2Weights
from dist_engine.kernels.packed import PackedTensor
from dist_engine.kernels.proof import relative_error
from dist_engine.kernels.registry import fused_experts, mamba2_scan
from dist_engine.kernels.states import StateCache
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.layers.recurrent.base import LocalHeads
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker import mamba2_proofs
from dist_engine.worker.trials import run_trials
from tests.kernels.test_delta_net_kernels import batch
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

SMALL = RecurrenceSpec(kind="mamba2", key_heads=2, value_heads=4, key_dim=12, value_dim=20, conv_taps=3, draft_tokens=3)
PUBLISHED = RecurrenceSpec(kind="mamba2", key_heads=1, value_heads=2, key_dim=128, value_dim=64, conv_taps=4)
MID_GROUP = LocalHeads(value=range(1, 4), key=range(2), group=2, offset=1)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "a verification graph"])
def test_a_mixed_step_leaves_the_references_outputs_and_states_and_contains_a_nan(graph):
    weights = Mamba2Weights(randn(108, 1, 3) / 2, randn(108), randn(3) - 2, randn(3) - 1, randn(3), 2, 2, 1)
    cache = StateCache(*(torch.zeros(7, 3, *shape, device=DEVICE) for shape in SMALL.head_shapes))
    counts = [1, 3 if graph else 130, 2, 1, 4, 2]
    x, dt = randn(sum(counts) + 12, 176).split(168, dim=1)
    mamba2_scan.reference(x[-12:], dt[-12:], weights, cache, batch([4] * 3, [(0, 1), (0, 2), (0, 3)], [1, 1, 0]))
    copy = StateCache(*(part.clone() for part in vars(cache).values()))
    x, dt = x[:-12], dt[:-12]
    x[-2:] = torch.nan
    # In place, from a snapshot, padding, and from nothing.
    step = batch(counts, [(1, 1), (2, 4), (3, 3), (0, 0), (2, 5), (0, 6)], [0, 0, 0, 0, 1, 0], graph)
    seen = mamba2_scan.on_gpu(x, dt, weights, cache, step)
    assert_close(seen[:-2], mamba2_scan.reference(x, dt, weights, copy, step)[:-2])
    for entry in range(6):
        assert_close(cache.current(entry), copy.current(entry))
    assert cache.conv[:6].equal(copy.conv[:6])


@pytest.mark.parametrize(
    ("spec", "heads", "dtype"),
    [(SMALL, MID_GROUP, torch.float32), (PUBLISHED, LocalHeads.of(PUBLISHED, ParallelRank(0)), DTYPES[-1])],
    ids=["drafts", "published sizes"],
)
def test_the_proofs_steps_equal_the_reference(spec, heads, dtype):
    proof = mamba2_proofs.mamba2_proof(spec, heads, dtype, DEVICE)
    assert proof.measure(proof.run(), proof.reference()) < 20 * max(torch.finfo(dtype).eps, 1e-6)


def test_kernels_that_forget_a_state_give_way_to_the_reference_without_graphs(tiny, monkeypatch, fresh_choices):
    def forgetful(x, dt, weights, cache, step):
        cache.recurrent.zero_()
        return mamba2_scan.reference(x, dt, weights, cache, step)

    monkeypatch.setattr(mamba2_scan, "on_gpu", forgetful)
    config = resolve(Settings(model=str(tiny("nemotron_h").path), dtype="float32"), "cuda")
    (note,) = run_trials(config, Groups(), DEVICE)
    assert "runs in torch" in note and "is off by" in note
    assert KernelTable().proven(mamba2_scan) is mamba2_scan.reference and not fresh_choices.fit_in_graphs


def matrices(form, experts, rows, columns):
    if form == "fp4":
        packed = PackedTensor.empty(
            "fp4",
            experts * rows,
            columns,
            16,
            torch.float16,
            lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=DEVICE),
        )
        packed.fill_randomly(torch.Generator(DEVICE).manual_seed(0), columns**-0.5)
        return packed.view(experts, rows, columns)
    plain = randn(experts * rows, columns, dtype=torch.float16) / columns**0.5
    return (Fp8Tensor.of(plain) if form == "fp8" else plain).view(experts, rows, columns)


@pytest.mark.parametrize(("form", "tokens"), [("plain", 1), ("plain", 20), ("fp8", 3), ("fp8", 150), ("fp4", 5)])
def test_ungated_experts_equal_their_reference(form, tokens):
    ids = torch.rand(tokens, 4, device=DEVICE).topk(3).indices.int()
    ids[1::5] = -1
    x = randn(tokens, 128, dtype=torch.float16)
    weights = torch.rand(tokens, 3, device=DEVICE)
    arguments = (x, ids, weights, matrices(form, 2, 192, 128), matrices(form, 2, 128, 192), 1, SQUARED_RELU)
    error = relative_error(fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments))
    assert error < (0.08 if form == "fp8" else 4e-3)  # a long step rounds its inputs to FP8
