"""A store's NIXL process, as the store sees it.

NIXL runs apart from the store, because UCX can abort or block for good when a peer dies. That then costs only the
reads under way, and the process is started again.
"""

import asyncio
import itertools
import os
import socket
import subprocess
import sys

from msgspec import json

from dist_engine.child_process import python_path
from dist_engine.console import log
from dist_engine.errors import Refusal
from dist_engine.store.peer.nixl_messages import Finished, NotStarted, Read, Setup, Started, as_line

READ_SECONDS = 5.0
_GRACE_SECONDS = 2.0  # a process that has not reported a read's timeout by then is stuck
_RESTART_SECONDS = 1.0
_MAX_LINE_BYTES = 16 << 20


class TransferFailed(Exception):
    """Entries could not be fetched from a peer. The message says why."""


class NixlProcess:
    """Keeps a NIXL process running, and passes it reads. It belongs to the event loop that starts it."""

    def __init__(self, setup: Setup) -> None:
        self.started: Started | None = None  # None while no process is ready
        self._setup = setup
        self._read_ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[str | None]] = {}  # each read's error, by its id

    async def start(self) -> None:
        """Return once peers can read. Raises `Refusal` if NIXL does not work on this host."""
        await self._spawn()
        self._supervisor = asyncio.create_task(self._supervise())

    @property
    def pid(self) -> int:
        return self._process.pid

    async def _spawn(self) -> None:
        setup = self._setup
        memory_files = [file for file in (setup.lent_descriptor, setup.staging_descriptor) if file is not None]
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dist_engine.store.peer.nixl_main", str(theirs.fileno())],
                env=os.environ | python_path(),
                stdin=subprocess.DEVNULL,
                stdout=2,  # UCX logs there, and a command's standard output is its result
                pass_fds=[theirs.fileno(), *memory_files],
                process_group=0,  # a signal to the server's group starts a drain, which transfers must outlive
            )
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=_MAX_LINE_BYTES)
        self._writer.write(as_line(setup))
        line = await self._next_line()
        answer = json.decode(line, type=Started | NotStarted) if line else None
        if isinstance(answer, Started):
            self.started = answer
            return
        status = await self._reap()
        reason = answer.reason if answer else f"its process ended with status {status}"
        raise Refusal(
            f"NixlConnector needs NIXL, which does not start on this host: {reason}.",
            "Check UCX_TLS and UCX_NET_DEVICES. NIXL_LOG_LEVEL=DEBUG shows more.",
        )

    async def _next_line(self) -> bytes:
        """The process's next message. It is empty once the process has ended."""
        try:
            return await self._reader.readuntil()
        except (asyncio.IncompleteReadError, ConnectionError):
            return b""

    async def _reap(self) -> int:
        self._writer.close()
        self._process.kill()
        return await asyncio.to_thread(self._process.wait)

    async def _supervise(self) -> None:
        while True:
            while line := await self._next_line():
                finished = json.decode(line, type=Finished)
                self._waiting.pop(finished.read_id).set_result(finished.error)
            self.started = None
            while self._waiting:
                _, outcome = self._waiting.popitem()
                outcome.set_result("this host's NIXL process ended")
            log.warning("The NIXL process ended with status %d, and is started again.", await self._reap())
            await self._restart()

    async def _restart(self) -> None:
        for attempt in itertools.count():
            try:
                return await self._spawn()
            except (Refusal, OSError) as error:
                log.warning("%s", error)
            await asyncio.sleep(_RESTART_SECONDS * 2 ** min(attempt, 6))

    async def read(self, metadata: bytes, addresses: list[int], piece_bytes: int, staging_offset: int) -> None:
        """Read pieces of a peer's memory into the staging area.

        NIXL cannot take a read back. So after a failure or a cancellation, its bytes may yet arrive.
        """
        if self.started is None:
            raise TransferFailed("this host's NIXL process is starting")
        read = Read(
            read_id=next(self._read_ids),
            metadata=metadata,
            addresses=addresses,
            piece_bytes=piece_bytes,
            staging_offset=staging_offset,
            timeout=READ_SECONDS,
        )
        loop = asyncio.get_running_loop()
        outcome = self._waiting[read.read_id] = loop.create_future()
        watchdog = loop.call_later(READ_SECONDS + _GRACE_SECONDS, self._process.kill)
        outcome.add_done_callback(lambda _: watchdog.cancel())
        self._writer.write(as_line(read))
        error = await asyncio.shield(outcome)
        if error:
            raise TransferFailed(error)

    async def close(self) -> None:
        self.started = None
        self._supervisor.cancel()
        await self._reap()
