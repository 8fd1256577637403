import pytest
import torch

from dist_engine.kernels.precompile import precompiling
from dist_engine.kernels.registry import rotate_and_cache
from dist_engine.kernels.rotary import Rotary
from tests.support.devices import randn


@pytest.mark.gpu
def test_a_launch_ahead_runs_nothing_and_leaves_nothing_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (q, k, v), cache = randn(3, 1, 1, 24), torch.zeros(2, 1, 1, 1, 24, device="cuda")
    rest = (*torch.zeros(2, 4, dtype=torch.int32, device="cuda")[:, :1], Rotary(randn(1, 24)))
    with precompiling(q.device):
        rotate_and_cache(q, k, v, *cache, *rest)
    compiled = set(tmp_path.iterdir())
    assert compiled and not cache.any()
    rotate_and_cache(q, k, v, *cache, *rest)
    assert cache[1, 0].equal(v) and set(tmp_path.iterdir()) == compiled
