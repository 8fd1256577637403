import numpy as np

from dist_engine.kernels.staging import Arena, Staging
from tests.support.devices import DEVICE


def test_an_arena_gives_new_values_the_same_addresses():
    arena, addresses = Arena(50_000, DEVICE), []
    for first in (0, 7):
        staging = Staging(DEVICE, arena)
        small = first + np.arange(6).reshape(2, 3), np.array([first + 0.5])
        large = first + np.arange(40_000)
        tensors = [*staging.upload(*small), *staging.upload(large), *staging.upload(-small[0], -small[1])]
        assert [x.tolist() for x in tensors] == [x.tolist() for x in (*small, large, -small[0], -small[1])]
        addresses.append([x.data_ptr() for x in tensors])
    assert addresses[0] == addresses[1] and not any(address % 16 for address in addresses[0])
