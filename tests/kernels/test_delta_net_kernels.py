import numpy as np
import pytest
import torch

from dist_engine.attention.state import LocalStates
from dist_engine.kernels import delta_net
from dist_engine.kernels.buffers import Buffers
from dist_engine.kernels.delta_net import DeltaNetWeights, StateCache
from dist_engine.kernels.triton import delta_net as kernels
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

# Value heads, key heads, value heads to a key head, offset, key dim, value dim, taps.
SHAPES = [(3, 2, 2, 1, 12, 20, 3), (2, 1, 2, 0, 128, 128, 4)]
COUNTS = [1, 150, 2, 1, 64, 1, 5]
# In place, from a snapshot, from nothing, and padding.
STATES = [(1, 1), (2, 3), (4, 4), (2, 5), (0, 6), (0, 0), (1 + 6, 0)]


def operands(shape, dtype, tokens):
    heads, key_heads, group, offset, key_dim, value_dim, taps = shape
    channels = 2 * key_heads * key_dim + heads * value_dim
    conv, norm = randn(channels, 1, taps, dtype=dtype) / 2, randn(value_dim, dtype=dtype) / 4
    weights = DeltaNetWeights(conv, randn(heads) - 2, randn(heads), norm, 1e-6, key_heads, group, offset)
    cache = StateCache(
        torch.zeros(9, heads, value_dim, key_dim, device=DEVICE),
        torch.zeros(9, heads, 3, key_dim + value_dim + 4, device=DEVICE),
        torch.zeros(9, heads, taps - 1, 2 * key_dim + value_dim, dtype=dtype, device=DEVICE),
    )
    return randn(tokens, channels + heads * (value_dim + 2) + 2, dtype=dtype), weights, cache


def batch(counts, states):
    return LocalStates.of(np.array(counts), np.array(states), Buffers(DEVICE)).batch


def assert_kernels_equal_reference(x, weights, cache, step):
    copy = StateCache(cache.recurrent.clone(), cache.pending.clone(), cache.conv.clone())
    assert_close(kernels.gated_delta_net(x, weights, cache, step), delta_net.gated_delta_net(x, weights, copy, step))
    for entry in range(len(cache.recurrent)):
        assert_close(cache.current(entry).to(x.dtype), copy.current(entry).to(x.dtype))
    assert cache.conv.equal(copy.conv) and not any(part[0].any() for part in vars(cache).values())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decodes_and_chunked_prefills_equal_the_recurrence(shape, dtype):
    x, weights, cache = operands(shape, dtype, sum(COUNTS))
    delta_net.gated_delta_net(x[:64].flip(0), weights, cache, batch([8] * 8, [(0, n + 1) for n in range(8)]))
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
    wanted = kernels.gated_delta_net(x, weights, cache, step)
    x[5:14] = torch.nan
    seen = kernels.gated_delta_net(x, weights, cache, step)
    assert seen[:5].equal(wanted[:5]) and seen[14:].equal(wanted[14:])


def test_decodes_leave_updates_pending_which_every_later_step_applies():
    x, weights, cache = operands(SHAPES[0], torch.float32, 60)
    steps = [(1, 0, 1), *[(1, 1, 1)] * 6, (3, 1, 1), (1, 1, 1), (1, 1, 2), (1, 2, 2), (4, 2, 3), (1, 3, 3)]
    seen, pending, start = [], [], 0
    for count, *states in steps:
        seen.append(
            kernels.gated_delta_net(x[start : (start := start + count)], weights, cache, batch([count], [states]))
        )
        pending.append(int(cache.pending[states[1], 0, 0, -1]))
    assert_close(torch.cat(seen), delta_net.gated_delta_net(x[:start], weights, cache, batch([start], [(0, 0)])))
    assert pending == [0, 1, 2, 3, 0, 1, 2, 0, 1, 0, 1, 0, 1]
