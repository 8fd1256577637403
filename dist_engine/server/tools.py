"""Tool calls: the grammar that forces them, and readers that find them, wherever the text is cut."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from dist_engine.engine.choice import start_of_overlap
from dist_engine.engine.params import StructuredOutputsParams
from dist_engine.engine.structured import json_rule, literal
from dist_engine.server.bodies import Function, Json

# The content in a piece of text, and its additions to `tool_calls`.
Found = tuple[str, list[Json]]
_BETWEEN_CALLS = re.compile(r"[\s,;\[\]]*")
_PYTHON_TAG = "<|python_tag|>"


def arguments_schema(function: Function) -> Json:
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})


def any_call_grammar(functions: list[Function], several: bool) -> StructuredOutputsParams:
    """A JSON list of calls. Each schema is compiled apart, so that its own references hold."""
    openings = (literal(f'{{"name": {literal(function.name)}, "arguments": ') for function in functions)
    rules = [
        f'start: "[" call {"(COMMA call)*" * several} "]"\nCOMMA: ", "',
        "call: " + " | ".join(f'{opening} arguments{n} "}}"' for n, opening in enumerate(openings)),
        *(f"arguments{n}: {json_rule(arguments_schema(function))}" for n, function in enumerate(functions)),
    ]
    return StructuredOutputsParams(grammar="\n".join(rules))


class CallReader(ABC):
    tags: tuple[str, ...] = ()  # that must reach it, even if the tokenizer counts them as special

    def __init__(self) -> None:
        self.calls, self._held = 0, ""

    @abstractmethod
    def feed(self, text: str, last: bool) -> Found: ...

    def _call(self, name: str, arguments: str) -> Json:
        self.calls += 1
        function = {"name": name, "arguments": arguments}
        return {
            "index": self.calls - 1,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": function,
        }


def _read_calls(text: str) -> tuple[list[tuple[str, str]], bool]:
    """The name and arguments of each JSON call that the text starts with, and whether those are all of it."""
    calls, at, decoder = list[tuple[str, str]](), 0, json.JSONDecoder()
    while (gap := _BETWEEN_CALLS.match(text, at)) and gap.end() < len(text):
        try:
            call, at = decoder.raw_decode(text, gap.end())
            arguments: Any = call["arguments"] if "arguments" in call else call["parameters"]
            spelled = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            (call["name"] + spelled).encode()  # fails for what is not text
        except (ValueError, KeyError, TypeError, RecursionError):
            return calls, False
        calls.append((call["name"], spelled))
    return calls, bool(calls)


class NamedCall(CallReader):
    """The whole text is one function's arguments."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def feed(self, text: str, last: bool) -> Found:
        if not (text or last):
            return "", []
        return "", [{"index": 0, "function": {"arguments": text}} if self.calls else self._call(self._name, text)]


class RequiredCalls(CallReader):
    """The text follows `any_call_grammar`. If it is cut off, the calls that are whole count."""

    def feed(self, text: str, last: bool) -> Found:
        self._held += text
        return "", [self._call(*call) for call in _read_calls(self._held)[0]] if last else []


class LlamaCalls(CallReader):
    """A reply that is nothing but JSON objects with a name and parameters."""

    _is_content = False

    def feed(self, text: str, last: bool) -> Found:
        text, self._held = self._held + text, ""
        start = text.lstrip().removeprefix(_PYTHON_TAG).lstrip()
        self._is_content |= not (start.startswith("{") or _PYTHON_TAG.startswith(start))
        if self._is_content:
            return text, []
        if not last:
            self._held = text
            return "", []
        calls, whole = _read_calls(start)
        return ("", [self._call(*call) for call in calls]) if whole else (text, [])


class HermesCalls(CallReader):
    """JSON between tags. White space before a call or after the last is dropped, and a broken call stays content."""

    tags = _OPENING, _CLOSING = ("<tool_call>", "</tool_call>")
    _searched = 0  # of the held call, for a closing tag

    def feed(self, text: str, last: bool) -> Found:
        text, content, found = self._held + text, "", list[Json]()
        while (at := text.find(self._OPENING)) >= 0:
            cut = len(text[:at].rstrip())
            content, text = content + text[:cut], text[cut:]
            calls, rest = self._close(text[at - cut + len(self._OPENING) :], last)
            if not calls:
                self._held = "" if last else text
                return content + text * last, found
            text, found = rest, found + [self._call(*call) for call in calls]
        cut = len(text) if last else start_of_overlap(text, self._OPENING)
        if self.calls or not last:
            cut = len(text[:cut].rstrip())
        self._held = text[cut:]
        return content + text[:cut], found

    def _close(self, inside: str, last: bool) -> tuple[list[tuple[str, str]], str]:
        """The first closing tag can be part of a string in the arguments, and the last can be missing."""
        while (end := inside.find(self._CLOSING, self._searched)) >= 0:
            calls, whole = _read_calls(inside[:end])
            self._searched = 0 if whole else end + 1
            if whole:
                return calls, inside[end + len(self._CLOSING) :]
        calls, whole = _read_calls(inside) if last else ([], False)
        return calls if whole else [], ""


READERS: dict[str, type[CallReader]] = {"hermes": HermesCalls, "llama3_json": LlamaCalls}
