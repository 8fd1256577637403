"""The files that `generate` reads: lines of requests, and the results of earlier runs, for --resume."""

import codecs
import hashlib
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dist_engine.errors import Refusal, quote

Json = dict[str, Any]
DIGEST = "input_digest"  # the field by which a result names the request that it answers
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell saves a file


def digest(line: bytes, defaults: Json) -> str:
    """What identifies a request: its line, and the --max-tokens and --temperature that it runs with."""
    return hashlib.sha256(line.strip() + msgspec.json.encode(defaults)).hexdigest()[:16]


def encode(result: Json, input_digest: str) -> bytes:
    """A result's line in the output, without the newline."""
    return msgspec.json.encode(result | {DIGEST: input_digest})


class SideFiles(NamedTuple):
    """The files beside an output file."""

    partial: Path  # results that wait for an earlier line's
    draft: Path  # the former `partial`, while that is being compacted
    outdated: Path  # results whose lines have changed or gone

    @classmethod
    def of(cls, output: Path) -> "SideFiles":
        return cls(*(Path(f"{output.resolve()}.{suffix}") for suffix in cls._fields))


class SavedResult(NamedTuple):
    """A result, and its line's range of bytes in a file."""

    result: bytes  # as `encode` gives it
    start: int
    end: int


@dataclass
class EarlierResults:
    """What earlier runs have left. Failed lines count for nothing, since they run again."""

    kept: dict[int, bytes] = field(default_factory=dict)  # by the number of the line that each answers
    outdated: set[bytes] = field(default_factory=set)  # their lines have changed or gone
    by_position: bool = False  # some have no digest, so a change in their lines cannot be seen
    # The lines of the output, and of its side files.
    output: list[SavedResult] = field(default_factory=list)
    partial: list[SavedResult] = field(default_factory=list)
    draft: list[SavedResult] = field(default_factory=list)
    in_place: int = 0  # the output begins with the results of this many first lines, just as they would be written


def read_earlier(
    output: Path, lines: Mapping[int, bytes], digests: Mapping[int, str], model: str, adapters: Collection[str] = ()
) -> EarlierResults:
    """Read the results of earlier runs, and match them to this input's lines.

    They are matched by digest, so that lines can be added, moved and changed between runs.
    """
    earlier = EarlierResults()
    side_files = SideFiles.of(output)
    numbers = list(lines)
    successes: dict[bytes, str] = {}  # each one's digest. A result can be in several files.
    files = {output: earlier.output, side_files.partial: earlier.partial, side_files.draft: earlier.draft}
    for path, records in files.items():
        for position, (result, line) in enumerate(_read_results(path)):
            if DIGEST not in result:  # an earlier version wrote it, in the order of the lines
                if position >= len(numbers) or result.get("custom_id") != _custom_id(lines[numbers[position]]):
                    raise _cannot_resume(path, f"Its result {position + 1} does not answer this input's line there.")
                result[DIGEST] = digests[numbers[position]]
                earlier.by_position = True
            encoded = msgspec.json.encode(result)
            records.append(SavedResult(encoded, line.start, line.end))
            if not result.get("error"):
                _check_model(path, result, model, adapters)
                successes[encoded] = result[DIGEST]

    unmatched: dict[str, deque[bytes]] = defaultdict(deque)  # a line can be repeated, for several samples
    for encoded, input_digest in successes.items():
        unmatched[input_digest].append(encoded)
    for number, input_digest in digests.items():
        if unmatched[input_digest]:
            earlier.kept[number] = unmatched[input_digest].popleft()
    if successes and not earlier.kept:
        raise _cannot_resume(output, "None of its results answers this input with this --max-tokens and --temperature.")
    earlier.outdated = successes.keys() - earlier.kept.values()
    earlier.in_place = _count_in_place(output, numbers, earlier.kept)
    return earlier


def _count_in_place(output: Path, numbers: list[int], kept: Mapping[int, bytes]) -> int:
    """How many of the output's first lines are already what this run would write there."""
    count = 0
    with suppress(FileNotFoundError), output.open("rb") as file:
        for number, line in zip(numbers, file, strict=False):
            if number not in kept or line != kept[number] + b"\n":
                break
            count += 1
    return count


def _check_model(path: Path, result: Json, model: str, adapters: Collection[str]) -> None:
    body = (result.get("response") or {}).get("body") or result
    theirs = body.get("model")
    if theirs != model and theirs not in adapters:
        hint = f"If that is this model, add --served-model-name {theirs}."
        raise _cannot_resume(path, f"It holds results of the model {theirs}, not {model}. {hint}")


class _Line(NamedTuple):
    """A line of a file that is not blank."""

    number: int
    text: bytes  # in UTF-8
    start: int  # in bytes of the file
    end: int


def _read_results(path: Path) -> Iterator[tuple[Json, _Line]]:
    """The results in a file. A torn last line is skipped, and any other line that is no result is refused."""
    lines = _read_lines(str(path), "--output-file") if path.exists() else []
    for line in lines:
        result = _object(line.text)
        is_torn = not result and line is lines[-1] and line.text.startswith(b"{")  # as a crash leaves it
        if "choices" in result or "error" in result:
            yield result, line
        elif not is_torn:
            raise _cannot_resume(path, f"Its line {line.number} is no result of generate.")


def _object(line: bytes) -> Json:
    """The JSON object on a line, or an empty one if it holds none."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(line, type=Json)
    return {}


def _custom_id(line: bytes) -> Any:
    request = _object(line)
    return request.get("custom_id") if "body" in request else None


def _cannot_resume(path: Path, why: str) -> Refusal:
    hint = "Name another --output-file, or start again with --overwrite in place of --resume."
    return Refusal(f"--resume cannot use {path}. {why}", hint)


def read_lines(path: str) -> list[tuple[int, bytes]]:
    """The input's lines that are not blank, with their numbers, as UTF-8."""
    return [(line.number, line.text) for line in _read_lines(path, "--input-file")]


def _read_lines(path: str, flag: str) -> list[_Line]:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        is_utf16 = data.startswith(_UTF16_MARKS)
        utf8 = data.decode("utf-16").encode() if is_utf16 else data.removeprefix(codecs.BOM_UTF8)
    except (OSError, UnicodeError) as error:
        raise Refusal(f"{flag} {path} cannot be read. {quote(error)}") from None

    lines = []
    start = len(codecs.BOM_UTF16) if is_utf16 else len(data) - len(utf8)
    for number, text in enumerate(utf8.splitlines(keepends=True), start=1):
        end = start + len(text.decode().encode("utf-16-le") if is_utf16 else text)
        if text.strip():
            lines.append(_Line(number, text.rstrip(b"\r\n"), start, end))
        start = end
    return lines
