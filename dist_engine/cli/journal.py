"""Keeps results on disk while they wait for their turn in the output of `generate`.

A file can only shrink from its end. So results move between files from the last to the first, a few at a time, and the
source is cut once they are safe in their new place:

    OUTPUT          [ in place | to move <-- ] --+     on --resume
    OUTPUT.draft    [ to move            <-- ] --+     the former journal, when it is compacted
    OUTPUT.partial  [ waiting            --> ] <-+

At every moment each result is whole in some file, and only a small share is in two.
"""

import os
from pathlib import Path

from dist_engine.cli.results import EarlierResults, SavedResult, SideFiles

_MOVE_STEPS = 32  # a file moves in this many parts
_MIN_MOVE_BYTES = 4096
_GARBAGE_SHARE = 1 / 8  # of all results' bytes, the most that may stay in the journal once they are in the output
_MIN_GARBAGE_BYTES = 16384


def write_all(file: int, data: bytes) -> None:
    """Write with no buffer, so that a result outlives the process, and a failed write is not tried again at exit."""
    rest = memoryview(data)
    while rest:
        written = os.write(file, rest)
        rest = rest[written:]


class _SideFile:
    """Lines appended to a file, which is made at the first of them."""

    def __init__(self, path: Path, mode: int) -> None:
        self._path = path
        self._mode = mode
        self._file: int | None = None

    def append(self, result: bytes) -> SavedResult:
        if self._file is None:
            self._file = self._open()
        start = os.fstat(self._file).st_size
        write_all(self._file, result + b"\n")
        return SavedResult(result, start, start + len(result) + 1)

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _open(self) -> int:
        file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, self._mode)
        size = os.fstat(file).st_size
        if size and os.pread(file, 1, size - 1) != b"\n":  # a crash cut the last line short
            write_all(file, b"\n")
        return file


class Journal:
    """The side files of the output file `path`, which is open as `output`."""

    def __init__(self, path: Path, output: int) -> None:
        self._path = path
        self._output = output
        self._paths = SideFiles.of(path)
        mode = os.fstat(output).st_mode & 0o666  # results are as private there as in the output
        self._partial = _SideFile(self._paths.partial, mode)
        self._outdated = _SideFile(self._paths.outdated, mode)
        self._records: list[SavedResult] = []  # the lines of `partial`
        self._waiting: set[bytes] = set()  # the results that the output lacks
        self._waiting_bytes = 0
        self._unsaved: set[bytes] = set()  # those of them that `partial` lacks, during a move
        self._unsaved_outdated: set[bytes] = set()

    def resume(self, earlier: EarlierResults) -> None:
        """Cut the output back to the results that are in place, and take over the others."""
        in_place = earlier.output[: earlier.in_place]
        self._waiting = set(earlier.kept.values()) - {record.result for record in in_place}
        self._waiting_bytes = sum(map(len, self._waiting))
        self._records = list(earlier.partial)
        self._unsaved = self._waiting - {record.result for record in self._records}
        self._unsaved_outdated = set(earlier.outdated)

        os.fsync(self._output)
        if self._paths.partial.exists():
            os.truncate(self._paths.partial, _end_of(earlier.partial))  # drops a torn last line
        if self._paths.draft.exists():
            self._move(self._paths.draft, earlier.draft)
            self._paths.draft.unlink()
        if self._paths.partial.exists():
            self._compact()
        self._move(self._path, earlier.output[earlier.in_place :], keep_bytes=_end_of(in_place))

    def add(self, result: bytes) -> None:
        """Save a result that must wait. In a folder that takes no new file, it waits in memory alone."""
        if os.access(self._paths.partial.parent, os.W_OK):
            self._records.append(self._partial.append(result))
            self._waiting.add(result)
            self._waiting_bytes += len(result)

    def release(self, result: bytes) -> None:
        """The output now has this result. Frees the space of such results once there are enough of them."""
        if result not in self._waiting:
            return
        self._waiting.remove(result)
        self._waiting_bytes -= len(result)
        garbage_bytes = _end_of(self._records) - self._waiting_bytes - len(self._waiting)  # each has a newline
        all_bytes = os.fstat(self._output).st_size + self._waiting_bytes
        if garbage_bytes > max(_MIN_GARBAGE_BYTES, _GARBAGE_SHARE * all_bytes):
            os.fsync(self._output)
            self._compact()

    def remove(self) -> None:
        """Delete the journal, with whatever it holds."""
        for path in (self._paths.partial, self._paths.draft):
            if path.exists():  # on a read-only mount, even a missing file cannot be unlinked
                path.unlink()

    def close(self) -> None:
        self._partial.close()
        self._outdated.close()

    def _compact(self) -> None:
        """Rewrite the journal with only the results that still wait."""
        self._partial.close()
        self._paths.partial.rename(self._paths.draft)
        records = self._records
        self._records = []
        self._unsaved = set(self._waiting)
        self._move(self._paths.draft, records)
        self._paths.draft.unlink()

    def _move(self, source: Path, records: list[SavedResult], keep_bytes: int = 0) -> None:
        """Cut `source` down to `keep_bytes`. `records` are its lines after those, and each is first saved if needed."""
        step_bytes = max(_MIN_MOVE_BYTES, _end_of(records) // _MOVE_STEPS)
        copied_bytes = 0
        for record in reversed(records):
            if record.result in self._unsaved:
                self._unsaved.remove(record.result)
                self._records.append(self._partial.append(record.result))
            elif record.result in self._unsaved_outdated:
                self._unsaved_outdated.remove(record.result)
                self._outdated.append(record.result)
            else:
                continue
            copied_bytes += len(record.result)
            if copied_bytes >= step_bytes:
                self._cut(source, record.start)
                copied_bytes = 0
        self._cut(source, keep_bytes)

    def _cut(self, source: Path, size: int) -> None:
        """Truncate `source`, once what was copied from it is on the disk."""
        self._partial.sync()
        self._outdated.sync()
        os.truncate(source, size)


def _end_of(records: list[SavedResult]) -> int:
    return records[-1].end if records else 0
