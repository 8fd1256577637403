"""Finds the tool that a model means when it does not write the name exactly."""

import re
from collections.abc import Mapping

from dist_engine.chat.json_text import decode
from dist_engine.chat.tools import Tool, arguments_schema

# What is left of an opener, or a namespace that the model has learned.
_PREFIX = re.compile(r"[\s:=-]*(?:(?:functions?|call|default_api|tools)[.:_=/]?)?")
_SUFFIX = re.compile(r"(?:\(\)|json|commentary|[?.,:])\Z")
_MAX_INDEX_DIGITS = 6
_BARE_ID = re.compile(r"\d+|(?:call|toolu|chatcmpl)[\w-]*")


def find_tool(written: str, tools: Mapping[str, Tool], is_numbered: bool = False) -> str | None:
    """The name of the tool that is meant, or None.

    With `is_numbered`, an index may follow the name, as in `functions.f:3`, `functions_f_3` or `f3`.
    """
    without_prefix = _PREFIX.sub("", written, count=1)
    for name in (written, without_prefix):
        candidates = [name, _SUFFIX.sub("", name)]
        if is_numbered:
            candidates += _without_index(name)
        for candidate in candidates:
            if candidate in tools:
                return candidate
    return None


def _without_index(name: str) -> list[str]:
    """What the name would be if an index ended it. The name can end with digits too, so each length is tried."""
    stems = []
    for num_digits in range(1, _MAX_INDEX_DIGITS + 1):
        if name[-num_digits:].isdigit():
            stem = name[:-num_digits]
            stems += [stem, stem.rstrip(":_.")]
    return stems


def is_bare_id(written: str) -> bool:
    """Whether the model has written another API's kind of id, which holds no name."""
    return bool(_BARE_ID.fullmatch(written))


def tool_for_arguments(arguments: str, tools: Mapping[str, Tool]) -> str | None:
    """The name of the one tool that takes these arguments, if there is just one."""
    value = decode(arguments)
    if not isinstance(value, dict):
        return None
    names = [name for name, tool in tools.items() if arguments_schema(tool).fits(value)]
    return names[0] if len(names) == 1 else None
