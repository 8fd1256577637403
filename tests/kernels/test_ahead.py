import pytest
import torch

from dist_engine.kernels.ahead import compiling_ahead
from dist_engine.kernels.triton.elementwise import rms_norm
from tests.support.devices import randn


@pytest.mark.gpu
def test_a_launch_ahead_runs_nothing_and_leaves_nothing_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, norm_weight = randn(3, 77), randn(77)
    residual = torch.zeros_like(x)
    with compiling_ahead(x.device):
        rms_norm(x, norm_weight, 1e-6, residual)
    compiled = set(tmp_path.iterdir())
    assert compiled and not residual.any()
    rms_norm(x, norm_weight, 1e-6, residual)
    assert residual.equal(x) and set(tmp_path.iterdir()) == compiled
