"""A custom tool takes plain text. The model writes it as the JSON `{"input": "..."}`, which this unwraps."""

import json
import re

import msgspec

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_CLOSING = re.compile(r'"\s*\}\s*\Z')
# The part of a JSON string that can be decoded already. It ends before a quote, or an escape that is not complete.
_DECODABLE = re.compile(
    r"""(?: [^"\\]+
          | \\["\\/bfnrt]
          | \\u [dD][89abAB][0-9a-fA-F]{2} \\u [dD][c-fC-F][0-9a-fA-F]{2}  # a surrogate pair
          | \\u (?![dD][89a-fA-F]) [0-9a-fA-F]{4}
        )*+""",
    re.VERBOSE,
)


class CustomInput:
    """Decodes the input while the model writes it."""

    def __init__(self) -> None:
        self._pending = ""  # JSON that is not decoded yet
        self._in_string = False
        self._decoded: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._decoded)

    def feed(self, piece: str) -> str:
        """Take the next piece of the arguments, and return the text that it adds."""
        self._pending += piece
        if not self._in_string:
            opening = _OPENING.match(self._pending)
            if opening is None:
                return ""
            self._pending = self._pending[opening.end() :]
            self._in_string = True
        decodable = _DECODABLE.match(self._pending)
        assert decodable is not None  # it also matches nothing
        self._pending = self._pending[decodable.end() :]
        self._decoded.append(json.loads(f'"{decodable[0]}"', strict=False))
        return self._decoded[-1]

    def finish(self, arguments: str, cut_off: bool) -> str:
        """Return the rest of the text, given all the arguments. Where the model has slipped, none of it is lost."""
        try:
            value = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            value = None
        if cut_off:
            rest = ""
        elif not self._in_string:
            rest = _only_string(value, otherwise=arguments)
        elif value is None:  # such as a quote that is not escaped
            rest = _CLOSING.sub("", self._pending)
        else:
            rest = ""
        self._decoded.append(rest)
        return rest


def _only_string(value: object, otherwise: str) -> str:
    """The input in arguments that have another key first, another name for it, or no object around it."""
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("input")
    return value if isinstance(value, str) else otherwise
