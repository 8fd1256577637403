from dataclasses import replace

import numpy as np
import pytest
import torch

from dist_engine.attention.recurrent import state_batch
from dist_engine.buffers import Buffers, upload
from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels import delta_net
from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.states import LayerStates, StateCache, reject_drafts
from dist_engine.kernels.triton.recurrences import delta_net as kernels
from dist_engine.kernels.triton.recurrences import delta_net_decode, delta_net_drafts
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

# Value heads, key heads, value heads to a key head, offset, key dim, value dim, taps.
SHAPES = [(3, 2, 2, 1, 12, 20, 3), (2, 1, 2, 0, 128, 128, 4)]
COUNTS = [1, 150, 2, 1, 64, 1, 5]
# In place, from a snapshot, from nothing, and padding.
STATES = [(1, 1), (2, 3), (4, 4), (2, 5), (0, 6), (0, 0), (1 + 6, 0)]


def operands(shape, dtype, tokens, drafts=0):
    heads, key_heads, group, offset, key_dim, value_dim, taps = shape
    channels = 2 * key_heads * key_dim + heads * value_dim
    conv, norm = randn(channels, 1, taps, dtype=dtype) / 2, randn(value_dim, dtype=dtype) / 4
    weights = DeltaNetWeights(conv, randn(heads) - 2, randn(heads), norm, 1e-6, key_heads, group, offset)
    spec = RecurrenceSpec(
        key_heads=key_heads,
        value_heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_taps=taps,
        draft_tokens=drafts,
    )
    parts = zip(spec.head_shapes, (torch.float32, torch.float32, dtype), strict=True)
    cache = StateCache(*(torch.zeros(9, heads, *part, dtype=kind, device=DEVICE) for part, kind in parts))
    return randn(tokens, channels + heads * (value_dim + 2) + 2, dtype=dtype), weights, cache


def run(kernel, projected, weights, cache, step):
    """The betas and decays go in a tensor of their own."""
    heads, value_dim = cache.recurrent.shape[1:3]
    x, ba = projected.tensor_split([len(weights.conv) + heads * value_dim], dim=1)
    return kernel(x, ba.contiguous(), weights, cache, step)


def batch(counts, states, verifying=None, graph=False):
    verifying = None if verifying is None else np.array(verifying, dtype=bool)
    return state_batch(np.array(counts), np.array(states), Buffers(DEVICE, graph), verifying)


def assert_kernels_equal_reference(x, weights, cache, step):
    copy = StateCache(cache.recurrent.clone(), cache.pending.clone(), cache.conv.clone())
    assert_close(
        run(kernels.gated_delta_net, x, weights, cache, step), run(delta_net.gated_delta_net, x, weights, copy, step)
    )
    for entry in range(len(cache.recurrent)):
        assert_close(cache.current(entry).to(x.dtype), copy.current(entry).to(x.dtype))
    assert cache.conv.equal(copy.conv) and not any(part[0].any() for part in vars(cache).values())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decodes_and_chunked_prefills_equal_the_recurrence(shape, dtype):
    x, weights, cache = operands(shape, dtype, sum(COUNTS))
    run(delta_net.gated_delta_net, x[:64].flip(0), weights, cache, batch([8] * 8, [(0, n + 1) for n in range(8)]))
    assert_kernels_equal_reference(x, weights, cache, batch(COUNTS, STATES))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_token_repeated_with_no_decay_stays_exact(dtype):
    """Equal keys make the triangular matrix all ones, whose powers are huge."""
    x, weights, cache = operands(SHAPES[0], dtype, 1)
    x[:, -8:-5], x[:, -5:-2] = 3, -30
    assert_kernels_equal_reference(x.repeat(128, 1), weights, cache, batch([128], [(0, 1)]))


def test_a_request_that_is_not_finite_leaves_its_neighbours_alone():
    x, weights, cache = operands(SHAPES[0], torch.float32, 20)
    step = batch([5, 9, 1, 5], [(0, 1), (0, 2), (0, 3), (0, 4)])
    wanted = run(kernels.gated_delta_net, x, weights, cache, step)
    x[5:14] = torch.nan
    seen = run(kernels.gated_delta_net, x, weights, cache, step)
    assert seen[:5].equal(wanted[:5]) and seen[14:].equal(wanted[14:])


def test_a_batch_so_large_that_states_go_in_tiles_equals_the_recurrence(monkeypatch):
    """Five steps fill the log of pending updates, and write it back."""
    monkeypatch.setattr(delta_net_decode, "_RESIDENT_WHOLE_STATES", 0)
    x, weights, cache = operands((2, 1, 2, 0, 24, 100, 4), torch.float32, 20)
    run(delta_net.gated_delta_net, x, weights, cache, batch([10, 10], [(0, 1), (0, 2)]))
    for tokens in x.split(4):
        assert_kernels_equal_reference(tokens, weights, cache, batch([1] * 4, [(1, 1), (2, 3), (0, 4), (0, 0)]))


