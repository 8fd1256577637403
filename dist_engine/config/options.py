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
    return "--" + name.replace("_", "-")


def is_unset(value: Any) -> bool:
    """vLLM reads an empty value, and the word None, as no value."""
    return value is None or (isinstance(value, str) and value in ("", "None"))


def choices_of(hint: Any) -> tuple[str, ...]:
    return next((get_args(each) for each in (hint, *get_args(hint)) if get_origin(each) is Literal), ())


def is_number(hint: Any) -> bool:
    inner = get_args(hint)
    return hint in (int, float) or (bool(inner) and get_origin(hint) not in (tuple, dict) and is_number(inner[0]))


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
        """Takes the values that are this class's, or refuses with all that is wrong with them."""
        if problems := cls.problems(values):
            raise Refusal("\n".join(problems))
        return cls(**cls.read(values)[0])

    @classmethod
    def problems(cls, values: Mapping[str, Any]) -> list[str]:
        return list(cls.read(values)[1].values())

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The valid values, and a message for each other one. None is the default, and text is read as a flag's."""
        types, valid, invalid = get_type_hints(cls, include_extras=True), {}, {}
        for item in (item for item in fields(cls) if item.name in values):
            name, value = item.name, values[item.name]
            if value is None and item.default is not MISSING:
                continue
            if item.default is None and is_unset(value) and name != "host":  # an empty host is every interface
                continue
            try:
                valid[name] = msgspec.convert(_parsed(item, types[name], value), types[name], strict=False)
            except (ValueError, RecursionError, msgspec.MsgspecError) as error:
                choices = choices_of(types[name])
                why = f". The choices are: {', '.join(choices)}" if choices else f": {error}"
                invalid[name] = f"{flag(name)} cannot be {value!r:.200}{why}. {item.metadata.get('help', '')}"
        return valid, invalid

    def spelled(self, name: str) -> str:
        """A setting as it would be typed, for messages."""
        value = getattr(self, name)
        return f"{flag(name)} {f'{value:g}' if isinstance(value, float) else value}"


def _parsed(item: Field[Any], hint: Any, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if item.name == "speculative_config" and isinstance(value, Mapping):  # whose model can be a path too
        return {key: os.fspath(each) if isinstance(each, os.PathLike) else each for key, each in value.items()}
    if item.name == "dtype":
        value = str(value).removeprefix("torch.")
    parse = item.metadata.get("parse") or (parse_number if is_number(hint) else None)
    return parse(value) if parse and isinstance(value, str) else value
