"""Checks a finished reply against its JSON schemas, since a grammar cannot enforce every keyword."""

import json
import pickle
from concurrent.futures import Future
from dataclasses import dataclass

from dist_engine.chat.events import Arguments, CallStart, Text
from dist_engine.chat.model import Turn
from dist_engine.errors import InvalidRequest
from dist_engine.process_pool import TwoLanePool
from dist_engine.structured.schemas import Schema

MAX_CHECK_SECONDS = 5.0  # of CPU time


@dataclass(frozen=True)
class ReplyCheck:
    """What a request's replies must follow. It is made and used in helper processes, and travels pickled."""

    answer_schema: Schema | None
    answer_param: str
    tool_schemas: dict[str, Schema]
    turn: Turn | None  # tells the answer and the calls from the rest of a chat's reply

    def run(self, text: str) -> None:
        answer, calls = _parse(self.turn, text) if self.turn else (text, [])
        for name, arguments in calls:
            if name in self.tool_schemas:
                _check(arguments, self.tool_schemas[name], f"The call of tool {name!r:.100}", "tools")
        if self.answer_schema is not None and not calls:
            _check(answer, self.answer_schema, "The reply", self.answer_param)


def _parse(turn: Turn, text: str) -> tuple[str, list[tuple[str, str]]]:
    """The reply's answer, and each call's name and arguments."""
    events = turn.parser().feed(text, last=True)
    names = {event.index: event.name for event in events if isinstance(event, CallStart)}
    arguments = dict.fromkeys(names, "")
    for event in events:
        if isinstance(event, Arguments):
            arguments[event.index] += event.text
    answer = "".join(event.text for event in events if isinstance(event, Text))
    return answer, [(names[index], arguments[index]) for index in names]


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
    def __init__(self) -> None:
        self._pool = TwoLanePool("Checking the reply against its schema")

    def submit(self, check: bytes, text: str) -> Future[None]:
        """The future raises `InvalidRequest` with the keyword that the reply breaks. It can be cancelled."""
        return self._pool.submit(_run_pickled, check, text, cpu_seconds=MAX_CHECK_SECONDS)

    def close(self) -> None:
        self._pool.close()
