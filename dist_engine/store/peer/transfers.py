"""Sets up a store's part in prefill and decode on separate servers, as its `kv_role` asks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import zmq.asyncio

from dist_engine.executors.host_protocol import cluster_keys
from dist_engine.store.memory import StoreMemory
from dist_engine.store.messages import StoreSetup
from dist_engine.store.peer.lender import Lender
from dist_engine.store.peer.nixl_messages import Setup
from dist_engine.store.peer.nixl_process import NixlProcess
from dist_engine.store.peer.side_channels import SideChannels
from dist_engine.store.peer.source import Fetcher
from dist_engine.store.peer.staging import Staging

_THREADS = 4


class Transfers:
    """`lender` is there on a server that prefills, and `fetcher` on one that decodes."""

    def __init__(self, setup: StoreSetup, memory: StoreMemory, context: zmq.asyncio.Context) -> None:
        config = setup.transfer
        assert config
        keys = cluster_keys()
        threads = ThreadPoolExecutor(_THREADS, "transfers")
        staging = Staging(setup.largest_entry_bytes) if config.fetches else None
        nixl_setup = Setup(
            backends=list(config.backends),
            lent_descriptor=memory.descriptor if config.lends else None,
            staging_descriptor=staging.descriptor if staging else None,
        )
        self._nixl = NixlProcess(nixl_setup)
        self.lender = Lender(context, setup.side_channel, keys, self._nixl, threads) if config.lends else None
        self.fetcher = Fetcher(SideChannels(context, keys), self._nixl, staging, threads) if staging else None

    async def start(self) -> None:
        """Return once peers can be served. Raises `Refusal` if NIXL does not work on this host."""
        await self._nixl.start()
        if self.lender:
            self._serving = asyncio.create_task(self.lender.serve())