def test_decodes_leave_updates_pending_which_every_later_step_applies():
    x, weights, cache = operands(SHAPES[0], torch.float32, 60)
    steps = [(1, 0, 1), *[(1, 1, 1)] * 6, (3, 1, 1), (1, 1, 1), (1, 1, 2), (1, 2, 2), (4, 2, 3), (1, 3, 3)]
    seen, pending, start = [], [], 0
    for count, *states in steps:
        seen.append(
            run(kernels.gated_delta_net, x[start : (start := start + count)], weights, cache, batch([count], [states]))
        )
        pending.append(int(cache.pending[states[1], 0, 0, -1]))
    assert_close(torch.cat(seen), run(delta_net.gated_delta_net, x[:start], weights, cache, batch([start], [(0, 0)])))
    assert pending == [0, 1, 2, 3, 0, 1, 2, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "graph"), [(SHAPES[0], False), (SHAPES[1], True)], ids=str)
def test_verifications_equal_the_recurrence_beside_other_requests_and_in_a_graph(shape, graph, dtype):
    counts = [4, 3, 1, 2, 4, 1, 2]
    x, weights, cache = operands(shape, dtype, 64, drafts=3)
    run(
        delta_net.gated_delta_net, x.flip(0), weights, cache, batch([4] * 8, [(0, n + 1) for n in range(8)], [1, 0] * 4)
    )
    step = batch(counts, STATES, [1, 1, 0, 0, 1, 0, 1], graph)
    assert_kernels_equal_reference(x[: sum(counts)], weights, cache, step)


def test_a_sigmoid_gates_the_output_of_decodes_prefills_and_verifications():
    x, weights, cache = operands(SHAPES[0], torch.float32, 9, drafts=3)
    step = batch([1, 5, 3], [(0, 1), (0, 2), (0, 3)], [0, 0, 1])
    assert_kernels_equal_reference(x, replace(weights, has_sigmoid_gate=True), cache, step)


def test_a_verification_graphs_tensors_depend_on_its_size_alone():
    buffers, states = Buffers(DEVICE, persistent=True), np.zeros((8, 2), dtype=int)
    one, other = (
        state_batch(counts, states[: len(counts)], buffers, counts > 1)
        for counts in (np.ones(8, dtype=int), np.array([4, 1, 3]))
    )
    assert all(mine is theirs for mine, theirs in zip(vars(one).values(), vars(other).values(), strict=True))


@pytest.mark.parametrize(
    ("kernel", "reject", "drafts"),
    [
        (delta_net.gated_delta_net, reject_drafts, 3),
        (kernels.gated_delta_net, delta_net_drafts.reject_drafts, 3),
        (kernels.gated_delta_net, delta_net_drafts.reject_drafts, 9),
    ],
    ids=["reference", "triton", "long drafts"],
)
def test_rejected_drafts_leave_no_trace_in_any_layer_even_if_they_are_not_finite(kernel, reject, drafts):
    x, weights, cache = operands(SHAPES[0], torch.float32, 40, drafts)
    caches = [cache, operands(SHAPES[0], torch.float32, 1, drafts)[2]]
    wanted = run(delta_net.gated_delta_net, x, weights, cache, batch([len(x)], [(0, 0)]))
    # Tokens kept, drafts rejected or None for a decode or a prefill, source and target. Entry 2 is a snapshot.
    steps = [(1, drafts, 0, 1), (2, 2, 1, 1), (1 + drafts, 0, 1, 1), (3, 1, 1, 1), (1, None, 1, 1), (1, 1, 1, 2)]
    steps += [(2, 1, 2, 3), (1, None, 3, 4), (3, 1, 4, 4), (5, None, 4, 4), (1, 3, 4, 4), (2, None, 2, 5)]
    lengths = {0: 0}
    for kept, rejected, source, target in steps:
        tokens = slice(lengths[source], lengths[source] + kept)
        inputs = torch.cat([x[tokens], x[: rejected or 0] * torch.nan])
        for each in caches:
            seen = run(kernel, inputs, weights, each, batch([len(inputs)], [(source, target)], [rejected is not None]))
            assert_close(seen[:kept], wanted[tokens])
        reject(upload(DEVICE, np.array([[0, 1], [target, rejected or 0]]))[0], LayerStates.of(caches))
        lengths[target] = tokens.stop
    assert not any(part[0].any() for each in caches for part in vars(each).values())


def test_a_verification_writes_the_state_only_when_its_updates_find_no_room():
    x, weights, cache = operands(SHAPES[0], torch.float32, 4, drafts=3)
    written = []
    for _ in range(5):
        before = cache.recurrent.clone()
        run(kernels.gated_delta_net, x, weights, cache, batch([4], [(1, 1)], [True]))
        written.append(not cache.recurrent.equal(before))
    assert written == [False, False, True, False, True]
