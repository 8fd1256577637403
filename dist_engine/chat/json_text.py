"""Small operations on JSON text that a model or a client has written, and that may be invalid."""

import json
import re
from typing import Any

import msgspec

NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# Each spelling of a constant, and its JSON. Some templates write Python's, and their models have learned that.
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_TYPES_BY_START = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def decode(text: str) -> Any:
    """The value of some JSON, or `...` if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return ...


def type_of_json(text: str) -> str | None:
    """The schema type of some JSON, or None if it is not JSON. Its value is not built, since it can be huge."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return None
    return _TYPES_BY_START.get(text.lstrip()[0], "number")


def typed_json(text: str, types: frozenset[str]) -> str:
    """The JSON for a value that is written bare, given the types that its schema allows.

    It becomes a string if it is not JSON, or if the schema allows a string and not the type that it looks like.
    """
    may_be_string = "string" in types
    spelled = text if may_be_string else text.strip()
    spelled = CONSTANTS.get(spelled, spelled)
    apparent_type = type_of_json(spelled)
    if apparent_type is None or (may_be_string and apparent_type not in types - {"string"}):
        return f'"{escape(text)}"'
    return spelled
