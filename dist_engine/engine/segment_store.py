"""A bounded cache of bytes, in memory that the front process can share with its helper processes.

    index   | bucket 0: 8 entries | bucket 1 | ...        an entry is a key's tag, and its record's position and size
    ring    | checksum, value | checksum, value | ...     new records overwrite the oldest

A helper can be stopped or killed at any moment, so there is no lock, and writers can overwrite each other. A record's
checksum is the SHA-256 of its key and its value. So whatever is torn, stale or another key's reads as a miss.
"""

import hashlib
import mmap
import os
import struct
from typing import Any

RING_BYTES = 128 << 20
_RING_BYTES_PER_BUCKET = 8 << 10  # about two records, so that a bucket is seldom full
_ENTRIES_PER_BUCKET = 8
_CHECKSUM_BYTES = 32
# A position counts all the bytes that were ever written before a record. The memory starts with the next one.
_POSITION = struct.Struct("Q")
_ENTRY = struct.Struct("QQQ")
_BUCKET_BYTES = _ENTRIES_PER_BUCKET * _ENTRY.size
_BUCKET_AND_TAG = struct.Struct("QQ")


class SegmentStore:
    """Maps keys, which are hash digests, to values. Memory is taken only as it is written. Thread-safe.

    A pickled copy starts empty, until it is attached to shared memory.
    """

    def __init__(self, ring_bytes: int = RING_BYTES) -> None:
        self._ring_bytes = ring_bytes
        self._num_buckets = max(ring_bytes // _RING_BYTES_PER_BUCKET, 1)
        self._ring_start = _POSITION.size + self._num_buckets * _BUCKET_BYTES
        self._memory = mmap.mmap(-1, self._ring_start + ring_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return SegmentStore, (self._ring_bytes,)

    def share(self) -> int | None:
        """Start again in memory that other processes can `attach`. Returns its descriptor, for the caller to close.

        Returns None under a `ulimit -f` that forbids so large a file. Each process then keeps its own store.
        """
        descriptor = os.memfd_create("dist-engine-segments")
        try:
            os.ftruncate(descriptor, len(self._memory))
        except OSError:
            os.close(descriptor)
            return None
        self.attach(descriptor)
        return descriptor

    def attach(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, len(self._memory))

    def get(self, key: bytes) -> bytes | None:
        bucket, tag = self._locate(key)
        for entry_tag, position, size in self._entries(bucket):
            if entry_tag == tag:
                return self._read(key, position, size)
        return None

    def put(self, key: bytes, value: bytes) -> None:
        """Store a value, unless it would take more than an eighth of the ring."""
        record = _checksum(key, value) + value
        if len(record) > self._ring_bytes // 8:
            return
        position = self._reserve(len(record))
        start = self._ring_start + position % self._ring_bytes
        self._memory[start : start + len(record)] = record

        bucket, tag = self._locate(key)
        tags, positions, _ = zip(*self._entries(bucket), strict=True)
        replaced = tags.index(tag) if tag in tags else positions.index(min(positions))
        _ENTRY.pack_into(self._memory, bucket + replaced * _ENTRY.size, tag, position, len(record))

    def _locate(self, key: bytes) -> tuple[int, int]:
        """The offset of a key's bucket, and the key's tag."""
        number, tag = _BUCKET_AND_TAG.unpack_from(key)
        return _POSITION.size + number % self._num_buckets * _BUCKET_BYTES, tag

    def _entries(self, bucket: int) -> list[tuple[int, int, int]]:
        return list(_ENTRY.iter_unpack(self._memory[bucket : bucket + _BUCKET_BYTES]))

    def _read(self, key: bytes, position: int, size: int) -> bytes | None:
        start = self._ring_start + position % self._ring_bytes
        checksum = self._memory[start : start + _CHECKSUM_BYTES]
        value = self._memory[start + _CHECKSUM_BYTES : start + size]
        if checksum != _checksum(key, value):
            return None
        if self._next_position() - position > self._ring_bytes // 2:  # so that what is in use is not overwritten
            self.put(key, value)
        return value

    def _next_position(self) -> int:
        (position,) = _POSITION.unpack_from(self._memory)
        return position or self._ring_bytes  # an entry that was never written has position 0, and so is the oldest

    def _reserve(self, size: int) -> int:
        """Return the position for a new record. One that would pass the ring's end starts at its beginning."""
        position = self._next_position()
        room = self._ring_bytes - position % self._ring_bytes
        if size > room:
            position += room
        self._memory[: _POSITION.size] = _POSITION.pack(position + size)  # `pack_into` would first write zeros
        return position


def _checksum(key: bytes, value: bytes) -> bytes:
    return hashlib.sha256(key + value).digest()
