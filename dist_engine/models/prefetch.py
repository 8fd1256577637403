"""Reads weight files into the page cache, ahead of the loader.

The loader maps a file and touches its slices, so from cold storage it would wait for each few pages in turn, and every
rank of a host for the same ones. Here those ranks share the files out, and each reads its own in large pieces.
"""

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_THREADS = 4
_PIECE_BYTES = 32 << 20


class PrefetchShare(NamedTuple):
    """A rank's place among the ranks of its host that load the same files."""

    nth: int
    ranks: int
    window: int  # how many bytes ahead of the loader the page cache can hold. With 0, nothing is read ahead.


ALONE = PrefetchShare(nth=0, ranks=1, window=1 << 30)


class _Piece(NamedTuple):
    path: Path
    offset: int
    position: int  # in all the files, one after the other


class Prefetcher:
    def __init__(self, paths: Sequence[Path], share: PrefetchShare) -> None:
        """`paths` are in the order in which they will be loaded, and the same on all ranks of the `share`."""
        self._window = share.window
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="prefetch")
        self._positions: dict[Path, int] = {}
        self._pieces: deque[_Piece] = deque()
        position = 0
        for nth, path in enumerate(paths):
            self._positions[path] = position
            size = path.stat().st_size
            if share.window and nth % share.ranks == share.nth:
                self._pieces += (_Piece(path, offset, position + offset) for offset in range(0, size, _PIECE_BYTES))
            position += size

    def reached(self, path: Path) -> None:
        """Start reading this rank's pieces, up to a window past the start of the file that the loader is in."""
        while self._pieces and self._pieces[0].position < self._positions[path] + self._window:
            piece = self._pieces.popleft()
            self._pool.submit(_read_piece, piece.path, piece.offset)  # the loader reports a file that is unreadable

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _read_piece(path: Path, offset: int) -> None:
    """Sending a file to the null device fills the page cache, and copies nothing."""
    with path.open("rb") as file, open(os.devnull, "wb") as sink:
        os.sendfile(sink.fileno(), file.fileno(), offset, _PIECE_BYTES)
