"""A digest of the weights' contents, for cache keys that another engine can meet on a disk or at a peer."""

import hashlib
import re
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
    with ThreadPoolExecutor(_THREADS) as pool:
        hashing = [pool.submit(file_digest, path) for path in own_share]
        while wait(hashing, timeout=1).not_done:
            link.send(Progress("hashing the weights"))
    shares = link.gather([future.result() for future in hashing], list[str])
    in_order = [shares[index % len(ranks)][index // len(ranks)] for index in range(len(paths))]
    return hashlib.sha256("".join(in_order).encode()).digest()


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. The hub's cache names a large file by that, so it need not be read."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name):
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
