"""The output of `generate`: one run at a time, nothing replaced unasked, and results in the order of their lines."""

import fcntl
import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dist_engine.cli.journal import Journal, write_all
from dist_engine.cli.results import EarlierResults, SideFiles
from dist_engine.errors import EngineFailure, Refusal, quote

_STDIN = 0
_STDOUT = 1
_STDERR = 2


@dataclass(frozen=True)
class Destination:
    """The open file or stream that results go to."""

    descriptor: int
    name: str  # for messages
    file: Path | None = None  # None for a stream: standard output, a pipe or a device


@contextmanager
def open_output(name: str | None, input_name: str | None) -> Iterator[Destination]:
    """Opens the output without changing it. A file is locked against other runs until the block ends."""
    if name is None or name == "-":
        yield Destination(sys.stdout.fileno(), "Standard output")
        return
    path = Path(name).expanduser()
    label = f"--output-file {path}"
    if input_name:
        _refuse_input_as_output(path, input_name)
    for stream in (_STDOUT, _STDERR):
        if _is_same_file(path, stream):  # such as /dev/stdout. The shell has chosen between `>` and `>>`.
            yield Destination(stream, label)
            return

    try:
        file = path.open("ab")
    except OSError as error:
        raise Refusal(f"{label} cannot be written. {quote(error)}") from None
    with file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            _lock(file.fileno(), label)
            yield Destination(file.fileno(), label, path)
        else:
            yield Destination(file.fileno(), label)


def refuse_earlier_results(output: Path) -> None:
    """Refuse an output that holds results. The side files count too, since a killed run can leave them all there."""
    side_files = SideFiles.of(output)
    for path in (output, side_files.partial, side_files.draft):
        if path.exists() and path.stat().st_size:
            holder = "is not empty" if path is output else f"has an earlier run's results in {path}"
            hint = "Add --resume to keep its results and run the rest, or --overwrite to replace it."
            raise Refusal(f"--output-file {output} {holder}.", hint)


def _refuse_input_as_output(output: Path, input_name: str) -> None:
    source = _STDIN if input_name == "-" else Path(input_name).expanduser()
    for path in (output, *SideFiles.of(output)):
        if path.is_file() and _is_same_file(path, source):
            raise Refusal(f"--output-file {output} is the input file, or would change it.", "Name another.")


def _is_same_file(path: Path, other: Path | int) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(path), os.stat(other))
    return False


def _lock(file: int, label: str) -> None:
    """Lock out other runs. The kernel drops the lock when the process ends, so a killed run leaves none behind."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refusal(f"{label} is being written by another run.", "Wait for that one, or name another.") from None
    except OSError as error:
        hint = "Name a file on a file system that has locks, or redirect standard output to it."
        raise Refusal(f"{label} cannot be locked against other runs. {quote(error)}", hint) from None


class ResultWriter:
    """Writes results in order. One that is early waits in memory, and if `resumable` in a journal beside the file."""

    def __init__(self, output: Destination, numbers: Iterable[int], resumable: bool) -> None:
        self._output = output
        self._unwritten = deque(numbers)  # the input lines whose results are still to be written, in order
        self._early: dict[int, bytes] = {}  # the results that wait, by the number of their line
        self._resumable = resumable
        self._journal = Journal(output.file, output.descriptor) if output.file else None
        self._intact = False  # True once a start has succeeded, and between whole writes

    def start_empty(self) -> None:
        with self._writing():
            if self._journal:
                self._journal.remove()
                os.ftruncate(self._output.descriptor, 0)

    def start_from(self, earlier: EarlierResults) -> None:
        """Start with the results of earlier runs."""
        assert self._journal
        with self._writing():
            self._journal.resume(earlier)
            self._early = dict(earlier.kept)
            for _ in range(earlier.in_place):
                number = self._unwritten.popleft()
                del self._early[number]
        self._write_due()

    def add(self, number: int, result: bytes) -> None:
        self._early[number] = result
        self._write_due()
        if number in self._early and self._journal and self._resumable:
            with self._writing():
                self._journal.add(result)

    def close(self, placeholder: Callable[[int], bytes]) -> None:
        """Write every result that is left. Placeholders for the lines between them keep each in its line's place."""
        try:
            if self._intact:
                self._finish(placeholder)
        finally:
            if self._journal:
                self._journal.close()

    def _finish(self, placeholder: Callable[[int], bytes]) -> None:
        self._write_due()
        while self._early:
            missing = self._unwritten[0]
            self._early[missing] = placeholder(missing)
            self._write_due()
        if self._journal:
            with self._writing():
                os.fsync(self._output.descriptor)
                self._journal.remove()

    def _write_due(self) -> None:
        """Write the results whose turn has come."""
        while self._unwritten and self._unwritten[0] in self._early:
            with self._writing():
                number = self._unwritten.popleft()
                result = self._early.pop(number)
                write_all(self._output.descriptor, result + b"\n")
                if self._journal:
                    self._journal.release(result)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Surrounds every change to the files. After one that fails, `close` adds nothing to a torn line."""
        self._intact = False
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            hint = " Fix that, and run the rest with --resume." if self._journal and self._resumable else ""
            raise EngineFailure(f"{self._output.name} cannot be written. {quote(error)}.{hint}") from None
        self._intact = True
