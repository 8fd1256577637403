"""Checks a command's or an `LLM`'s arguments, in vLLM's names or ours. One refusal lists all that is wrong."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

import msgspec

from dist_engine.config import vllm
from dist_engine.config.engine import resolve
from dist_engine.config.options import Options, flag, is_unset
from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

SERVE_OPTIONS: tuple[type[Options], ...] = (Settings, ApiSettings, ServerSettings)


def engine_settings(values: Mapping[str, Any], note: Callable[[str], None]) -> Settings:
    """The settings that the keyword arguments of `LLM` ask for."""
    return Settings.of(accept(values, note, [Settings]))


def accept(
    values: Mapping[str, Any],
    note: Callable[[str], None],
    kinds: Sequence[type[Options]] = SERVE_OPTIONS,
    found: Sequence[str] = (),
) -> dict[str, Any]:
    """The values under our names, all valid. `note` gets a line for each flag that changes nothing.

    `found` holds the problems that the caller has met, which join the refusal.
    """
    ours: dict[str, Any] = {}
    problems = list(found)
    notes = []
    for name, value in _under_our_names(values, problems):
        foreign = vllm.FOREIGN.get(name)
        if foreign is None:
            ours[name] = value
        elif value is False and name in vllm.CANNOT_BE_OFF:
            problems.append(f"{flag(name)} cannot be turned off. {vllm.CANNOT_BE_OFF[name]}")
        elif foreign.ignored:
            notes.append(f"{flag(name)} changes nothing here: {foreign.text}")
        elif _asks_for_nothing(name, value):
            notes.append(f"{flag(name)} changes nothing here: it is what the engine does anyway")
        else:
            # The value is shown only if another would have been accepted.
            shown = f" {value}" if foreign.unless and foreign.arity != "switch" else ""
            problems.append(f"{flag(name)}{shown} is not supported. {foreign.text}")

    known = [item.name for kind in kinds for item in fields(kind)]
    problems += [_unknown(name, known) for name in ours if name not in known]
    for kind in kinds:
        problems += kind.problems(ours)
    if problems:
        raise Refusal("\n".join([*_model_problems(ours), *problems]))
    for line in notes:
        note(line)
    return ours


def _under_our_names(values: Mapping[str, Any], problems: list[str]) -> Iterator[tuple[str, Any]]:
    """The values that are set, with aliases renamed and vLLM's JSON flags taken apart. Appends to `problems`."""
    for name, value in values.items():
        if name not in vllm.ALIASES and name not in vllm.NESTED:
            if value is not None or name == "model":
                yield name, value
            continue
        is_vllm_default = name == "data_parallel_backend" and value == "mp"  # which it is even on Ray
        if is_unset(value) or is_vllm_default:
            continue
        if name in vllm.ALIASES:
            yield vllm.ALIASES[name], value
        else:
            content = _decoded(value)
            our_names = vllm.NESTED[name]
            if isinstance(content, Mapping) and content.keys() <= our_names.keys():
                for key, nested_value in content.items():
                    yield our_names[key], nested_value
            else:
                problems.append(f"{flag(name)} {value} is not supported. It can set only: {', '.join(our_names)}.")


def _unknown(name: str, known: Sequence[str]) -> str:
    """The message for a name that is not among the `known` ones."""
    if any(item.name == name for kind in SERVE_OPTIONS for item in fields(kind)):
        return f"The setting {name!r} is for the server only."
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"There is no setting {name!r}.{hint}"


def _decoded(value: Any) -> Any:
    """The content of a JSON text. Any other value stays as it is."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value)
    return value


def _asks_for_nothing(name: str, value: Any) -> bool:
    """Whether this value of an unsupported flag describes what the engine does anyway."""
    if is_unset(value) or value in (False, []):
        return True
    text = str(value).replace("'", '"')  # a list of words then reads as its JSON does
    return text.lower() in vllm.FOREIGN[name].unless


def _model_problems(values: Mapping[str, Any]) -> list[str]:
    """What the engine would refuse once the flags were fixed. It comes first, since no flag can fix a model."""
    valid, invalid = Settings.read(values)
    if not valid.get("model"):
        return []
    settings = Settings(**valid)
    try:
        resolve(settings, "cpu")
    except Refusal as refusal:
        # A default that stands in for a bad value is not the user's mistake.
        stand_ins = [settings.spelled(name) for name in invalid]
        return [line for line in str(refusal).splitlines() if not any(stand_in in line for stand_in in stand_ins)]
    return []
