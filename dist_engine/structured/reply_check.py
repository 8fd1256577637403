"""Checks a finished reply against its JSON schemas, since a grammar cannot enforce every keyword."""

import json
import pickle
from concurrent.futures import Future
from dataclasses import dataclass, field

from dist_engine.chat.events import Arguments, CallStart, Text
from dist_engine.chat.request import Turn
from dist_engine.chat.schema import Schema
from dist_engine.errors import InvalidRequest
from dist_engine.process_pool import TwoLanePool

MAX_CHECK_SECONDS = 5.0  # of CPU time


@dataclass(frozen=True)
class ReplyCheck:
    """What a request's replies must follow. It is made and used in helper processes, and travels pickled."""

    answer_schema: Schema | None
    answer_param: str  # the request's field that gave that schema
    tool_schemas: dict[str, Schema]  # by the tool's name
    turn: Turn | None  # a chat's, whose parser finds the answer and the calls

    def run(self, text: str) -> None:
        """Raise `InvalidRequest` if a finished reply breaks a schema."""
        answer, calls = _parse(self.turn, text) if self.turn else (text, [])
        for call in calls:
            if call.name in self.tool_schemas:
                subject = f"The call of tool {call.name!r:.100}"
                _check("".join(call.argument_pieces), self.tool_schemas[call.name], subject, "tools")
        if self.answer_schema is not None and not calls:
            _check(answer, self.answer_schema, "The reply", self.answer_param)


@dataclass
class _WrittenCall:
    name: str
    argument_pieces: list[str] = field(default_factory=list)


def _parse(turn: Turn, text: str) -> tuple[str, list[_WrittenCall]]:
    """A chat reply's answer and its calls."""
    answer_pieces = []
    calls: list[_WrittenCall] = []
    for event in turn.parser().feed(text, last=True):
        match event:
            case Text():
                answer_pieces.append(event.text)
            case CallStart():
                calls.append(_WrittenCall(event.name))
            case Arguments():
                calls[event.index].argument_pieces.append(event.text)
    return "".join(answer_pieces), calls


def _check(text: str, schema: Schema, subject: str, param: str) -> None:
    from dist_engine.structured.conformance import find_violation  # jsonschema takes a while to import

    try:
        value = json.loads(text)
    except ValueError:  # one of the request's own `stop_token_ids` has cut it short
        return
    if violation := find_violation(value, schema):
        raise InvalidRequest(f"{subject} {violation}. That part of the schema cannot guide generation.", param)


def _run_pickled(check: bytes, text: str) -> None:
    pickle.loads(check).run(text)


class ReplyChecker:
    """Runs pickled `ReplyCheck`s in helper processes, since a schema can make a check arbitrarily slow."""

    def __init__(self) -> None:
        self._pool = TwoLanePool("Checking the reply against its schema")

    def submit(self, check: bytes, text: str) -> Future[None]:
        """Start a check. The future can be cancelled, and raises `InvalidRequest` with the keyword that is broken."""
        return self._pool.submit(_run_pickled, check, text, cpu_seconds=MAX_CHECK_SECONDS)

    def close(self) -> None:
        self._pool.close()
