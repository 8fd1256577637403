import numpy as np
import pytest
import torch

from dist_engine.kernels.buffers import Buffers
from dist_engine.kernels.triton.zeroing import zero_pieces
from tests.support.devices import DEVICE


def test_a_name_gives_new_values_the_same_addresses_in_any_order():
    buffers, addresses = Buffers(DEVICE, persistent=True), []
    for first, order in ((0, list), (7, reversed)):
        small = first + np.arange(6).reshape(2, 3), np.array([first + 0.5])
        arrays = {"small": small, "large": [first + np.arange(40_000)], "negated": (-small[0], -small[1])}
        uploaded = {name: buffers.upload(name, *arrays[name]) for name in order(arrays)}
        tensors = [tensor for name in arrays for tensor in uploaded[name]]
        assert [x.tolist() for x in tensors] == [x.tolist() for each in arrays.values() for x in each]
        addresses.append([x.data_ptr() for x in tensors])
    assert addresses[0] == addresses[1] and not any(address % 16 for address in addresses[0])


@pytest.mark.parametrize("size", [6, 40000])
def test_zeroing_touches_only_the_named_pieces(size):
    pieces = torch.ones(3, 5, size, dtype=torch.uint8, device=DEVICE)
    zero_pieces(pieces, torch.tensor([4, 1], dtype=torch.int32, device=DEVICE))
    assert pieces.sum(dim=2).tolist() == [[size, 0, size, size, 0]] * 3
