"""Terminals for the constraints on a string that is written bare. llguidance knows them only in JSON's strings."""

import re
from typing import Any

from llguidance import LLMatcher, regex_to_lark

_MAX_PATTERN_LENGTH = 4096
_ANYTHING = "(?s:.*)"
_CASE_FLAG = re.compile(r"(\(\?[a-zA-Z-]*)i")
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# The regular expression of each value of `format` that is enforced.
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
}


def pattern_terminal(pattern: Any) -> str | None:
    """The terminal for the strings in which a schema's `pattern` is found, or None if llguidance cannot match it."""
    if not isinstance(pattern, str) or len(pattern) > _MAX_PATTERN_LENGTH:
        return None
    before = _ANYTHING
    after = _ANYTHING
    if pattern.startswith("^"):
        pattern = pattern[1:]
        before = ""
    if pattern.endswith("$") and not pattern.endswith("\\$"):
        pattern = pattern[:-1]
        after = ""
    terminal = f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
    # Folding the case of wide classes takes seconds, and nothing limits that here. So the terminal is validated with
    # another flag in place of `i`.
    probe = _CASE_FLAG.sub(r"\1U", terminal)
    mistake = LLMatcher.validate_grammar(f"start: {probe}")
    return None if mistake else terminal
