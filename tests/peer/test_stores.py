"""Stores that lend to and fetch from each other, in one process. A plain copy stands in for NIXL."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
import zmq
import zmq.asyncio

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.store.entries import entry_forms, whole_forms
from dist_engine.store.memory import StoreMemory, slab_bytes_for
from dist_engine.store.peer import lender, side_channels, source
from dist_engine.store.peer.lender import Lender
from dist_engine.store.peer.messages import Borrow, Lent, ShardAddress
from dist_engine.store.peer.nixl_messages import Started
from dist_engine.store.peer.nixl_process import TransferFailed
from dist_engine.store.peer.side_channels import SideChannels
from dist_engine.store.peer.source import Fetcher, PeerSource
from dist_engine.store.peer.staging import Staging
from dist_engine.store.sources import fill
from dist_engine.store.tiers import hit_in_memory
from tests.support.engines import LONG_NAMES

KEYS = [bytes([page]) * 32 for page in range(6)]
CURVE_KEYS = zmq.curve_keypair()
# Each layout, and its ranks on each host.
ONE_HOST = ({}, [[0]])
SPREADS = [
    ONE_HOST,
    ({"tp": 2}, [[0], [1]]),
    ({"tp": 4, "dcp": 4, "interleave": 4}, [[0, 1, 2], [3]]),
    ({"tp": 3, "dcp": 3, "interleave": 16}, [[0], [1], [2]]),
    ({"tp": 2, "pp": 2}, [[0], [1, 2], [3]]),
]


class Host:
    """A store's memory, with one replica's tables."""

    def __init__(self, config, ranks):
        self.whole_forms = whole_forms(config)
        slab_bytes = slab_bytes_for(self.whole_forms, is_whole=False)
        self.memory = StoreMemory(32 * slab_bytes, slab_bytes)
        self.tables = [self.memory.table(form) for form in entry_forms(config, ranks)]
        self.started = Started(b"%d" % id(self), base_address=0)

    def rows(self, held):
        """Yield each row that the host's ranks hold, with bytes that name its place in the whole cache."""
        form = held.table.form
        entries = zip(map(KEYS.index, held.keys), held.views, strict=True)
        for (page, entry), part in itertools.product(entries, form.parts):
            places = itertools.product(range(*part.layers), range(*part.heads), range(form.num_tokens))
            for layer, head, token in places:
                last_position = page * 16 + (token + 1) * min(form.tokens_per_entry, 16) - 1
                if last_position // part.tokens.interleave % part.tokens.dcp != part.dcp_rank:
                    continue
                row = (
                    (layer - form.layers.start) * form.heads.size + head - form.heads.start
                ) * form.num_tokens + token
                for tensor, size in enumerate(form.row_bytes):
                    name = bytes([1 + form.group, page, tensor, layer, head, token])
                    yield entry[form.tensor_starts[tensor] + row * size :][:size], (name * size)[:size]

    def compute(self):
        for table in self.tables:
            held = table.reserve(KEYS)
            for row, content in self.rows(held):
                row[:] = content
            held.publish()
            held.release()

    def assert_sound(self):
        for table in self.tables:
            held = table.pin(KEYS)
            assert all(row == content for row, content in self.rows(held))
            held.release()


def hosts_of(model, spread):
    layout, ranks_by_host = spread
    values = {LONG_NAMES[name]: value for name, value in layout.items()}
    config = resolve(Settings.of({"model": str(model.path), "dtype": "float32", **values}), "cpu")
    return [Host(config, ranks) for ranks in ranks_by_host]


