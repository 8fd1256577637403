"""Reads a client's JSON into typed structs. Each error names the field that is wrong."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from dist_engine.chat.json_limits import check_json_limits
from dist_engine.errors import InvalidRequest

Json = dict[str, Any]
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_FIELD_IN_ERROR = re.compile(r"`\$\.(\w+)|required field `(\w+)`$")


def read_object(data: bytes | bytearray) -> Any:
    """Parse a client's JSON, if it is within the limits."""
    check_json_limits(data)
    try:
        return msgspec.json.decode(data.removeprefix(_BYTE_ORDER_MARK))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"This is not valid JSON: {error}.", _field_named_in(error)) from None


def without_nulls(content: Json) -> Json:
    """An object without its null fields, which mean the same as absent ones."""
    return {name: value for name, value in content.items() if value is not None}


def read_tagged(content: Json, kinds: Mapping[str, type], name: str, default: str | None = None) -> Any:
    """Convert an object to the one of `kinds` that its `type` names. `name` is its place in the request."""
    tag = content.get("type") or default
    if not (isinstance(tag, str) and tag in kinds):
        raise InvalidRequest(f"{name} has type {tag!r:.60}, which is not supported. Use {', '.join(kinds)}.", name)
    return convert(content, kinds[tag], name)


def convert(content: Any, kind: Any, name: str | None = None) -> Any:
    """Convert parsed JSON to a type. `name` is the field that holds it, if it is not the whole body."""
    try:
        return msgspec.convert(content, kind, strict=False)  # as vLLM does, take 12.0 and "12" for 12
    except (msgspec.ValidationError, OverflowError) as error:
        message = str(error).replace("`$.", "`").replace("`$", "`")[:300]
        if name:
            raise InvalidRequest(f"{name}: {message}", name) from None
        raise InvalidRequest(message, _field_named_in(error)) from None


def _field_named_in(error: Exception) -> str | None:
    """The body's field that an error of msgspec's is about, if it says."""
    found = _FIELD_IN_ERROR.search(str(error))
    if found is None:
        return None
    return found[1] or found[2]
