"""Limits on a client's JSON, checked before it is parsed. They hold for a body, and for JSON in any of its strings.

Parsing, and each later copy of the result, lets no other thread run. The limits keep that to about a tenth of a second.
"""

import numpy as np

from dist_engine.errors import InvalidRequest

MAX_NESTING = 64
MAX_CONTAINERS = 200_000
MAX_STRINGS = 300_000
MAX_VALUES = 2_000_000


def check_json_limits(text: bytes | bytearray | str, name: str | None = None) -> None:
    """Refuse JSON text that is past a limit. `name` is the field that holds it, if it is not the whole body."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    is_short = len(data) <= 2 * MAX_STRINGS  # a string takes two characters at least
    if is_short and data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return

    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(without_escapes, dtype=np.uint8)
    is_quote = characters == ord('"')
    is_in_string = np.logical_xor.accumulate(is_quote)
    outside_strings = characters[~is_in_string]
    folded = outside_strings | 0x20  # this bit turns [ and ] into { and }
    brackets = folded[(folded == ord("{")) | (folded == ord("}"))]
    is_opening = brackets == ord("{")

    subject = name or "The request"
    for count, limit, what in (
        (np.count_nonzero(is_opening), MAX_CONTAINERS, "lists and objects"),
        (np.count_nonzero(is_quote) // 2, MAX_STRINGS, "strings and keys"),
        (np.count_nonzero(outside_strings == ord(",")) + 1, MAX_VALUES, "values"),
    ):
        if count > limit:
            raise InvalidRequest(f"{subject} has more than {limit} {what}.", name)

    depths = np.where(is_opening[: 2 * MAX_CONTAINERS], 1, -1).cumsum()
    if depths.max(initial=0) > MAX_NESTING:
        raise InvalidRequest(f"{subject} is nested more than {MAX_NESTING} levels deep.", name)
