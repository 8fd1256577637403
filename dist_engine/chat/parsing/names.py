"""Finds the tool that a model means when it does not write the name exactly."""

import re
from collections.abc import Mapping

from dist_engine.chat.parsing.json_arguments import decode
from dist_engine.chat.tools import Tool, ValueSchema

# What is left of an opener, or a namespace that the model has learned.
_PREFIX = re.compile(r"[\s:=-]*(?:(?:functions?|call|default_api|tools)[.:_=/]?)?")
_SUFFIX = re.compile(r"(?:\(\)|json|commentary|[?.,:])\Z")
_MAX_INDEX_DIGITS = 6
_BARE_ID = re.compile(r"\d+|(?:call|toolu|chatcmpl)[\w-]*")


def find_tool(written: str, tools: Mapping[str, Tool], is_numbered: bool = False) -> str | None:
    """The tool's name. With `is_numbered`, an index follows it, as in `functions.f:3`, `functions_f_3` or `f3`."""
    prefix = _PREFIX.match(written)
    for name in (written, written[prefix.end() if prefix else 0 :]):
        candidates = [name, _SUFFIX.sub("", name)]
        for digits in range(1, _MAX_INDEX_DIGITS + 1):
            if is_numbered and name[-digits:].isdigit():
                stem = name[:-digits]
                candidates += [stem, stem.rstrip(":_.")]
        for candidate in candidates:
            if candidate in tools:
                return candidate
    return None


def is_bare_id(written: str) -> bool:
    """Whether the model has written another API's kind of id, which holds no name."""
    return bool(_BARE_ID.fullmatch(written))


def tool_for_arguments(arguments: str, tools: Mapping[str, Tool]) -> str | None:
    """The name of the one tool that takes these arguments, if there is just one."""
    value = decode(arguments)
    if not isinstance(value, dict):
        return None
    names = [name for name, tool in tools.items() if ValueSchema.of_arguments(tool).fits(value)]
    return names[0] if len(names) == 1 else None
