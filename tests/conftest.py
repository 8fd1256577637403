import os
from functools import cache

# NumPy reads this when it is imported. With huge pages, each row of a large table that a test touches costs 2 MiB.
os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
# Or each process that a test starts would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported. Without a GPU, its kernels then run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from dist_engine.replica.collector import tune_gc
from tests.support.checkpoints import Tiny, save_tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Tests run side by side, and many run several ranks.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Spare the tests the collector's walks over all that was imported. A GPU's tests need their memory back soon."""
    if not torch.cuda.is_available():
        tune_gc()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a tiny random checkpoint of a family, once for each set of config values."""

    @cache
    def made(family, changes):
        return save_tiny(tmp_path_factory.mktemp(family), family, **specs[family, changes])

    specs = {}

    def make(family="llama", **changes) -> Tiny:
        specs[family, repr(changes)] = changes
        return made(family, repr(changes))

    return make


@pytest.fixture
def without_interpreter(monkeypatch):
    """With the interpreter on, the checker would try TRITON, slowly and from several threads."""
    from dist_engine.attention import Capabilities
    from dist_engine.attention.backends.triton_backend import TritonBackend

    monkeypatch.setattr(TritonBackend, "capabilities", Capabilities(devices=("cuda",)))
