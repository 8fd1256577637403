"""Hands the API processes' requests to the engine, and each output to the process that waits for it."""

import asyncio
import threading
from collections import defaultdict, deque
from contextlib import suppress

from dist_engine.engine.starter import End, RequestStarter, Start, ToStarter
from dist_engine.protocol import Output
from dist_engine.server.processes.messages import MessageStream, Updates

# The least time between two rounds of sending. A message costs more than ten tokens do, so the steps of many replicas
# share one. Steps that are further apart go at once.
_PAUSE_SECONDS = 0.001
# With so many steps' outputs queued, the coordinator waits for the event loop. A coordinator that is never idle would
# else keep the GIL, and go on taking outputs that nobody hands on. The wait is bounded, since the loop can be closed.
_MAX_QUEUED_STEPS = 32
_MAX_WAIT_SECONDS = 0.02


class Relay:
    """Belongs to the event loop's thread. The coordinator's thread only fills its two queues.

    Every token of the server passes through here, so it does no more for one than to look up its process.
    """

    def __init__(self) -> None:
        self._owners: dict[int, MessageStream] = {}  # by the id of each open choice
        self._outputs: deque[list[Output]] = deque()
        self._accepted: deque[int] = deque()
        self._has_work = asyncio.Event()
        self._is_woken = False
        self._is_flushed = threading.Event()

    def connect(self, starter: RequestStarter) -> None:
        """Call this on the event loop, before the first request."""
        self._starter = starter
        self._loop = asyncio.get_running_loop()

    # On the coordinator's thread.

    def put_outputs(self, outputs: list[Output]) -> None:
        if outputs:
            self._is_flushed.clear()
            self._outputs.append(outputs)
            self._wake()
            if len(self._outputs) >= _MAX_QUEUED_STEPS:
                self._is_flushed.wait(_MAX_WAIT_SECONDS)

    def _put_accepted(self, request_id: int) -> None:
        self._accepted.append(request_id)
        self._wake()

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # the loop is closed, and so are the API processes
                self._loop.call_soon_threadsafe(self._has_work.set)

    # On the event loop.

    def handle(self, sender: MessageStream, message: ToStarter) -> None:
        match message:
            case Start(submissions):
                for submission in submissions:
                    self._owners |= dict.fromkeys(submission.ids, sender)
            case End(ids):
                for request_id in ids:
                    self._owners.pop(request_id, None)
        self._starter.handle(message, self._put_accepted)

    def abort_all_of(self, sender: MessageStream) -> None:
        """Abort the requests of a process that has ended."""
        ids = [request_id for request_id, owner in self._owners.items() if owner is sender]
        self.handle(sender, End(ids, "abort"))

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            self._is_woken = False  # before the queues are read, so that nothing stays behind in them
            self.flush()
            await asyncio.sleep(_PAUSE_SECONDS)

    def flush(self) -> None:
        """Send each process what is queued for it, in one message."""
        owners = self._owners
        updates = defaultdict[MessageStream, Updates](Updates)
        for _ in range(len(self._accepted)):
            request_id = self._accepted.popleft()
            if request_id in owners:
                updates[owners[request_id]].accepted.append(request_id)
        for _ in range(len(self._outputs)):
            for output in self._outputs.popleft():
                owner = owners.get(output.request_id)
                if owner is None:  # aborted while the step ran
                    continue
                updates[owner].outputs.append(output)
                if output.finish_reason:
                    del owners[output.request_id]
        for owner, update in updates.items():
            owner.send(update)
        self._is_flushed.set()
