"""Reads recorded conversations, in the format of kv-cache-tester's traces. docs/bench.md describes it."""

import json
import lzma
import re
import tarfile
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import msgspec

from dist_engine.errors import Refusal, quote

MAX_BLOCK_SIZE = 1 << 16
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NOT_SPACE = re.compile(r"\S")
_FORMAT_HINT = "A trace is JSON with `block_size` and `requests`, each with `in`, `out` and `hash_ids`."

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # the bounds also keep out NaN and infinity


class _Entry(msgspec.Struct, rename={"input_len": "in", "output_len": "out"}):
    """An item of a file's `requests`: a request, or a sub-agent with `requests` of its own."""

    input_len: _Tokens | None = None
    output_len: _Tokens | None = None
    hash_ids: list[int] | None = None
    t: _Time | None = None
    api_time: _Time | None = None
    think_time: _Time | None = None
    requests: "list[_Entry] | None" = None
    duration_ms: _Time | None = None


class _Recording(msgspec.Struct):
    """A conversation as its file has it."""

    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]
    requests: list[_Entry]
    hash_id_scope: Literal["local", "global"] | None = None


@dataclass(frozen=True, eq=False)
class TraceTurn:
    """One request of an agent."""

    place: tuple[int, ...]  # its index in `requests`, after those of the sub-agents that hold it
    think_seconds: float  # the pause before it, once the agent's last request or its sub-agents have ended
    input_len: int
    output_len: int
    hash_ids: "array[int]"  # of the prompt's whole blocks. A list would take five times the memory.


@dataclass(frozen=True)
class Subagents:
    """Agents that start together. Their parent waits for them all."""

    agents: "list[list[TraceStep]]"


TraceStep = TraceTurn | Subagents


@dataclass(frozen=True)
class TraceConversation:
    steps: list[TraceStep]
    block_size: int
    has_global_ids: bool  # whether a hash id names the same block in other conversations

    def turns(self) -> list[TraceTurn]:
        """All requests, with those of sub-agents."""
        return list(_turns_in(self.steps))


def _turns_in(steps: list[TraceStep]) -> Iterator[TraceTurn]:
    for step in steps:
        if isinstance(step, TraceTurn):
            yield step
        else:
            for agent in step.agents:
                yield from _turns_in(agent)


def read_trace(path: Path) -> list[TraceConversation]:
    """The conversations in a file, a folder or a tar archive, in the order of their files' names."""
    try:
        by_file = {name: _parse_file(name, data) for name, data in _files(path)}
    except (OSError, EOFError, tarfile.TarError, lzma.LZMAError, zlib.error) as error:
        raise Refusal(f"--trace {path} cannot be read. {quote(error)}") from None
    conversations: list[TraceConversation] = []
    for name in sorted(by_file):
        conversations += [conversation for conversation in by_file[name] if conversation.turns()]
    if not conversations:
        raise Refusal(f"--trace {path} holds no request.", "Give a .json or .jsonl file, or a folder or tar of them.")
    return conversations


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each trace file's name and content. An archive is read in memory, and never unpacked."""
    if path.is_dir():
        for file in path.rglob("*"):
            if file.is_file() and _is_trace_name(file.relative_to(path)):
                yield str(file), file.read_bytes()
    elif path.is_file() and tarfile.is_tarfile(path):  # testing a pipe would consume it
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and _is_trace_name(PurePath(member.name)):
                    content = archive.extractfile(member)
                    assert content is not None
                    yield f"{member.name} in {path}", content.read()
    else:
        yield str(path), path.read_bytes()


def _is_trace_name(name: PurePath) -> bool:
    """Hidden files are left out, such as the `._NAME.json` that macOS adds to an archive."""
    is_hidden = any(part.startswith(".") and part != ".." for part in name.parts)
    return name.suffix.lower() in _SUFFIXES and not is_hidden


