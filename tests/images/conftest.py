from functools import cache

import pytest

from tests.support.images import save_vision


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """Makes a tiny random checkpoint with a tower, once for each set of config values."""

    @cache
    def make(family="qwen3_vl", **changes):
        return save_vision(tmp_path_factory.mktemp(family), family, **changes)

    return make
