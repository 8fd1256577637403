"""The kernels that GLM-5.3-Flash adds. test_families.py compares their references with transformers."""

import pytest
import torch
from msgspec import structs

from dist_engine.config.engine import resolve
from dist_engine.config.model import RecurrenceSpec
from dist_engine.config.settings import Settings
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.activation import CLAMPED_SILU
from dist_engine.kernels.indexer import IndexWork, pooled_keys
from dist_engine.kernels.kda import KdaWeights
from dist_engine.kernels.rotary import HeadNorms, Rotary
from dist_engine.kernels.states import StateCache
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.parallel.groups import Groups
from dist_engine.worker import glm5_next_proofs
from dist_engine.worker.trials import run_trials
from tests.kernels.test_delta_net_kernels import batch
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

SPEC = RecurrenceSpec(
    kind="kda", key_heads=2, value_heads=2, key_dim=12, value_dim=12, conv_taps=3, min_log_decay=-5.0, draft_tokens=3
)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("kernel", "longest", "graph"),
    [(kernels.kda, 11, False), (kernels.chunked_kda, 150, False), (kernels.chunked_kda, 3, True)],
    ids=["token by token", "in chunks", "a verification graph"],
)
def test_a_mixed_step_leaves_the_references_outputs_and_states_and_contains_a_nan(kernel, longest, graph):
    weights = KdaWeights(randn(72, 1, 3) / 2, randn(2) / 4, randn(24) - 3, randn(12), 1e-5, -3.0, key_heads=2)
    cache = StateCache(*(torch.zeros(7, 2, *shape, device=DEVICE) for shape in SPEC.head_shapes))
    widths = [72, 2, 24, 24]
    earlier = batch([4] * 3, [(0, 1), (0, 2), (0, 3)], [1, 1, 1])
    kernels.kda.reference(*randn(12, sum(widths)).split(widths, dim=1), weights, cache, earlier)
    copy = StateCache(*(part.clone() for part in vars(cache).values()))
    counts = [1, longest, 2, 1, 4, 2]
    inputs = randn(sum(counts), sum(widths)).split(widths, dim=1)
    inputs[0][-2:] = torch.nan
    # In place, from a snapshot, to nowhere, and from nothing.
    step = batch(counts, [(1, 1), (2, 4), (3, 3), (2, 0), (2, 5), (0, 6)], [0, 0, 0, 0, 1, 0], graph)
    seen = kernel.on_gpu(*inputs, weights, cache, step)
    assert_close(seen[:-2], kernels.kda.reference(*inputs, weights, copy, step)[:-2])
    for entry in range(6):
        assert_close(cache.current(entry), copy.current(entry))
    assert cache.conv[:6].equal(copy.conv[:6])
    assert not any(part[0].any() for part in vars(cache).values())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_chunks_hold_when_some_channels_forget_at_once_and_others_never(dtype):
    """Over a chunk, the fastest channels decay by exp(-320), whose inverse no float32 holds."""
    spec = structs.replace(SPEC, key_heads=1, value_heads=1, key_dim=128, value_dim=128, conv_taps=4)
    weights = KdaWeights(randn(384, 1, 4) / 2, randn(1) / 4, 8 * randn(128), randn(128), 1e-5, -5.0, key_heads=1)
    parts = list(zip(spec.head_shapes, (torch.float32, torch.float32, dtype), strict=True))
    seen, wanted = (StateCache(*(torch.zeros(2, 1, *s, dtype=d, device=DEVICE) for s, d in parts)) for _ in range(2))
    inputs = randn(100, 656, dtype=dtype).split([384, 16, 128, 128], dim=1)
    x, b, forget, gates = inputs
    step = batch([100], [(0, 1)], [0])
    out = kernels.chunked_kda.on_gpu(*inputs, weights, seen, step)
    assert_close(out, kernels.kda.reference(x, b[:, :1], forget, gates, weights, wanted, step))
    assert_close(seen.current(1).to(dtype), wanted.current(1).to(dtype))


def test_the_steps_of_kdas_proof_equal_the_reference():
    proof = glm5_next_proofs.kda_proof(kernels.chunked_kda, SPEC, 1, torch.float32, DEVICE)
    assert proof.measure(proof.run(), proof.reference()) < 1e-4


def forgetful(x, b, forget, gates, weights, cache, step):
    cache.recurrent.zero_()
    return kernels.kda.reference(x, b, forget, gates, weights, cache, step)


def test_wrong_chunks_give_way_to_the_kernel_that_goes_token_by_token(tiny, monkeypatch, fresh_choices):
    monkeypatch.setattr(kernels.chunked_kda, "on_gpu", forgetful)
    monkeypatch.setattr(kernels.kda, "on_gpu", kernels.kda.reference)
    config = resolve(Settings(model=str(tiny("glm5_next").path), dtype="float32"), "cuda")
    (note,) = run_trials(config, Groups(), DEVICE)
    assert "token by token" in note and "is off by" in note
    assert KernelTable().proven(kernels.chunked_kda) is kernels.kda
    assert fresh_choices.fit_in_graphs


def test_wrong_kernels_give_way_to_their_references(tiny, monkeypatch, fresh_choices):
    monkeypatch.setattr(kernels.chunked_kda, "on_gpu", forgetful)
    monkeypatch.setattr(kernels.kda, "on_gpu", forgetful)
    monkeypatch.setattr(kernels.write_streams, "on_gpu", lambda streams, update: streams)
    config = resolve(Settings(model=str(tiny("glm5_next").path), dtype="float32"), "cuda")
    _, kda_note, streams_note = run_trials(config, Groups(), DEVICE)
    assert "KDA runs in torch" in kda_note and "is off by" in kda_note
    assert "mixed in torch" in streams_note and "is off by" in streams_note
    for kernel in (kernels.chunked_kda, kernels.connect_streams):
        assert KernelTable().proven(kernel) is kernel.reference
    assert not fresh_choices.fit_in_graphs


def test_the_clamped_activation_equals_its_reference():
    gate_up = 12 * randn(3, 80)
    activation = kernels.gated_activation
    assert_close(activation.on_gpu(gate_up, CLAMPED_SILU), activation.reference(gate_up, CLAMPED_SILU))


@pytest.mark.parametrize("block_size", [4, 16])
def test_pooled_keys_are_scored_where_they_lie(block_size):
    keys = pooled_keys(randn(9, block_size, 1, 32), 4, 16)
    work = IndexWork(ints([[5, 2, 7, 1, 8, 3, 4]]), ints([[0, 0, 2, 0, 7]]), max_tokens=2)
    q = randn(2, 3, 16)
    head_weights = randn(2, 3)
    seen, wanted = torch.zeros(2, 2, 8, device=DEVICE)
    kernels.index_scores.on_gpu(q, head_weights, keys, work, seen)
    kernels.index_scores.reference(q, head_weights, keys.contiguous(), work, wanted)
    assert_close(seen, wanted)


def test_a_latent_with_no_rotary_columns_is_normalised_and_cached():
    q = randn(3, 2, 12)
    no_rope = Rotary(torch.empty(8, 0, device=DEVICE), start=32, interleaved=True)
    step = (ints([0, 1, 2]), ints([5, -1, 2]), no_rope, HeadNorms(None, randn(32), 1e-5))
    latent = randn(3, 1, 32)
    seen, wanted = torch.zeros(2, 2, 4, 1, 32, device=DEVICE)
    assert_close(kernels.rotate_and_cache.on_gpu(q, latent, None, seen, seen, *step), q)
    kernels.rotate_and_cache.reference(q, latent, None, wanted, wanted, *step)
    assert_close(seen, wanted)