def _parse_file(name: str, data: bytes) -> list[TraceConversation]:
    conversations: list[TraceConversation] = []
    try:
        for line, value in _json_values(data.decode(json.detect_encoding(data))):
            try:
                conversations += _conversations(value)
            except (ValueError, msgspec.ValidationError) as error:
                raise Refusal(f"{name} has no valid trace from line {line}. {error}.", _FORMAT_HINT) from None
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise Refusal(f"{name} is not valid JSON, nor a tar archive. {quote(error)}", _FORMAT_HINT) from None
    return conversations


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """The first line and the content of each JSON value in a text: one value, or several as in JSON Lines."""
    decoder = json.JSONDecoder()
    line = 1
    last_start = 0
    next_value = _NOT_SPACE.search(text)
    while next_value:
        start = next_value.start()
        line += text.count("\n", last_start, start)
        value, end = decoder.raw_decode(text, start)
        yield line, value
        last_start = start
        next_value = _NOT_SPACE.search(text, end)


def _conversations(value: Any) -> Iterator[TraceConversation]:
    """The conversations in one JSON value, which is a conversation or a list of them."""
    if isinstance(value, list):
        recordings = msgspec.convert(value, list[_Recording], strict=False)
    else:
        recordings = [msgspec.convert(value, _Recording, strict=False)]
    for recording in recordings:
        yield TraceConversation(
            steps=_steps(recording.requests, recording.block_size, parent=()),
            block_size=recording.block_size,
            has_global_ids=recording.hash_id_scope == "global",
        )


def _steps(entries: list[_Entry], block_size: int, parent: tuple[int, ...]) -> list[TraceStep]:
    """One agent's steps. Sub-agents that are listed in a row ran side by side."""
    steps: list[TraceStep] = []
    previous: _Entry | None = None  # the agent's last request
    subagent_seconds = 0.0  # how long the sub-agents since then ran
    for index, entry in enumerate(entries):
        place = (*parent, index)
        if entry.requests is None:
            # The recorded pause includes the sub-agents' run, which a replay waits for anyway.
            think_seconds = max(_recorded_pause(entry, previous) - subagent_seconds, 0.0)
            steps.append(_turn(entry, place, think_seconds, block_size))
            previous = entry
            subagent_seconds = 0.0
            continue
        agent = _steps(entry.requests, block_size, place)
        if steps and isinstance(steps[-1], Subagents):
            steps[-1].agents.append(agent)
        else:
            steps.append(Subagents([agent]))
        subagent_seconds = max(subagent_seconds, (entry.duration_ms or 0.0) / 1e3)
    return steps


def _recorded_pause(entry: _Entry, previous: _Entry | None) -> float:
    """The seconds from the end of an agent's previous request to the start of this one."""
    if previous is None or previous.t is None or entry.t is None or entry.t <= previous.t:
        return entry.think_time or 0.0
    between_starts = entry.t - previous.t
    if entry.think_time is None:
        return between_starts - (previous.api_time or 0.0)
    if previous.api_time is None:
        # Such a `think_time` counts from the last request whose end was recorded, and so repeats earlier pauses.
        return min(entry.think_time, between_starts)
    return entry.think_time


def _turn(entry: _Entry, place: tuple[int, ...], think_seconds: float, block_size: int) -> TraceTurn:
    where = "$" + "".join(f".requests[{index}]" for index in place)
    if entry.input_len is None or entry.output_len is None or entry.hash_ids is None:
        fields = {"in": entry.input_len, "out": entry.output_len, "hash_ids": entry.hash_ids}
        missing = [f"`{name}`" for name, value in fields.items() if value is None]
        raise ValueError(f"`{where}` lacks {' and '.join(missing)}")
    whole_blocks = entry.input_len // block_size
    if len(entry.hash_ids) > whole_blocks + 1:
        raise ValueError(
            f"`{where}` has {len(entry.hash_ids)} `hash_ids`, but its {entry.input_len} tokens "
            f"fill {whole_blocks} blocks of {block_size}"
        )
    return TraceTurn(
        place=place,
        think_seconds=think_seconds,
        input_len=max(entry.input_len, 1),
        output_len=max(entry.output_len, 1),  # 0 is recorded for a reply that was cut off
        hash_ids=array("q", map(hash, entry.hash_ids[:whole_blocks])),  # `hash` fits an id of any size in 64 bits
    )
