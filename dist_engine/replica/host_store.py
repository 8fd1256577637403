"""Connects a replica to its hosts' stores: each rank to the memory, and the leader to every store."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
import torch
import zmq

from dist_engine.cache.spec import cache_groups
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ParallelRank
from dist_engine.protocol import StoreInfo
from dist_engine.replica.link import Link
from dist_engine.store.attachment import Attachment, attach
from dist_engine.store.client import StoreClient
from dist_engine.store.entries import EntryForm, Part, bytes_per_token, entry_forms, whole_forms
from dist_engine.store.messages import Attached
from dist_engine.worker.cache_memory import CacheMemory
from dist_engine.worker.store_copies import GroupShare, StoreCopier, prove_copies
from dist_engine.worker.store_memory import MappedStore


@dataclass(frozen=True)
class HostStore:
    """A rank's view of its host's store."""

    config: EngineConfig
    rank: ParallelRank
    hosts: list[list[int]]  # the replica's ranks on each of its hosts
    forms: list[EntryForm]
    attachment: Attachment
    memory: MappedStore
    cleanup: ExitStack

    @classmethod
    def open(cls, link: Link, config: EngineConfig, device: torch.device, cleanup: ExitStack) -> "HostStore":
        """Attach to the store, and prove that the device can copy to it. All ranks that start together must call it."""
        link.announce("attaching to the store")
        rank = ParallelRank.of(config, link.rank)
        ranks_by_host: dict[str, list[int]] = {}
        for other, host in link.gather((link.rank, link.address.host), tuple[int, str]):
            if other in rank.replica_ranks:
                ranks_by_host.setdefault(host, []).append(other)
        forms = entry_forms(config, ranks_by_host[link.address.host])
        attachment = attach(config, link.address, forms)
        cleanup.callback(attachment.connection.close)
        memory = MappedStore(attachment.memory_descriptor, attachment.store.memory_bytes, device)
        cleanup.callback(memory.close)
        prove_copies(forms, device)
        link.publish(f"store {link.rank}", msgspec.msgpack.encode(attachment.store))
        return cls(config, rank, list(ranks_by_host.values()), forms, attachment, memory, cleanup)

    @property
    def info(self) -> StoreInfo:
        store = self.attachment.store
        form_digest = b"".join(form.digest for form in self.forms)
        tokens = int(store.memory_bytes / bytes_per_token(self.forms))
        return StoreInfo(store.pid, store.memory_bytes, tokens, form_digest.hex())

    def connect_leader(self, link: Link) -> StoreClient:
        """As the leader. Call it before `start_copier`, which waits for it on every rank."""
        inbox, endpoint = link.sockets.open_inbox("copies")
        link.publish(f"copies {self.rank.replica}", endpoint.encode())
        stores = [msgspec.msgpack.decode(link.fetch(f"store {ranks[0]}"), type=Attached) for ranks in self.hosts]
        sockets = [link.sockets.connect_once(zmq.DEALER, store.endpoint) for store in stores]
        entry_bytes = [form.entry_bytes for form in whole_forms(self.config)]
        client = StoreClient(sockets, inbox, len(self.rank.replica_ranks), entry_bytes)
        client.peer_addresses = [store.peer_address for store in stores if store.peer_address]
        return client

    def start_copier(self, link: Link, cache: CacheMemory) -> StoreCopier:
        leader = link.sockets.connect_to(link.fetch(f"copies {self.rank.replica}").decode())
        host = next(index for index, ranks in enumerate(self.hosts) if self.rank.rank in ranks)
        shares = self._shares(self.hosts[host])
        copier = StoreCopier(
            cache, self.memory, shares, host, lambda copied: leader.send(msgspec.msgpack.encode(copied))
        )
        self.cleanup.callback(copier.close)
        watcher = threading.Thread(target=self._detach_at_end, args=(copier,), name="store watcher", daemon=True)
        watcher.start()
        self.cleanup.callback(watcher.join)
        self.cleanup.callback(self.attachment.stop_waiting)
        return copier

    def _detach_at_end(self, copier: StoreCopier) -> None:
        self.attachment.wait()
        copier.detach()

    def _shares(self, neighbours: list[int]) -> list[GroupShare]:
        config = self.config
        earlier = [ParallelRank.of(config, other) for other in neighbours if other < self.rank.rank]
        shares = []
        for form, group in zip(self.forms, cache_groups(config.model), strict=True):
            part = Part.of(config, self.rank, group)
            is_first_holder = all(Part.of(config, other, group) != part for other in earlier)
            shares.append(GroupShare(form, part, saves=is_first_holder))
        return shares
