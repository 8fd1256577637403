"""From a vLLM-style command line, and its YAML file, to settings."""

import argparse
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field, fields
from itertools import pairwise
from typing import Any, NoReturn, get_type_hints

from dist_engine.cli.config_file import dotted_value, put_dotted, read_config
from dist_engine.config import vllm
from dist_engine.config.arguments import SERVE_OPTIONS, accept
from dist_engine.config.options import Options, choices_of, flag, is_number
from dist_engine.config.server import ServerSettings
from dist_engine.errors import Refusal

# These take several words. Any other list is one word of JSON, as in vLLM.
_SEVERAL_WORDS = ("served_model_name", "api_key")
_OURS: dict[str, vllm.Arity] = {
    item.name: "switch" if item.type is bool else "many" if item.name in _SEVERAL_WORDS else "one"
    for kind in SERVE_OPTIONS
    for item in fields(kind)
}
_THEIRS: dict[str, vllm.Arity] = {name: foreign.arity for name, foreign in vllm.FOREIGN.items()}
_THEIRS |= dict.fromkeys((*vllm.ALIASES, *vllm.NESTED), "one")
_ARITIES = _OURS | _THEIRS
_ARGPARSE: dict[vllm.Arity, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "one": {},
    "many": {"nargs": "+"},
    "optional": {"nargs": "?", "const": False},  # --hf-token alone asks for the saved token, which is used anyway
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{self.prog}: {message}", f"See {self.prog} --help.")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """A command that takes a model gets its unknown flags as `problems`, for `given_values` to refuse."""
        words = list(_normalized(words))
        known, unknown = self.parse_known_args(words)
        flags = [word for word in unknown if re.match(r"--?[a-zA-Z]", word)]
        if unknown and not flags:
            self.error(f"unexpected argument {unknown[0]!r}")
        otherwise = f"See {self.prog} --help."
        known.problems = [_unknown(word.partition("=")[0], self._option_string_actions, otherwise) for word in flags]
        # What follows an unknown flag can be its value, and then it is no model.
        unsure = any(word in flags and after == getattr(known, "named_model", None) for word, after in pairwise(words))
        if flags and (unsure or "named_model" not in known):
            raise Refusal("\n".join(known.problems))
        return known


def _unknown(name: str, known: Iterable[str], otherwise: str) -> str:
    if name[2:].replace("-", "_") in _ARITIES:
        return f"{name} is a flag of serve, and not of this command."
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)
    return f"There is no flag {name}. " + (f"Did you mean {close[0]}?" if close else otherwise)


def _normalized(words: Sequence[str]) -> Iterator[str]:
    """Underscores in a flag become dashes, and `--a.b 1 --a.c+ x,y` becomes `--a '{"b": 1, "c": ["x", "y"]}'`."""
    long_names = {short: flag(name) for name, short in vllm.SHORT.items()} | {"-O": "--compilation-config"}
    dotted: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        match = re.fullmatch(r"(--[\w-]+|-[a-zA-Z]+)((?:\.[\w-]+)*)(\+?)(=.*)?", word, re.DOTALL)
        if match is None:
            yield word
            continue
        name, keys, listed, attached = match.groups("")
        name = name.replace("_", "-")
        if keys:
            text = attached[1:] if attached else next(remaining, "")
            value = text.split(",") if listed else dotted_value(text)
            put_dotted(dotted.setdefault(long_names.get(name, name), {}), keys[1:], value)
        else:
            yield name + listed + attached
    for name, content in dotted.items():
        yield f"{name}={json.dumps(content)}"


class _Keys(argparse.Action):
    """An empty --api-key, as from an unset variable, leaves an earlier one in force."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if any(values) or self.dest not in namespace:
            setattr(namespace, self.dest, values)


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
            options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": describe(item).replace("%", "%%")}
            options |= _ARGPARSE[_OURS[item.name]] | ({"action": _Keys} if item.name == "api_key" else {})
            if _OURS[item.name] != "switch":
                options["metavar"] = _metavar(types[item.name])
            groups[title].add_argument(*names, **options)


def _metavar(hint: Any) -> str:
    choices = choices_of(hint)
    return "{" + ",".join(choices) + "}" if choices else "N" if is_number(hint) else "VALUE"


def add_model(parser: Parser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("--model", default=argparse.SUPPRESS, help="The same as MODEL.")


def add_serve_flags(parser: Parser, kinds: Sequence[type[Options]] = SERVE_OPTIONS) -> None:
    add_model(parser)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags. The command line wins over it.")
    add_options(parser, kinds)
    for name, arity in _THEIRS.items():
        names = filter(None, (flag(name), vllm.SHORT.get(name)))
        parser.add_argument(*names, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **_ARGPARSE[arity])


def given_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings from the command line and the config file, under our names, or one refusal with every blocker."""
    from dist_engine.console import log, start_log

    problems, saved = list(arguments.problems), {}
    if path := getattr(arguments, "config", None):
        saved = read_config(path, _ARITIES, problems)
        for name in [name for name in saved if name not in _ARITIES]:
            problems.append(_unknown(flag(name), map(flag, _ARITIES), f"Remove it from {path}."))
            del saved[name]
    typed = {name: value for name, value in vars(arguments).items() if name in _ARITIES}
    if arguments.named_model and typed.setdefault("model", arguments.named_model) != arguments.named_model:
        problems.append(f"Two models are named: {arguments.named_model} and {typed['model']}. Drop one.")
        typed["model"] = arguments.named_model
    if "api_key" in saved and not any(typed.get("api_key", ())):
        typed.pop("api_key", None)
    # Typed values come last, so that they also win over the file's other names for the same setting.
    values = {name: value for name, value in saved.items() if name not in typed} | typed
    if not values.get("model"):
        problems.insert(0, "No model is named. Give a name on the hub or a folder, right after the command.")
        values.pop("model", None)
    start_log()
    accepted = accept(values, log.info, found=problems)
    if "api_key" in values and not ServerSettings.of(accepted).keys:
        log.warning("--api-key is empty and VLLM_API_KEY is not set, so requests need no key")
    return accepted
