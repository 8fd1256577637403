"""The prefill server's end of the side channel: it tells peers what the store has, and pins what they read."""

import asyncio
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio
from msgspec import msgpack

from dist_engine.config.transfer import SIDE_CHANNEL_HOST, SIDE_CHANNEL_PORT
from dist_engine.errors import Refusal
from dist_engine.executors.channels import Keys
from dist_engine.executors.host_protocol import open_host_socket
from dist_engine.store.memory import Held, Table
from dist_engine.store.peer.messages import (
    Answer,
    Borrow,
    Declined,
    Find,
    Found,
    GiveBack,
    Lent,
    Question,
    ShardAddress,
)
from dist_engine.store.peer.nixl_process import NixlProcess
from dist_engine.store.sources import checksum

# A peer may die with a loan. One that outlasts its loan can read other bytes, which then fail their checksums.
LOAN_SECONDS = 10.0


class Lender:
    """Listens at `endpoint` for peers that have the cluster's `keys`. `threads` compute the checksums."""

    def __init__(
        self, context: zmq.asyncio.Context, endpoint: str, keys: Keys, nixl: NixlProcess, threads: Executor
    ) -> None:
        self._nixl = nixl
        self._threads = threads
        self._shards: dict[str, list[Table]] = {}  # by name
        self._loans: dict[int, Held] = {}
        self._loan_numbers = itertools.count()
        self._socket = _listen(context, endpoint, keys)

    @property
    def num_loans(self) -> int:
        return len(self._loans)

    def offer(self, tables: Sequence[Table]) -> ShardAddress:
        """Let peers read a replica's tables. Replicas with the same tables get the same address."""
        known = (name for name, offered in self._shards.items() if offered == list(tables))
        name = next(known, os.urandom(8).hex())
        self._shards[name] = list(tables)
        return ShardAddress(self._socket.getsockopt_string(zmq.LAST_ENDPOINT), name)

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as answers:
            while True:
                peer, *_, data = await self._socket.recv_multipart()
                with suppress(msgspec.DecodeError):  # from another version, whose question then times out
                    answers.create_task(self._answer(peer, msgpack.decode(data, type=Question)))

    async def _answer(self, peer: bytes, question: Question) -> None:
        asked = question.content
        if isinstance(asked, GiveBack):
            self._end_loan(asked.loan)
            return
        tables = self._shards.get(asked.shard)
        content: Found | Lent | Declined
        if tables is None:
            content = Declined("it has restarted since it computed the prompt")
        elif isinstance(asked, Find):
            content = Found([table.form for table in tables], [table.has(asked.keys).tobytes() for table in tables])
        else:
            content = await self._lend(tables, asked)
        await self._socket.send_multipart([peer, msgpack.encode(Answer(question.number, content))])

    async def _lend(self, tables: list[Table], borrow: Borrow) -> Lent | Declined:
        agent = self._nixl.started
        if agent is None:
            return Declined("its NIXL process is starting")
        if borrow.group not in range(len(tables)) or not tables[borrow.group].has(borrow.keys).all():
            return Declined("it no longer has the prompt's pages")
        held = tables[borrow.group].pin(borrow.keys)
        loan = next(self._loan_numbers)
        self._loans[loan] = held
        loop = asyncio.get_running_loop()
        loop.call_later(LOAN_SECONDS, self._end_loan, loan)
        checksums = await loop.run_in_executor(self._threads, _checksums, held)
        if loan not in self._loans:  # other entries may have taken the blocks, and the checksums would vouch for them
            return Declined("it is overloaded")
        return Lent(loan, agent, held.offsets.tolist(), checksums)

    def _end_loan(self, loan: int) -> None:
        held = self._loans.pop(loan, None)
        if held is not None:
            held.release()


def _checksums(held: Held) -> list[bytes]:
    return [checksum(held.table.digest, key, entry) for key, entry in zip(held.keys, held.views, strict=True)]


def _listen(context: zmq.asyncio.Context, endpoint: str, keys: Keys) -> zmq.asyncio.Socket:
    socket = open_host_socket(context, zmq.ROUTER, endpoint, keys)
    assert isinstance(socket, zmq.asyncio.Socket)
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        socket.close()
        raise Refusal(
            f"NixlConnector's side channel cannot listen at {endpoint}: {zmq.strerror(error.errno or 0)}.",
            f"Set {SIDE_CHANNEL_HOST} to an address of this host, and {SIDE_CHANNEL_PORT} to a free port.",
        ) from None
    return socket
