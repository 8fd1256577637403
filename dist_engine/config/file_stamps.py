"""Notices that a checkpoint's files change while they are being read."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dist_engine.errors import Refusal


class _Stamp(NamedTuple):
    """What changes when a file is written or replaced. Not ctime, which a pod can set by only mounting the volume."""

    inode: int
    size: int
    modified_ns: int


@contextmanager
def unchanged(list_files: Callable[[], list[Path]]) -> Iterator[None]:
    """Raises `Refusal` after the block if any of the files was written, replaced, added or removed during it."""
    before = _stamps(list_files())
    yield
    after = _stamps(list_files())
    changed = [path for path in before | after if before.get(path) != after.get(path)]
    if changed:
        raise Refusal(
            f"{changed[0]} changed while the model was loading, so the model could be a mix of two.",
            "Start again once the files are complete. Save new weights into a new folder.",
        )


def _stamps(paths: list[Path]) -> dict[Path, _Stamp]:
    stamps = {}
    for path in paths:
        with path.open("rb") as file:  # NFS asks its server when a file is opened, and answers `stat` from a cache
            status = os.fstat(file.fileno())
        stamps[path] = _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
    return stamps
