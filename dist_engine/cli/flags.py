"""From a vLLM-style command line, and its YAML file, to settings."""

import argparse
import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from dist_engine.config import vllm
from dist_engine.config.options import Options, flag
from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal, quote

T = TypeVar("T", bound=Options)
SERVE_OPTIONS: tuple[type[Options], ...] = (Settings, ApiSettings, ServerSettings)
_FOREIGN = (*vllm.IDLE_SWITCHES, *vllm.IDLE_FLAGS, *vllm.LIMITED, *vllm.LACKING, *vllm.RENAMED)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{self.prog}: {message}", f"See {self.prog} --help.")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        known, unknown = self.parse_known_args(list(_normalized(words)))
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            raise _unknown(flags[0], list(self._option_string_actions), f"See {self.prog} --help.")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}")
        return known


def _unknown(name: str, known: Sequence[str], otherwise: str) -> Refusal:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    return Refusal(f"There is no flag {name}.", f"Did you mean {close[0]}?" if close else otherwise)


def _normalized(words: Sequence[str]) -> Iterator[str]:
    """Underscores in a flag become dashes, and `--a.b 1 --a.c 2` becomes `--a '{"b": 1, "c": 2}'`."""
    dotted: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        match = re.fullmatch(r"(--[\w-]+|-cc|-O)((?:\.[\w-]+)*)(=.*)?", word, re.DOTALL)
        if match is None:
            yield word
        elif not match[2]:
            yield match[1].replace("_", "-") + (match[3] or "")
        else:
            value = match[3][1:] if match[3] else next(remaining, "")
            *parents, key = match[2][1:].replace("-", "_").split(".")
            target = dotted.setdefault(match[1].replace("_", "-").replace("-O", "-cc"), {})
            for parent in parents:
                if not isinstance(target.get(parent), dict):
                    target[parent] = {}
                target = target[parent]
            target[key] = value
            with suppress(ValueError):
                target[key] = json.loads(value)
    for name, content in dotted.items():
        yield from (name, json.dumps(content))


def describe(item: Field[Any]) -> str:
    default = " ".join(item.default) if isinstance(item.default, tuple) else item.default
    shown = "on" if default is True else f"{default:g}" if isinstance(default, float) else default
    return item.metadata["help"] + ("" if default in (None, "", ()) or default is False else f" Default: {shown}.")


def add_options(parser: Parser, kinds: Sequence[type[Options]], only: Sequence[str] = ()) -> None:
    """A flag that is not given leaves nothing in the namespace, so that a config file can fill it."""
    groups: dict[str, Any] = {}
    for kind in kinds:
        types = get_type_hints(kind)
        for item in (item for item in fields(kind) if item.metadata and (not only or item.name in only)):
            title, names = item.metadata["group"], filter(None, (flag(item.name), item.metadata["short"]))
            if title not in groups:
                groups[title] = parser.add_argument_group(title)
            options = {"default": argparse.SUPPRESS, "help": describe(item).replace("%", "%%")}
            groups[title].add_argument(*names, **options, **_shape(types[item.name], item.default))


def _shape(hint: Any, default: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    choices = next((get_args(each) for each in (hint, *get_args(hint)) if get_origin(each) is Literal), ())
    number = bool({int, float} & {hint, *get_args(hint)})
    metavar = "{" + ",".join(choices) + "}" if choices else "N" if number else "VALUE"
    return {"metavar": metavar} | ({"nargs": "+"} if default == () else {})


def add_model(parser: Parser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("--model", default=argparse.SUPPRESS, help="The same as MODEL.")


def add_serve_flags(parser: Parser, kinds: Sequence[type[Options]] = SERVE_OPTIONS) -> None:
    add_model(parser)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags. The command line wins over it.")
    add_options(parser, kinds)
    for name in _FOREIGN:
        shape: dict[str, Any] = {}
        if name in vllm.IDLE_SWITCHES or (name in vllm.LACKING and name.startswith(("enable_", "trust_", "headless"))):
            shape = {"action": argparse.BooleanOptionalAction}
        elif name in vllm.LACKING or name == "cudagraph_capture_sizes":
            shape = {"nargs": "*"}
        names = filter(None, (flag(name), vllm.SHORT.get(name)))
        parser.add_argument(*names, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)


def given_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings from the command line and the config file, under our names."""
    from dist_engine.engine.console import log, start_log

    known = {item.name for kind in SERVE_OPTIONS for item in fields(kind)} | set(_FOREIGN)
    values = _read_config(arguments.config, known) if getattr(arguments, "config", None) else {}
    values |= {name: value for name, value in vars(arguments).items() if name in known}
    if arguments.named_model:
        if getattr(arguments, "model", arguments.named_model) != arguments.named_model:
            raise Refusal(f"Two models are named: {arguments.named_model} and {arguments.model}.", "Drop one.")
        values["model"] = arguments.named_model
    start_log()
    values = vllm.translate(values, log.info)
    if not values.get("model"):
        raise Refusal("No model is named.", "Give a name on the hub or a folder, right after the command.")
    return values


def build(kind: type[T], values: Mapping[str, Any]) -> T:
    return kind.of({item.name: values[item.name] for item in fields(kind) if item.name in values})


def _read_config(path: str, known: set[str]) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"--config {path} cannot be read. {quote(error)}") from None
    if not isinstance(content, dict):
        raise Refusal(f"--config {path} must map flags to values.", "For example: max-model-len: 4096")
    values = {}
    for key, value in content.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name.removeprefix("no_") in known - {name} and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name not in known:
            raise _unknown(flag(name), list(map(flag, known)), f"Remove it from {path}.")
        # Numbers go the way of the command line's text, so that a key or a model's name can be all digits.
        values[name] = str(value) if type(value) in (int, float) else value
    return values
