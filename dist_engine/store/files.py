"""The disk tier's files. Each holds one entry, and every function here blocks.

    ROOT/dist-engine/3f/<form's digest><key>        | checksum | entry |

The names are in hexadecimal, and the folder is the key's first byte. A file is written in place, since its checksum
shows whether it is whole.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dist_engine.errors import Refusal, quote
from dist_engine.parallel.layout import ceil_div
from dist_engine.store.sources import CHECKSUM_BYTES, checksum

_FILE_NAME = re.compile("[0-9a-f]{80}")
_DIGEST_BYTES = 8
_DISK_BLOCK_BYTES = 4096


class FileName(NamedTuple):
    form_digest: bytes
    key: bytes


def bytes_on_disk(entry_bytes: int) -> int:
    return ceil_div(CHECKSUM_BYTES + entry_bytes, _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


class EntryFiles:
    def __init__(self, root: str) -> None:
        self.folder = Path(root, "dist-engine")

    def prepare(self) -> None:
        """Make the folder, for its owner alone, or refuse. A cache reveals its prompts, and decides replies."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.folder.stat().st_uid != os.geteuid():
                raise PermissionError("it belongs to another user")
            self.folder.chmod(0o700)
        except OSError as error:
            raise Refusal(
                f"The store's disk tier cannot use {self.folder}: {quote(error)}.",
                "Give root_dir in --kv-transfer-config a folder that this user can write to.",
            ) from None

    def _path(self, name: FileName) -> Path:
        return self.folder / name.key[:1].hex() / (name.form_digest + name.key).hex()

    def scan(self) -> dict[FileName, int]:
        """Return the bytes that each file takes, the least recently used first. Other files are left alone."""
        found = []
        for path in self.folder.glob("??/*"):
            if _FILE_NAME.fullmatch(path.name):
                with suppress(OSError):
                    status = path.stat()
                    found.append((status.st_mtime_ns, bytes.fromhex(path.name), status.st_size - CHECKSUM_BYTES))
        found.sort()
        return {FileName(name[:_DIGEST_BYTES], name[_DIGEST_BYTES:]): bytes_on_disk(size) for _, name, size in found}

    def write(self, name: FileName, entry: memoryview) -> bool:
        """Returns whether it was written."""
        path = self._path(name)
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)  # either folder can have been deleted
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with open(path, "wb", opener=_open_privately) as file:
                file.write(checksum(*name, entry))
                file.write(entry)
        except OSError:
            self.delete([name])
            return False
        return True

    def read(self, name: FileName, entry: memoryview) -> bool:
        """Read a file into `entry`. Returns whether it was sound."""
        try:
            with open(self._path(name), "rb") as file:
                expected = file.read(CHECKSUM_BYTES)
                file.readinto(entry)
                os.utime(file.fileno())  # so that the order of use survives a restart
        except OSError:
            return False
        return checksum(*name, entry) == expected

    def delete(self, names: list[FileName]) -> None:
        for name in names:
            with suppress(OSError):
                self._path(name).unlink()


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
