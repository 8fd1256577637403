import logging
from functools import cache

import pytest

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from tests.support.engines import LONG_NAMES
from tests.support.fake_cluster import STALL_SECONDS, FakeCluster


@pytest.fixture(scope="module")
def start(tiny):
    """Starts the real coordinator on a fake clock, with fake ranks."""

    @cache
    def config_of(**changes):
        values = {LONG_NAMES.get(name, name): value for name, value in changes.items()}
        return resolve(Settings(model=str(tiny("qwen3_moe").path), **{"stall_timeout": STALL_SECONDS} | values), "cpu")

    logging.disable(logging.ERROR)  # of thousands of deaths
    yield lambda seed=0, **changes: FakeCluster(config_of(**changes), seed)
    logging.disable(logging.NOTSET)
