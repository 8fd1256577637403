"""Settings as dataclass fields. Flags, `LLM` arguments and the flag reference all come from those."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from dist_engine.errors import Refusal

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]


def flag(name: str) -> str:
    """A setting's flag: `--max-model-len` for `max_model_len`."""
    return "--" + name.replace("_", "-")


def is_unset(value: Any) -> bool:
    """Whether a value stands for no value. In vLLM an empty text and the word None do too."""
    return value is None or (isinstance(value, str) and value in ("", "None"))


def choices_of(hint: Any) -> tuple[str, ...]:
    """The values of a `Literal` type, which may be optional. Any other type has none."""
    for member in (hint, *get_args(hint)):
        if get_origin(member) is Literal:
            return get_args(member)
    return ()


def is_number(hint: Any) -> bool:
    """Whether a type is one number, which may be annotated or optional."""
    if hint in (int, float):
        return True
    if get_origin(hint) in (tuple, dict) or not get_args(hint):
        return False
    return is_number(get_args(hint)[0])


def parse_number(text: str) -> int | float:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    raise ValueError("that is no number")


def parse_size(text: str) -> int | float:
    """Read 4096, 32k or 32K. As in vLLM, a lower-case suffix is decimal and an upper-case one binary."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if not match:
        return parse_number(text)
    number, suffix = match.groups()
    base = 1000 if suffix.islower() else 1024
    power = {"k": 1, "m": 2, "g": 3}[suffix.lower()]
    return round(float(number) * base**power)


def parse_words(text: str) -> Any:
    """One word, or a JSON list of them."""
    return msgspec.json.decode(text) if text.startswith("[") else [text]


def option(default: Any, group: str, help: str, short: str = "", parse: Callable[[str], Any] | None = None) -> Any:
    """A setting's field. `group` is its heading in --help, `short` its short flag, and `parse` reads it from text."""
    return field(default=default, metadata={"group": group, "help": help, "short": short, "parse": parse})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of a dataclass whose fields are made by `option`."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Takes the values that are this class's, or refuses with all that is wrong with them."""
        problems = cls.problems(values)
        if problems:
            raise Refusal("\n".join(problems))
        valid, _ = cls.read(values)
        return cls(**valid)

    @classmethod
    def problems(cls, values: Mapping[str, Any]) -> list[str]:
        """A message for each thing that is wrong. A subclass adds the rules that a type cannot state."""
        _, invalid = cls.read(values)
        return list(invalid.values())

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The valid values, and a message for each other one. Text is parsed as it is on the command line."""
        types = get_type_hints(cls, include_extras=True)
        valid = {}
        invalid = {}
        for item in fields(cls):
            name = item.name
            if name not in values or _means_default(item, values[name]):
                continue
            try:
                valid[name] = msgspec.convert(_parsed(item, types[name], values[name]), types[name], strict=False)
            except (ValueError, RecursionError, msgspec.MsgspecError) as error:
                choices = choices_of(types[name])
                why = f". The choices are: {', '.join(choices)}" if choices else f": {error}"
                invalid[name] = f"{flag(name)} cannot be {values[name]!r:.200}{why}. {item.metadata.get('help', '')}"
        return valid, invalid

    def spelled(self, name: str) -> str:
        """A setting as it would be typed, for messages."""
        value = getattr(self, name)
        shown = f"{value:g}" if isinstance(value, float) else value
        return f"{flag(name)} {shown}"


def _means_default(item: Field[Any], value: Any) -> bool:
    if value is None:
        return item.default is not MISSING
    if item.name == "host":  # an empty host is every interface
        return False
    return item.default is None and is_unset(value)


def _parsed(item: Field[Any], hint: Any, value: Any) -> Any:
    """The value in the plain form that its type is checked on: text is parsed, and a path becomes text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if item.name == "speculative_config" and isinstance(value, Mapping):  # whose model can be a path too
        return {key: os.fspath(inner) if isinstance(inner, os.PathLike) else inner for key, inner in value.items()}
    if item.name == "dtype":
        value = str(value).removeprefix("torch.")
    if not isinstance(value, str):
        return value
    parse = item.metadata.get("parse")
    if parse:
        return parse(value)
    return parse_number(value) if is_number(hint) else value
