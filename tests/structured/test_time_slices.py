"""A call with a slice of CPU time is interrupted, and its process serves on."""

import os
from contextlib import closing

import pytest

from dist_engine.process_pool import ProcessPool, SliceEnded
from tests.support.processes import wait_until

STUBBORN_LOOP = """
while True:
    try:
        sorted(range(1000))
    except Exception:
        pass
"""


@pytest.fixture
def pool():
    with closing(ProcessPool("The work", max_processes=1, memory_bytes=64 << 20)) as made:
        yield made


def process_id(pool):
    return pool.submit(os.getpid, cpu_seconds=5).result(120)


def test_a_call_ends_with_its_slice_and_the_process_stays(pool):
    before = process_id(pool)
    with pytest.raises(SliceEnded):
        pool.submit(exec, STUBBORN_LOOP, cpu_seconds=60, slice_seconds=0.05).result(120)
    assert process_id(pool) == before


def test_cancelling_interrupts_the_call_and_the_process_stays(pool, tmp_path):
    before = process_id(pool)
    started = tmp_path / "started"
    call = pool.submit(exec, f"open({str(started)!r}, 'w').close()" + STUBBORN_LOOP, cpu_seconds=600, slice_seconds=600)
    wait_until(started.exists)
    assert call.cancel()
    assert process_id(pool) == before
