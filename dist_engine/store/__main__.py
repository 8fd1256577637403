"""The main program of a host's store. It outlives the ranks, and ends when it loses the coordinator."""

import asyncio
import os
import socket
import sys
from contextlib import suppress

import zmq
import zmq.asyncio
from msgspec import msgpack

from dist_engine.console import start_log
from dist_engine.errors import Refusal
from dist_engine.executors.channels import RankAddress, open_socket
from dist_engine.executors.host_protocol import open_host_socket
from dist_engine.executors.network import tcp_endpoint
from dist_engine.store.attachment import MAX_MESSAGE_BYTES, is_same_user
from dist_engine.store.messages import Attach, Attached, StoreSetup
from dist_engine.store.peer.transfers import Transfers
from dist_engine.store.session import Session
from dist_engine.store.tiers import Tiers

_REPORT_SECONDS = 0.05
# A killed rank's socket can close before its GPU has stopped writing to the store.
_GPU_EXIT_SECONDS = 5.0


class Store:
    def __init__(self, setup: StoreSetup) -> None:
        self._setup = setup
        self._context = zmq.asyncio.Context()
        self._tiers = Tiers(setup)
        self._sessions: dict[str, Session] = {}
        self._refusal: str | None = None  # what each rank is told, if the store cannot serve

    async def run(self) -> None:
        """Serve until the coordinator is lost, or until either loop fails."""
        tasks = [self._tiers.spawn(job) for job in (self._await_coordinator(), self._accept_ranks(), self._report())]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
        os._exit(0)  # a thread can be stuck on the disk

    async def _await_coordinator(self) -> None:
        """Return once the coordinator's socket has closed, or its host has gone silent."""
        address = self._setup.address
        if address.keys:
            lifeline = open_host_socket(self._context, zmq.DEALER, address.coordinator, address.keys)
        else:
            lifeline = open_socket(self._context, zmq.DEALER, address.coordinator, keys=None, server=False)
        lifeline.reconnect_ivl = -1
        disconnects = zmq.asyncio.Socket(lifeline.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED))
        lifeline.connect(address.coordinator)
        await disconnects.recv_multipart()

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            changes = self._tiers.take_changes()
            for session in list(self._sessions.values()):
                await session.report(changes)

    async def _start_transfers(self) -> None:
        try:
            transfers = Transfers(self._setup, self._tiers.memory, self._context)
            await transfers.start()
        except Refusal as refusal:
            self._refusal = str(refusal)
        else:
            self._tiers.transfers = transfers

    async def _accept_ranks(self) -> None:
        if self._setup.transfer:
            await self._start_transfers()
        listener = socket.socket(fileno=self._setup.listener)
        listener.setblocking(False)
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            if is_same_user(connection):  # its name is public, and has no permissions
                self._tiers.spawn(self._follow_rank(connection))
            else:
                connection.close()

    async def _follow_rank(self, connection: socket.socket) -> None:
        """Give a rank the memory, and wait for the rank's end. A session closes with its last rank."""
        loop = asyncio.get_running_loop()
        with connection:
            first_message = await loop.sock_recv(connection, MAX_MESSAGE_BYTES)
            if not first_message:
                return
            if self._refusal:
                connection.send(self._refusal.encode())
                return
            attach = msgpack.decode(first_message, type=Attach)
            session = self._join(attach)
            memory = self._tiers.memory
            with suppress(OSError):
                attached = Attached(session.endpoint, memory.size, os.getpid(), session.peer_address)
                socket.send_fds(connection, [msgpack.encode(attached)], [memory.descriptor])
                await loop.sock_recv(connection, 1)
        if attach.address.gpu is not None:
            await asyncio.sleep(_GPU_EXIT_SECONDS)
        session.num_ranks -= 1
        if session.num_ranks == 0:
            self._sessions.pop(attach.session).close()

    def _join(self, attach: Attach) -> Session:
        if attach.session not in self._sessions:
            leader_socket = self._bind(attach.address, attach.session)
            self._sessions[attach.session] = Session(self._tiers, attach.forms, leader_socket)
        session = self._sessions[attach.session]
        session.num_ranks += 1
        return session

    def _bind(self, address: RankAddress, session: str) -> zmq.asyncio.Socket:
        endpoint = f"ipc://{address.folder}/store-{session}" if address.folder else tcp_endpoint(address.ip)
        bound = open_socket(self._context, zmq.DEALER, endpoint, address.keys, server=True)
        bound.bind(endpoint)
        assert isinstance(bound, zmq.asyncio.Socket)
        return bound


async def main() -> None:
    start_log()
    await Store(msgpack.decode(sys.stdin.buffer.read(), type=StoreSetup)).run()


if __name__ == "__main__":
    asyncio.run(main())
