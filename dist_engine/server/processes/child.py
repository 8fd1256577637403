"""One API process, as the front process sees it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from typing import Self

from dist_engine.child_process import python_path
from dist_engine.server.processes.messages import FromApiProcess, MessageStream, ProcessSetup


class ApiProcess:
    """The kernel kills it when the thread that started it ends, so start it on the main thread."""

    def __init__(self, popen: subprocess.Popen[bytes], messages: MessageStream) -> None:
        self._popen = popen
        self.pid = popen.pid
        self.messages = messages
        self.has_started = False
        self.silent_seconds = 0.0  # since its last message, by the supervisor's ticks

    @classmethod
    async def start(cls, index: int, setup: ProcessSetup) -> Self:
        ours, theirs = socket.socketpair()
        messages = await MessageStream.open(ours, FromApiProcess)
        arguments = map(str, (index, theirs.fileno(), os.getpid()))
        with theirs:
            popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "dist_engine.server.processes", *arguments],
                env=os.environ | python_path(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *setup.descriptors],
                start_new_session=True,  # a signal to the server's group starts a drain, which this must outlive
            )
        messages.send(setup)
        return cls(popen, messages)

    def kill(self) -> None:
        self._popen.kill()

    async def close(self) -> str:
        """End the process, if it has not ended. Returns how it did, to follow its name in a sentence."""
        self.kill()
        self.messages.close()
        status = await asyncio.to_thread(self._popen.wait)
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"
