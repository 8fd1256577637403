"""A store's dealings with one start of one replica: it answers the leader, and holds what that has asked for."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import zmq
import zmq.asyncio
from msgspec import msgpack

from dist_engine.config.store import Tier
from dist_engine.console import log
from dist_engine.store.entries import EntryForm, longest_hit, needed_pages
from dist_engine.store.memory import Held
from dist_engine.store.messages import (
    NO_OFFSET,
    Changed,
    Clear,
    Commit,
    Filling,
    Finished,
    Flush,
    Locate,
    Located,
    Pin,
    Pinned,
    Release,
    Reserve,
    Reserved,
    Subscribe,
    ToLeader,
    ToStore,
    Usage,
)
from dist_engine.store.peer.source import PeerSource
from dist_engine.store.sources import Source
from dist_engine.store.tiers import Tiers, hit_in_memory


class _Reservation(NamedTuple):
    held: list[Held]  # by cache group
    replaced: list[list[bytes]]
    num_clears: int  # of the memory, when it was made


class Session:
    def __init__(self, tiers: Tiers, forms: list[EntryForm], socket: zmq.asyncio.Socket) -> None:
        self._tiers = tiers
        self._tables = [tiers.memory.table(form) for form in forms]
        self._socket = socket
        self.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._lender = tiers.transfers.lender if tiers.transfers else None
        self._fetcher = tiers.transfers.fetcher if tiers.transfers else None
        self.peer_address = str(self._lender.offer(self._tables)) if self._lender else None
        self.num_ranks = 0  # that are attached
        self._pins: dict[int, list[Held]] = {}  # it is empty while a lower tier is being read
        self._reservations: dict[int, _Reservation] = {}
        self._failures: Counter[Tier] = Counter()
        self._is_subscribed = False
        self._sent_usage: Usage | None = None
        self._task = tiers.spawn(self._serve())

    def close(self) -> None:
        """Release all that it holds. No rank of its replica may still be copying."""
        self._task.cancel()
        self._socket.close()
        for number in [*self._pins, *self._reservations]:
            self._release(number)

    async def report(self, changes: list[tuple[bytes, Changed]]) -> None:
        num_loans = self._lender.num_loans if self._lender else 0
        usage = Usage(self._tiers.usage, dict(self._failures), len(self._pins) + len(self._reservations) + num_loans)
        if usage != self._sent_usage and await self._send(usage):
            self._sent_usage = usage
        if self._is_subscribed:
            for digest, change in changes:
                if any(table.digest == digest for table in self._tables):
                    await self._send(change)

    async def _send(self, message: ToLeader) -> bool:
        """Returns whether a leader is connected."""
        with suppress(zmq.ZMQError):
            await self._socket.send(msgpack.encode(message), zmq.DONTWAIT)
            return True
        return False

    async def _serve(self) -> None:
        decoder = msgpack.Decoder(ToStore)
        while True:
            match decoder.decode(await self._socket.recv()):
                case Pin() as pin:
                    await self._on_pin(pin)
                case Reserve() as reserve:
                    await self._send(self._reserve(reserve))
                case Commit(number):
                    self._commit(number)
                    await self._send(Finished(number))
                case Release(number):
                    self._release(number)
                case Clear(number):
                    self._tiers.clear()
                    await self._send(Finished(number))
                case Flush(number):
                    self._tiers.spawn(self._flush(number))
                case Locate() as locate:
                    await self._send(self._locate(locate))
                case Subscribe():
                    self._is_subscribed = True

    def _locate(self, locate: Locate) -> Located:
        tiers: dict[Tier, list[bytes]] = {"cpu": [table.has(locate.keys).tobytes() for table in self._tables]}
        disk = self._tiers.disk
        if disk:
            tiers["disk"] = [disk.contains(table, locate.keys).tobytes() for table in self._tables]
        return Located(locate.number, tiers)

    # Hits.

    async def _on_pin(self, pin: Pin) -> None:
        """Answer at once, unless a lower tier can lengthen the hit."""
        self._pins[pin.number] = []
        hit = hit_in_memory(self._tables, pin.keys)
        sources = self._sources(pin, hit)
        if sources:
            self._tiers.spawn(self._fill_and_pin(pin, hit, sources))
        else:
            await self._send(self._pin(pin, hit, reach={"cpu": hit}))

    def _sources(self, pin: Pin, hit: int) -> list[Source]:
        disk = self._tiers.disk
        sources: list[Source] = []
        if pin.peer and self._fetcher and hit < len(pin.keys):  # first, since it has the whole prompt in memory
            sources.append(PeerSource(self._fetcher, pin.peer))
        if disk and self._tiers.disk_may_add(self._tables, pin.keys, hit):
            sources.append(disk)
        return sources

    async def _fill_and_pin(self, pin: Pin, hit: int, sources: list[Source]) -> None:
        reach: dict[Tier, int] = {"cpu": hit}
        for source in sources:
            if hit == len(pin.keys):
                break
            seconds = source.allowed_seconds(len(pin.keys) - hit)
            await self._send(Filling(pin.number, seconds))
            has_succeeded = await self._tiers.fill(source, self._tables, pin.keys, hit, seconds)
            hit = hit_in_memory(self._tables, pin.keys)
            if has_succeeded and hit < source.due_hit:
                log.warning("The store got %d of %d pages from its %s tier.", hit, source.due_hit, source.tier)
            if not has_succeeded or hit < source.due_hit:
                self._failures[source.tier] += 1
            reach[source.tier] = hit
        if pin.number in self._pins:  # or it was released meanwhile
            await self._send(self._pin(pin, hit, reach))

    def _pin(self, pin: Pin, hit: int, reach: dict[Tier, int]) -> Pinned:
        held = [table.pin(pin.keys[needed_pages(table.form, hit).start : hit]) for table in self._tables]
        self._pins[pin.number] = held
        if self._tiers.disk:
            for entries in held:
                self._tiers.disk.touch(entries)
        offsets = [entries.offsets.tobytes() for entries in held]
        return Pinned(pin.number, hit, self._longest_match(pin.keys, hit), offsets, reach)

    def _longest_match(self, keys: list[bytes], hit: int) -> int:
        growing = [table for table in self._tables if table.form.retention.grows]
        if len(growing) in (0, len(self._tables)):
            return hit
        return longest_hit([table.form for table in growing], [table.has(keys) for table in growing])

    # New entries.

    def _reserve(self, reserve: Reserve) -> Reserved:
        held = []
        offsets = []
        for table, keys in zip(self._tables, reserve.keys, strict=True):
            lacking = np.flatnonzero(~table.has(keys))
            entries = table.reserve([keys[index] for index in lacking.tolist()])
            its_offsets = np.full(len(keys), NO_OFFSET, dtype=np.int64)
            its_offsets[lacking[: len(entries.keys)]] = entries.offsets
            held.append(entries)
            offsets.append(its_offsets.tobytes())
        self._reservations[reserve.number] = _Reservation(held, reserve.replaced, self._tiers.memory.num_clears)
        return Reserved(reserve.number, offsets)

    def _commit(self, number: int) -> None:
        reservation = self._reservations[number]
        disk = self._tiers.disk
        if reservation.num_clears == self._tiers.memory.num_clears:
            for entries, replaced in zip(reservation.held, reservation.replaced, strict=True):
                entries.publish()
                entries.table.drop(replaced)
                if disk:
                    disk.drop(entries.table, replaced)
                    disk.write_later(entries)
        self._release(number)

    def _release(self, number: int) -> None:
        held = self._reservations.pop(number).held if number in self._reservations else self._pins.pop(number, [])
        for entries in held:
            entries.release()

    async def _flush(self, number: int) -> None:
        if self._tiers.disk:
            await self._tiers.disk.is_idle.wait()
        await self._send(Finished(number))
