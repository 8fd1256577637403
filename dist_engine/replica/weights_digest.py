"""A digest of the weights' contents, for cache keys that another engine can meet on a disk or at a peer."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from dist_engine.protocol import Progress
from dist_engine.replica.link import Link

_THREADS = 8
_SHA256 = re.compile("[0-9a-f]{64}")


def weights_digest(link: Link, paths: list[Path]) -> bytes:
    """Hash every byte of the files, and no name. The ranks that start together must all call it, and share the work."""
    ranks = link.gather(link.rank, int)
    own_share = paths[ranks.index(link.rank) :: len(ranks)]
    own_digests = _file_digests(own_share, lambda: link.send(Progress("hashing the weights")))
    shares = link.gather(own_digests, list[str])
    in_order = [shares[index % len(ranks)][index // len(ranks)] for index in range(len(paths))]
    return _combine(in_order)


def digest_alone(paths: list[Path], report: Callable[[], None]) -> bytes:
    """The same digest, by one rank."""
    return _combine(_file_digests(paths, report))


def _file_digests(paths: list[Path], report: Callable[[], None]) -> list[str]:
    with ThreadPoolExecutor(_THREADS) as pool:
        hashing = [pool.submit(file_digest, path) for path in paths]
        while wait(hashing, timeout=1).not_done:
            report()
    return [future.result() for future in hashing]


def _combine(file_digests: list[str]) -> bytes:
    return hashlib.sha256("".join(file_digests).encode()).digest()


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. The hub's cache names a large file by that, so it need not be read."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name):
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
