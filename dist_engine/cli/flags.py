"""From a vLLM-style command line, and its YAML file, to settings."""

import argparse
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field, fields
from itertools import pairwise
from typing import Any, NoReturn, get_type_hints

from dist_engine.cli.config_file import dotted_value, put_dotted, read_config_file
from dist_engine.config import vllm
from dist_engine.config.arguments import SERVE_OPTIONS, accept
from dist_engine.config.options import Options, choices_of, flag, is_number
from dist_engine.config.server import ServerSettings
from dist_engine.errors import Refusal
from dist_engine.json_log import use_json_log

# These take several words. Any other list is one word of JSON, as in vLLM.
_SEVERAL_WORDS = ("served_model_name", "api_key", "lora_modules", "lora_target_modules", "allowed_media_domains")
# --name, then any .keys into its JSON, then + if the value is a list, then any =value.
_FLAG = re.compile(r"(--[\w-]+|-[a-zA-Z]+)((?:\.[\w-]+)*)(\+?)(=.*)?", re.DOTALL)
_ARGPARSE: dict[vllm.Arity, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "one": {},
    "many": {"nargs": "+"},
    "optional": {"nargs": "?", "const": False},  # --hf-token alone asks for the saved token, which is used anyway
}


def _arity(item: Field[Any]) -> vllm.Arity:
    if item.type is bool:
        return "switch"
    return "many" if item.name in _SEVERAL_WORDS else "one"


_OUR_ARITIES = {item.name: _arity(item) for kind in SERVE_OPTIONS for item in fields(kind)}
_VLLM_ARITIES: dict[str, vllm.Arity] = {name: foreign.arity for name, foreign in vllm.FOREIGN.items()}
_VLLM_ARITIES |= dict.fromkeys((*vllm.ALIASES, *vllm.NESTED), "one")
_ARITIES = _OUR_ARITIES | _VLLM_ARITIES


class FlagParser(argparse.ArgumentParser):
    """Reads flags as vLLM spells them, and raises `Refusal` where argparse would exit."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{self.prog}: {message}", f"See {self.prog} --help.")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parse a command's words.

        A command that takes a model gets its unknown flags as `problems`, so that `given_values` can refuse them
        together with all else that is wrong.
        """
        words = list(_normalized(words))
        arguments, unknown_words = self.parse_known_args(words)
        unknown_flags = [word for word in unknown_words if re.match(r"--?[a-zA-Z]", word)]
        if unknown_words and not unknown_flags:
            self.error(f"unexpected argument {unknown_words[0]!r}")
        names = [word.partition("=")[0] for word in unknown_flags]
        arguments.problems = [_unknown(name, self._option_string_actions, f"See {self.prog} --help.") for name in names]
        if unknown_flags and not _is_sure_of_model(arguments, words, unknown_flags):
            raise Refusal("\n".join(arguments.problems))
        return arguments


def _is_sure_of_model(arguments: argparse.Namespace, words: list[str], unknown_flags: list[str]) -> bool:
    """Whether the command takes a model, and the word that was read as that is not an unknown flag's value."""
    if "named_model" not in arguments:
        return False
    return not any(word in unknown_flags and after == arguments.named_model for word, after in pairwise(words))


def _unknown(name: str, known: Iterable[str], otherwise: str) -> str:
    """The message for an unknown flag. It suggests a similar one, or else says `otherwise`."""
    if name[2:].replace("-", "_") in _ARITIES:
        return f"{name} is a flag of serve, and not of this command."
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)
    hint = f"Did you mean {close[0]}?" if close else otherwise
    return f"There is no flag {name}. {hint}"


def _normalized(words: Sequence[str]) -> Iterator[str]:
    """Underscores in a flag become dashes, and `--a.b 1 --a.c+ x,y` becomes `--a '{"b": 1, "c": ["x", "y"]}'`."""
    long_names = {short: flag(name) for name, short in vllm.SHORT.items()} | {"-O": "--compilation-config"}
    json_flags: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        match = _FLAG.fullmatch(word)
        if match is None:
            yield word
            continue
        name, keys, plus, attached = match.groups("")
        name = name.replace("_", "-")
        if not keys:
            yield name + plus + attached
            continue
        text = attached.removeprefix("=") if attached else next(remaining, "")
        value = text.split(",") if plus else dotted_value(text)
        content = json_flags.setdefault(long_names.get(name, name), {})
        put_dotted(content, keys.removeprefix("."), value)
    for name, content in json_flags.items():
        yield f"{name}={json.dumps(content)}"


