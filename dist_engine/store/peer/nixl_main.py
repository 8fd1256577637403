"""The program of a store's NIXL process. Its argument is the descriptor of its socket to the store."""

import mmap
import os
import queue
import socket
import sys
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from msgspec import json

from dist_engine.child_process import end_with_parent
from dist_engine.errors import quote
from dist_engine.store.peer.nixl_messages import Finished, NotStarted, Read, Setup, Started, as_line

_POLL_SECONDS = 0.0002
# NIXL's progress thread wakes for each event, and otherwise after this long. With its default of 0, it spins.
_IDLE_MICROSECONDS = 100_000
_MAX_PEERS = 256  # a peer that restarts is a new one, and the old one is never heard of again


@dataclass
class _Transfer:
    read: Read
    handle: Any
    deadline: float


class Agent:
    """A NIXL agent, with the reads that it has under way."""

    def __init__(self, setup: Setup) -> None:
        import nixl

        config = nixl.nixl_agent_config(backends=setup.backends, prog_thread_delay_us=_IDLE_MICROSECONDS)
        self._nixl = nixl.nixl_agent(os.urandom(16).hex(), config)
        missing = [name for name in setup.backends if name not in self._nixl.backends]
        if missing:
            raise LookupError(f"NIXL has no backend {missing[0]}. It has: {', '.join(self._nixl.get_plugin_list())}")
        self._mappings: list[np.ndarray] = []
        base_address = self._register(setup.lent_descriptor)
        self.started = Started(self._nixl.get_agent_metadata(), base_address)
        self._staging_address = self._register(setup.staging_descriptor)
        self._peers: OrderedDict[bytes, str] = OrderedDict()  # their names by their metadata, the latest used last
        self._transfers: list[_Transfer] = []
        self._finished: list[Finished] = []

    def _register(self, descriptor: int | None) -> int:
        """Map a memory file, and register it with NIXL. Returns its address."""
        if descriptor is None:
            return 0
        mapping = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        self._mappings.append(mapping)
        self._nixl.register_memory([(mapping.ctypes.data, mapping.size, 0, "")], "DRAM")
        return mapping.ctypes.data

    @property
    def is_busy(self) -> bool:
        return bool(self._transfers)

    def begin(self, read: Read) -> None:
        deadline = time.monotonic() + read.timeout
        first = self._staging_address + read.staging_offset
        staging_addresses = [first + index * read.piece_bytes for index in range(len(read.addresses))]
        try:
            peer = self._name_of(read.metadata)
            local = self._descriptors(staging_addresses, read.piece_bytes)
            remote = self._descriptors(read.addresses, read.piece_bytes)
            handle = self._nixl.initialize_xfer("READ", local, remote, peer)
            self._nixl.transfer(handle)
        except Exception as error:  # NIXL's errors have no base class of their own
            self._finished.append(Finished(read.read_id, quote(error)))
            self._drop_peer(read.metadata, quote(error))
        else:
            self._transfers.append(_Transfer(read, handle, deadline))

    def _descriptors(self, addresses: list[int], piece_bytes: int) -> Any:
        return self._nixl.get_xfer_descs([(address, piece_bytes, 0) for address in addresses], "DRAM")

    def _name_of(self, metadata: bytes) -> str:
        """The name of a peer's agent, which is loaded at its first use."""
        if metadata not in self._peers:
            if len(self._peers) == _MAX_PEERS:
                self._drop_peer(next(iter(self._peers)), "there are too many peers")
            self._peers[metadata] = self._nixl.add_remote_agent(metadata)
        self._peers.move_to_end(metadata)
        return self._peers[metadata]

    def poll(self) -> list[Finished]:
        """Advance the reads, and return those that have ended."""
        failures: dict[bytes, str] = {}  # by the peer's metadata
        for transfer in list(self._transfers):
            try:
                if self._is_done(transfer):
                    self._end(transfer)
            except Exception as error:
                failures[transfer.read.metadata] = quote(error)
        for metadata, reason in failures.items():
            self._drop_peer(metadata, reason)
        finished = self._finished
        self._finished = []
        return finished

    def _is_done(self, transfer: _Transfer) -> bool:
        state = self._nixl.check_xfer_state(transfer.handle)
        if state == "ERR":
            raise ConnectionError("the read failed")
        if state == "PROC" and time.monotonic() > transfer.deadline:
            raise TimeoutError(f"the read did not end within {transfer.read.timeout:g} s")
        return state == "DONE"

    def _end(self, transfer: _Transfer, error: str | None = None) -> None:
        self._transfers.remove(transfer)
        self._finished.append(Finished(transfer.read.read_id, error))
        transfer.handle.release()

    def _drop_peer(self, metadata: bytes, reason: str) -> None:
        """Fail a peer's reads and forget it. NIXL does not reconnect, so the next read must load the peer again."""
        for transfer in list(self._transfers):
            if transfer.read.metadata == metadata:
                self._end(transfer, reason)
        name = self._peers.pop(metadata, None)
        if name is not None:
            self._nixl.remove_remote_agent(name)


def _receive(lines: BinaryIO, reads: "queue.SimpleQueue[Read]") -> None:
    """Queue the store's reads, and end the process when the store closes the socket."""
    try:
        for line in lines:
            reads.put(json.decode(line, type=Read))
    finally:
        os._exit(0)


def _serve(agent: Agent, reads: "queue.SimpleQueue[Read]", store: socket.socket) -> None:
    while True:
        try:
            read = reads.get(timeout=_POLL_SECONDS if agent.is_busy else None)
        except queue.Empty:
            pass
        else:
            agent.begin(read)
        for finished in agent.poll():
            store.sendall(as_line(finished))


def main() -> None:
    end_with_parent(os.getppid())  # even if a call into NIXL never returns
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    # Or connecting to a host that has vanished would hold up the reads from all others.
    os.environ.setdefault("UCX_TCP_CONN_NB", "y")
    store = socket.socket(fileno=int(sys.argv[1]))
    lines = store.makefile("rb")
    setup = json.decode(lines.readline(), type=Setup)
    reads: queue.SimpleQueue[Read] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(lines, reads), daemon=True).start()
    try:
        agent = Agent(setup)
    except Exception as error:
        store.sendall(as_line(NotStarted(quote(error))))
        return
    store.sendall(as_line(agent.started))
    _serve(agent, reads, store)


if __name__ == "__main__":
    main()
