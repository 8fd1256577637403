"""The output of `generate`: results in the order of their lines, kept through a crash, and read back by --resume."""

import hashlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dist_engine.errors import EngineFailure, Refusal, quote

Json = dict[str, Any]
DIGEST = "input_digest"  # the field by which a result names the request that it answers


def digest(line: bytes, defaults: Json) -> str:
    return hashlib.sha256(line.strip() + msgspec.json.encode(defaults)).hexdigest()[:16]


def encode(result: Json, input_digest: str) -> bytes:
    return msgspec.json.encode(result | {DIGEST: input_digest})


def journal_of(output: Path) -> Path:
    return _beside(output, "partial")


def _beside(output: Path, suffix: str) -> Path:
    return Path(f"{output.resolve()}.{suffix}")


class ResultWriter:
    """Writes results in order. One that is early waits in memory, and in a journal beside an output file."""

    def __init__(self, output: int, name: str, numbers: Iterable[int]) -> None:
        self._output, self._name, self._unwritten = output, name, deque(numbers)
        self._early: dict[int, bytes] = {}
        self._journal_path: Path | None = None
        self._journal: int | None = None
        self._broken = False

    def start_file(self, path: Path, earlier: "Earlier") -> None:
        """Empty the output file, once what it must keep is safe in the journal, and write that again."""
        journal, draft = journal_of(path), _beside(path, "draft")
        with self._writing():
            if earlier.outdated:
                self._save(_beside(path, "outdated"), os.O_APPEND, earlier.outdated)
            if earlier.kept:
                try:
                    self._save(draft, os.O_TRUNC, earlier.kept.values())
                    draft.replace(journal)
                finally:
                    draft.unlink(missing_ok=True)
            elif journal.exists():
                journal.unlink()
            os.ftruncate(self._output, 0)
        self._journal_path, self._early = journal, dict(earlier.kept)
        self._write_due()

    def add(self, number: int, result: bytes) -> None:
        self._early[number] = result
        self._write_due()
        if number in self._early and self._journal_path and os.access(self._journal_path.parent, os.W_OK):
            with self._writing():
                if self._journal is None:
                    self._journal = self._open_beside(self._journal_path, os.O_APPEND)
                _write_line(self._journal, result)

    def close(self, placeholder: Callable[[int], bytes]) -> None:
        """Write every result that is left. Placeholders for the lines between them keep each in its line's place."""
        if self._journal is not None:
            os.close(self._journal)
        if self._broken:
            return
        while self._early:
            self._early[self._unwritten[0]] = placeholder(self._unwritten[0])
            self._write_due()
        if self._journal_path and self._journal_path.exists():
            with self._writing():
                os.fsync(self._output)
                self._journal_path.unlink()

    def _write_due(self) -> None:
        while self._unwritten and self._unwritten[0] in self._early:
            with self._writing():
                _write_line(self._output, self._early.pop(self._unwritten.popleft()))

    def _open_beside(self, path: Path, how: int) -> int:
        """Results are as private there as in the output."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | how, os.fstat(self._output).st_mode & 0o666)

    def _save(self, path: Path, how: int, results: Iterable[bytes]) -> None:
        with open(self._open_beside(path, how), "wb") as file:
            file.writelines(result + b"\n" for result in results)
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._broken = True  # until the write is whole: nothing may follow a torn line
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            hint = " Fix that, and run the rest with --resume." if self._journal_path else ""
            raise EngineFailure(f"{self._name} cannot be written. {quote(error)}.{hint}") from None
        self._broken = False


def _write_line(file: int, line: bytes) -> None:
    """Unbuffered, so that a result outlives the process, and a failed write is not tried again at exit."""
    rest = memoryview(line + b"\n")
    while rest:
        rest = rest[os.write(file, rest) :]


class Earlier(NamedTuple):
    """The successful results of earlier runs."""

    kept: dict[int, bytes]  # by the number of the line that each answers
    outdated: list[bytes]  # their lines have changed or gone
    by_position: bool = False  # some have no digest, so a change in their lines cannot be seen


def read_earlier(output: Path, lines: Mapping[int, bytes], digests: Mapping[int, str], model: str) -> Earlier:
    """Match results to lines by content, so that lines can be added, moved and changed between runs."""
    numbers, by_position = list(lines), False
    found: dict[bytes, str] = {}  # a result can be in both files
    for path in filter(Path.exists, (output, journal_of(output))):
        for position, result in enumerate(_read_results(path)):
            if DIGEST not in result:  # an earlier version wrote it, in the order of the lines
                if position >= len(numbers) or result.get("custom_id") != _custom_id(lines[numbers[position]]):
                    raise _cannot_resume(path, f"Its result {position + 1} does not answer this input's line there.")
                result[DIGEST], by_position = digests[numbers[position]], True
            if result.get("error"):
                continue
            if (theirs := ((result.get("response") or {}).get("body") or result).get("model")) != model:
                same = f"If that is this model, add --served-model-name {theirs}."
                raise _cannot_resume(path, f"It holds results of the model {theirs}, not {model}. {same}")
            found[msgspec.json.encode(result)] = result[DIGEST]

    by_digest: dict[str, deque[bytes]] = {}  # a line can be repeated, for several samples
    for encoded, its_digest in found.items():
        by_digest.setdefault(its_digest, deque()).append(encoded)
    kept = {number: by_digest[each].popleft() for number, each in digests.items() if by_digest.get(each)}
    if found and not kept:
        raise _cannot_resume(output, "None of its results answers this input with this --max-tokens and --temperature.")
    return Earlier(kept, [each for left in by_digest.values() for each in left], by_position)


def _read_results(path: Path) -> Iterator[Json]:
    rows = read_lines(str(path), "--output-file")
    for number, row in rows:
        result = _object(row)
        if result.keys() & {"choices", "error"}:
            yield result
        elif result or number != rows[-1][0] or not row.startswith(b"{"):  # a crash can tear the last line
            raise _cannot_resume(path, f"Its line {number} is no result of generate.")


def _object(line: bytes) -> Json:
    """Empty for a line that holds no JSON object."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(line, type=Json)
    return {}


def _custom_id(line: bytes) -> Any:
    request = _object(line)
    return request.get("custom_id") if "body" in request else None


def _cannot_resume(path: Path, why: str) -> Refusal:
    return Refusal(f"--resume cannot use {path}. {why}", "Name another --output-file, or drop --resume to start again.")


def read_lines(path: str, flag: str = "--input-file") -> list[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers, as UTF-8."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):  # as PowerShell saves it
            data = data.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        raise Refusal(f"{flag} {path} cannot be read. {quote(error)}") from None
    lines = data.removeprefix(b"\xef\xbb\xbf").splitlines()
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