class _StoreApiKeys(argparse.Action):
    """Stores --api-key. An empty one, as from an unset variable, leaves an earlier one in force."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if any(values) or self.dest not in namespace:
            setattr(namespace, self.dest, values)


def add_options(parser: FlagParser, kinds: Sequence[type[Options]]) -> None:
    """Add a flag for each setting of these classes.

    A flag that is not given leaves nothing in the namespace, so that a config file can fill it.
    """
    groups: dict[str, Any] = {}
    for kind in kinds:
        types = get_type_hints(kind)
        for item in fields(kind):
            if not item.metadata:  # `model` has no metadata: see `add_model`
                continue
            title = item.metadata["group"]
            if title not in groups:
                groups[title] = parser.add_argument_group(title)
            names = _flag_names(item.name, item.metadata["short"])
            groups[title].add_argument(*names, **_argparse_options(item, types[item.name]))


def _flag_names(name: str, short: str | None) -> list[str]:
    return [flag(name), short] if short else [flag(name)]


def _argparse_options(item: Field[Any], hint: Any) -> dict[str, Any]:
    arity = _OUR_ARITIES[item.name]
    options = {"default": argparse.SUPPRESS, "help": _help(item).replace("%", "%%"), **_ARGPARSE[arity]}
    if item.name == "api_key":
        options["action"] = _StoreApiKeys
    if arity != "switch":
        options["metavar"] = _metavar(hint)
    return options


def _help(item: Field[Any]) -> str:
    """A setting's help, with its default unless that is off or empty."""
    default = item.default
    if default is False or default in (None, "", ()):
        return item.metadata["help"]
    if default is True:
        shown = "on"
    elif isinstance(default, tuple):
        shown = " ".join(default)
    elif isinstance(default, float):
        shown = f"{default:g}"
    else:
        shown = str(default)
    return f"{item.metadata['help']} Default: {shown}."


def _metavar(hint: Any) -> str:
    choices = choices_of(hint)
    if choices:
        return "{" + ",".join(choices) + "}"
    return "N" if is_number(hint) else "VALUE"


def add_model(parser: FlagParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("--model", default=argparse.SUPPRESS, help="The same as MODEL.")


def add_serve_flags(parser: FlagParser, kinds: Sequence[type[Options]] = SERVE_OPTIONS) -> None:
    """Add the model, --config, our settings, and vLLM's other flags, which --help does not show."""
    add_model(parser)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags. The command line wins over it.")
    add_options(parser, kinds)
    for name, arity in _VLLM_ARITIES.items():
        names = _flag_names(name, vllm.SHORT.get(name))
        parser.add_argument(*names, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **_ARGPARSE[arity])


def typed_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of serve that the command line has, with their values as typed."""
    return {name: value for name, value in vars(arguments).items() if name in _ARITIES}


def given_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings from the command line and the config file, under our names, or one refusal with every blocker."""
    from dist_engine.console import log, start_log

    problems = list(arguments.problems)
    saved = _saved_values(getattr(arguments, "config", None), problems)
    typed = typed_values(arguments)
    if arguments.named_model:
        if typed.get("model", arguments.named_model) != arguments.named_model:
            problems.append(f"Two models are named: {arguments.named_model} and {typed['model']}. Drop one.")
        typed["model"] = arguments.named_model
    if "api_key" in saved and not any(typed.get("api_key", ())):  # an empty key does not replace the file's
        typed.pop("api_key", None)
    # Typed values come last, so that they also win over the file's other names for the same setting.
    values = {name: value for name, value in saved.items() if name not in typed} | typed
    if not values.get("model"):
        problems.insert(0, "No model is named. Give a name on the hub or a folder, right after the command.")
        values.pop("model", None)
    if _wants_json_log(values):
        use_json_log()
    start_log()
    accepted = accept(values, log.info, found=problems)
    if "api_key" in values and not ServerSettings.of(accepted).keys:
        log.warning("--api-key is empty and VLLM_API_KEY is not set, so requests need no key")
    return accepted


def _wants_json_log(values: dict[str, Any]) -> bool:
    """This is read before the other settings are checked, since checking them writes to the log."""
    valid, _ = ServerSettings.read(values)
    config = valid.get("logging_config")
    return config is not None and config.formatter == "json"


def _saved_values(path: str | None, problems: list[str]) -> dict[str, Any]:
    """The known flags in the --config file, if there is one. Each other adds a line to `problems`."""
    if not path:
        return {}
    known = {}
    for name, value in read_config_file(path, _ARITIES, problems).items():
        if name in _ARITIES:
            known[name] = value
        else:
            problems.append(_unknown(flag(name), map(flag, _ARITIES), f"Remove it from {path}."))
    return known
