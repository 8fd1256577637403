"""Real NIXL between two processes, over TCP on a host with no route out."""

import asyncio
import mmap
import os
import random
import signal

import pytest

from dist_engine.errors import Refusal
from dist_engine.store.peer import nixl_process
from dist_engine.store.peer.nixl_messages import Setup
from dist_engine.store.peer.nixl_process import NixlProcess, TransferFailed
from tests.support.peers import hosts_with_nixl

pytestmark = pytest.mark.slow
SIZE = 1 << 20


@pytest.fixture(autouse=True)
def closed_network():
    with hosts_with_nixl():
        yield


def memory_file(content):
    descriptor = os.memfd_create("test")
    os.write(descriptor, content)
    return descriptor


async def restarted(process, old_pid):
    async with asyncio.timeout(60):
        while process.pid == old_pid or process.started is None:
            await asyncio.sleep(0.02)


def test_a_read_fails_in_time_when_either_process_freezes_or_dies_and_the_next_one_works(monkeypatch):
    content = random.Random(0).randbytes(SIZE)
    staging_file = memory_file(bytes(SIZE))
    staging = mmap.mmap(staging_file, 0)
    lender = NixlProcess(Setup(["UCX"], lent_descriptor=memory_file(content), staging_descriptor=None))
    reader = NixlProcess(Setup(["UCX"], lent_descriptor=None, staging_descriptor=staging_file))

    async def read_from(lent):
        staging[:] = bytes(SIZE)
        await reader.read(lent.metadata, [lent.base_address + 70_000, lent.base_address + 5], 50_000, 64)
        assert staging[: 64 + 100_001] == bytes(64) + content[70_000:120_000] + content[5:50_005] + b"\0"

    async def fails(lent, reason):
        with monkeypatch.context() as impatient, pytest.raises(TransferFailed, match=reason):
            impatient.setattr(nixl_process, "READ_SECONDS", 0.3)
            impatient.setattr(nixl_process, "_GRACE_SECONDS", 0.7)
            await read_from(lent)

    async def run():
        await asyncio.gather(lender.start(), reader.start())
        try:
            first = lender.started
            await read_from(first)

            os.kill(lender.pid, signal.SIGSTOP)
            await fails(first, "did not end within")
            os.kill(lender.pid, signal.SIGCONT)
            await read_from(first)

            pids = lender.pid, reader.pid
            os.kill(lender.pid, signal.SIGKILL)
            await fails(first, "NIXL_ERR|did not end within")
            os.kill(reader.pid, signal.SIGSTOP)
            await fails(first, "process ended")
            await asyncio.gather(*map(restarted, (lender, reader), pids))
            await fails(first, "NIXL_ERR|did not end within")
            await read_from(lender.started)
        finally:
            await asyncio.gather(lender.close(), reader.close())

    asyncio.run(run())


def test_a_backend_that_nixl_lacks_is_refused_by_name():
    process = NixlProcess(Setup(["PIGEON"], lent_descriptor=None, staging_descriptor=None))
    with pytest.raises(Refusal, match="no backend PIGEON. It has: .*UCX"):
        asyncio.run(process.start())
