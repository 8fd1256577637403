import numpy as np
import pytest
import torch

from dist_engine.buffers import Buffers, as_int64, upload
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


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1])
def test_an_integer_that_does_not_fit_in_32_bits_raises(value):
    with pytest.raises(OverflowError, match=str(value)):
        upload(DEVICE, np.array([0, value]))


def test_marked_integers_arrive_whole_beside_others():
    arrays = np.array([1, 2, 3]), as_int64(np.array([[2**31, 5, -(2**40)]])), np.array([0.5])
    assert [tensor.tolist() for tensor in upload(DEVICE, *arrays)] == [[1, 2, 3], [[2**31, 5, -(2**40)]], [0.5]]


@pytest.mark.parametrize("size", [6, 40000])
def test_zeroing_touches_only_the_named_pieces(size):
    pieces = torch.ones(3, 5, size, dtype=torch.uint8, device=DEVICE)
    zero_pieces(pieces, torch.tensor([4, 1], dtype=torch.int32, device=DEVICE))
    assert pieces.sum(dim=2).tolist() == [[size, 0, size, size, 0]] * 3


def test_a_vector_is_sent_again_once_one_of_another_length_has_taken_its_memory():
    buffers = Buffers(DEVICE, persistent=True)
    for values in ([1, 2, 3], [1, 2, 3], [7], [1, 2, 3], [1, 2, 4]):
        assert buffers.upload_if_changed("rows", np.array(values)).tolist() == values
