"""From the values of a launch, in vLLM's names or ours, to settings, or to one refusal with every blocker."""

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
    """For the keyword arguments of `LLM`."""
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
    problems, notes = list(found), []
    for name, value in _renamed(values, problems):
        foreign = vllm.FOREIGN.get(name)
        if foreign is None:
            ours[name] = value
        elif value is False and name in vllm.CANNOT_BE_OFF:
            problems.append(f"{flag(name)} cannot be turned off. {vllm.CANNOT_BE_OFF[name]}")
        elif foreign.ignored or _asks_for_nothing(name, value):
            why = foreign.text if foreign.ignored else "it is what the engine does anyway"
            notes.append(f"{flag(name)} changes nothing here: {why}")
        else:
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


def _renamed(values: Mapping[str, Any], problems: list[str]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if name not in vllm.ALIASES and name not in vllm.NESTED:
            if value is not None or name == "model":
                yield name, value
        elif is_unset(value) or (name, value) == ("data_parallel_backend", "mp"):  # vLLM's default, even on Ray
            continue
        elif name in vllm.ALIASES:
            yield vllm.ALIASES[name], value
        else:
            content, known = _decoded(value), vllm.NESTED[name]
            if isinstance(content, Mapping) and content.keys() <= known.keys():
                yield from ((known[key], each) for key, each in content.items())
            else:
                problems.append(f"{flag(name)} {value} is not supported. It can set only: {', '.join(known)}.")


def _unknown(name: str, known: Sequence[str]) -> str:
    if any(item.name == name for kind in SERVE_OPTIONS for item in fields(kind)):
        return f"The setting {name!r} is for the server only."
    close = difflib.get_close_matches(name, known, n=1)
    return f"There is no setting {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")


def _decoded(value: Any) -> Any:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(value) if isinstance(value, str) else value
    return value


def _asks_for_nothing(name: str, value: Any) -> bool:
    if name == "limit_mm_per_prompt" and isinstance(limits := _decoded(value), Mapping):
        return bool(limits) and all(limit in (0, {"count": 0}) for limit in limits.values())
    text = str(value).replace("'", '"')  # a list of words then reads as its JSON does
    return is_unset(value) or value in (False, []) or text.lower() in vllm.FOREIGN[name].unless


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
        return [line for line in str(refusal).splitlines() if not any(each in line for each in stand_ins)]
    return []
