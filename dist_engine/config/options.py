"""Settings as dataclass fields. Flags, `LLM` arguments and the flag reference all come from those."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Self, get_type_hints

import msgspec
from msgspec import Meta

from dist_engine.errors import Refusal

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_size(text: str) -> int:
    """Read 4096, 32k or 32K. As in vLLM, a lower-case suffix is decimal and an upper-case one binary."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if not match:
        return int(text)
    number, suffix = match.groups()
    return round(float(number) * (1000 if suffix.islower() else 1024) ** ("kmg".index(suffix.lower()) + 1))


def parse_words(text: str) -> Any:
    """One word, or a JSON list of them."""
    return msgspec.json.decode(text) if text.startswith("[") else [text]


def option(default: Any, group: str, help: str, short: str = "", parse: Callable[[str], Any] | None = None) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "short": short, "parse": parse})


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Check names, types and ranges. None stands for the default, and text is parsed as a flag's is."""
        known, types = {item.name: item for item in fields(cls)}, get_type_hints(cls, include_extras=True)
        checked = {}
        for name, value in values.items():
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                raise Refusal(f"There is no setting {name!r}.", f"Did you mean {close[0]!r}?" if close else "")
            if value is None and name != "model":
                continue
            if isinstance(value, os.PathLike) or name == "dtype":
                value = str(value).removeprefix("torch.") if name == "dtype" else os.fspath(value)
            parse = known[name].metadata.get("parse")
            try:
                parsed = parse(value) if parse and isinstance(value, str) else value
                checked[name] = msgspec.convert(parsed, types[name], strict=False)
            except (ValueError, msgspec.MsgspecError) as error:
                hint = known[name].metadata.get("help", "")
                raise Refusal(f"{flag(name)} cannot be {value!r}: {error}.", hint) from None
        return cls(**checked)

    def spelled(self, name: str) -> str:
        """A setting as it would be typed, for messages."""
        value = getattr(self, name)
        return f"{flag(name)} {f'{value:g}' if isinstance(value, float) else value}"