class Network:
    """The side channels are real, on loopback."""

    def __init__(self, prefill_hosts, context, threads):
        self._memories = {host.started.metadata: host.memory.view for host in prefill_hosts}
        self._staging = Staging(0)
        self.lenders = [Lender(context, "tcp://127.0.0.1:0", CURVE_KEYS, host, threads) for host in prefill_hosts]
        self.stores = [str(lender.offer(host.tables)) for lender, host in zip(self.lenders, prefill_hosts, strict=True)]
        self.channels = SideChannels(context, CURVE_KEYS)
        self.fetcher = Fetcher(self.channels, self, self._staging, threads)
        self.after_read = lambda arrived: None

    async def read(self, metadata, addresses, piece_bytes, staging_offset):
        arrived = self._staging.entries(staging_offset, piece_bytes, len(addresses))
        for piece, address in zip(arrived, addresses, strict=True):
            piece[:] = self._memories[metadata][address : address + piece_bytes]
        self.after_read(arrived)

    async def fetch(self, host, stores=None):
        """Whether the fill succeeded, the hit that it left, and the one that it should have."""
        peer = PeerSource(self.fetcher, stores or self.stores)
        has_succeeded = await fill(host.memory, peer, host.tables, KEYS)
        host.assert_sound()
        return has_succeeded, hit_in_memory(host.tables, KEYS), peer.due_hit

    async def await_no_loans(self):
        async with asyncio.timeout(2):
            while any(lender.num_loans for lender in self.lenders):
                await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(prefill_hosts):
    context = zmq.asyncio.Context()
    for host in prefill_hosts:
        host.compute()
    with ThreadPoolExecutor(2) as threads:
        network = Network(prefill_hosts, context, threads)
        tasks = [asyncio.create_task(lender.serve()) for lender in network.lenders]
        try:
            yield network
            await network.await_no_loans()
        finally:
            for task in tasks:
                task.cancel()
            for store in network.stores:
                network.channels.to(ShardAddress.parse(store).endpoint).close("the test is over")
            context.destroy()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "_MAX_BATCH_ENTRIES", 2)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v32", "deepseek_v4", "qwen3_5"])
def test_each_host_gets_its_rows_from_hosts_that_hold_other_layers_heads_and_tokens(tiny, family):
    async def run(prefill):
        async with serving(hosts_of(tiny(family), prefill)) as network:
            for decode in SPREADS:
                for host in hosts_of(tiny(family), decode):
                    assert await network.fetch(host) == (True, 6, 6), (prefill, decode)

    for prefill in SPREADS:
        asyncio.run(run(prefill))


def test_a_damaged_entry_is_never_hit(tiny):
    def damage_page_3(arrived):
        for entry in arrived:
            if entry[1] == 3:
                entry[-1] ^= 1

    async def run():
        async with serving(hosts_of(tiny(), ONE_HOST)) as network:
            (host,) = hosts_of(tiny(), ONE_HOST)
            network.after_read = damage_page_3
            has_succeeded, hit, _ = await network.fetch(host)
            assert not has_succeeded and hit <= 3
            network.after_read = lambda arrived: None
            assert await network.fetch(host) == (True, 6, 6)

    asyncio.run(run())


def test_a_peer_that_lacks_pages_a_host_or_the_model_gives_what_it_has(tiny):
    async def run():
        prefill = hosts_of(tiny(), SPREADS[1])
        async with serving(prefill) as network:
            (host,) = hosts_of(tiny(), ONE_HOST)
            (other_model,) = hosts_of(tiny("qwen3"), ONE_HOST)
            assert await network.fetch(other_model) == (False, 0, 0)
            assert await network.fetch(host, network.stores[:1]) == (False, 0, 0)
            assert await network.fetch(host, [store + "0" for store in network.stores]) == (False, 0, 0)
            prefill[1].tables[0].drop([KEYS[4]])
            assert await network.fetch(host) == (True, 4, 6)

    asyncio.run(run())


def test_a_loan_pins_its_entries_until_it_expires(tiny, monkeypatch):
    monkeypatch.setattr(lender, "LOAN_SECONDS", 0.5)

    async def run():
        (host,) = hosts_of(tiny(), ONE_HOST)
        (table,) = host.tables

        def evict_what_can_be():
            table.reserve([b"%d" % number for number in range(10_000)]).release()
            return table.has(KEYS[:2]).tolist()

        async with serving([host]) as network:
            endpoint, shard = ShardAddress.parse(network.stores[0])
            await network.channels.to(endpoint).ask(Borrow(shard, 0, KEYS[:2]), Lent)
            assert evict_what_can_be() == [True, True]
            await network.await_no_loans()
            assert evict_what_can_be() == [False, False]

    asyncio.run(run())


def test_a_peer_with_another_secret_is_told_nothing(tiny, monkeypatch):
    monkeypatch.setattr(side_channels, "ANSWER_SECONDS", 60)  # so that only the broken handshake ends the wait

    async def run():
        async with serving(hosts_of(tiny(), ONE_HOST)) as network, asyncio.timeout(10):
            endpoint, shard = ShardAddress.parse(network.stores[0])
            stranger = SideChannels(zmq.asyncio.Context.instance(), zmq.curve_keypair())
            with pytest.raises(TransferFailed, match="connection failed"):
                await stranger.to(endpoint).ask(Borrow(shard, 0, KEYS), Lent)

    asyncio.run(run())
