"""Reads --config. A value means what it would on the command line, so YAML's own numbers and dates are not used."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from dist_engine.config.options import flag, parse_size
from dist_engine.config.vllm import Arity
from dist_engine.errors import Refusal, quote

_TAG = "tag:yaml.org,2002:"
_NULL = f"{_TAG}null"
_BOOL = f"{_TAG}bool"
_MERGE = f"{_TAG}merge"
_SWITCH = yaml.SafeLoader.bool_values | {"1": True, "0": False}


class _BadEntry(Exception):
    """A mistake on one line of the file."""

    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def put_dotted(content: dict[str, Any], path: str, value: Any) -> None:
    """Set content["a"]["b"] for the path a.b."""
    *parents, key = path.replace("-", "_").split(".")
    for parent in parents:
        if not isinstance(content.get(parent), dict):
            content[parent] = {}
        content = content[parent]
    content[key] = value


def dotted_value(text: str) -> Any:
    """What `--flag.key TEXT` puts into the flag's JSON: JSON, a boolean or a number as people type them, or text."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    if text.lower() in ("true", "false"):  # as text, False would count as true
        return text.lower() == "true"
    if re.match(r"[-+]?(?!0\d)[\d.]", text):  # 007 is a name
        with suppress(ValueError):
            return parse_size(text)
    return text


def read_config_file(path: str, arities: Mapping[str, Arity], problems: list[str]) -> dict[str, Any]:
    """The file's values, as the command line would give them. A bad entry adds a line to `problems`.

    Names that are not in `arities` are the caller's to refuse.
    """
    values: dict[str, Any] = {}
    for key, node in _top_level_entries(path).items():
        try:
            _add_entry(values, key, node, arities)
        except _BadEntry as error:
            problems.append(f"--config {path}, {error}")
        except RecursionError:
            problems.append(f"--config {path}: {key} is nested too deeply.")
    return values


def _top_level_entries(path: str) -> dict[str, yaml.Node]:
    try:
        # Composing stops before scalars are converted: each keeps its text, beside the tag that YAML would give it.
        root = yaml.compose(Path(path).expanduser().read_bytes(), Loader=yaml.SafeLoader)
        if root is None or root.tag == _NULL:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise Refusal(f"--config {path} must map flags to values.", "For example: max-model-len: 4096")
        return _entries(root)
    except _BadEntry as error:
        raise Refusal(f"--config {path}, {error}") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        # PyYAML's own message quotes the line, which can hold a key.
        mark = getattr(error, "problem_mark", None)
        seen = f"Line {mark.line + 1}: {getattr(error, 'problem', '')}." if mark else quote(error)
        raise Refusal(f"--config {path} cannot be read. {seen}") from None


def _add_entry(values: dict[str, Any], key: str, node: yaml.Node, arities: Mapping[str, Arity]) -> None:
    """Add one entry, whose key is `flag`, `no-flag` for a switch, or `flag.key` for a part of a JSON flag."""
    name, _, dotted_path = key.lstrip("-").partition(".")
    name = name.replace("-", "_")
    negated = name not in arities and arities.get(name.removeprefix("no_")) == "switch"
    if negated:
        name = name.removeprefix("no_")
    if dotted_path:
        value = values[name] if isinstance(values.get(name), dict) else {}
        put_dotted(value, dotted_path, _json(node))
    else:
        value = _value(node, flag(name), arities.get(name, "one"))
        if negated and value is not None:
            value = not value
    if name not in values:
        values[name] = value
    elif values[name] != value:
        raise _BadEntry(node, f"{key} conflicts with an earlier {flag(name)}. Keep one.")


def _entries(mapping: yaml.MappingNode) -> dict[str, yaml.Node]:
    """A mapping's entries, with `<<` merged in. A key with two values is refused, where PyYAML would keep the last."""
    direct: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, node in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _BadEntry(key, "a value that starts with { needs quotes, unless it is JSON.")
        if key.tag == _MERGE:
            sources = node.value if isinstance(node, yaml.SequenceNode) else [node]
            for source in sources:
                if not isinstance(source, yaml.MappingNode):
                    raise _BadEntry(key, "<< takes a mapping.")
                merged = _entries(source) | merged
            continue
        first = direct.setdefault(key.value, node)
        if first.value != node.value:
            raise _BadEntry(key, f"{key.value} is already set on line {first.start_mark.line + 1}. Keep one.")
    return merged | direct


def _text(node: yaml.Node) -> str | None:
    """A scalar as it was written, or None for YAML's null."""
    if not isinstance(node, yaml.ScalarNode):
        raise _BadEntry(node, "a word is needed here. Put it in quotes.")
    if not node.tag.startswith(_TAG):  # `api-key: !x7` is a tag on an empty value
        raise _BadEntry(node, "a value that starts with ! needs quotes.")
    return None if node.tag == _NULL else node.value


def _value(node: yaml.Node, name: str, arity: Arity) -> Any:
    """A flag's value: a boolean for a switch, and else a list of words, JSON or a word."""
    if arity == "switch":
        return _switch(node, name)
    if isinstance(node, yaml.SequenceNode):
        return [text for text in map(_text, node.value) if text is not None]
    if isinstance(node, yaml.MappingNode):
        return _json(node)
    return _text(node)


def _switch(node: yaml.Node, name: str) -> bool | None:
    if isinstance(node, yaml.ScalarNode) and node.value:
        text = _text(node)
        if text is None:
            return None
        if text.lower() in _SWITCH:
            return _SWITCH[text.lower()]
    raise _BadEntry(node, f"{name} is a switch. Write true or false.")


def _json(node: yaml.Node) -> Any:
    """A value inside a JSON flag. Quotes keep it text."""
    if isinstance(node, yaml.MappingNode):
        return {key: _json(child) for key, child in _entries(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_json, node.value))
    text = _text(node)
    is_quoted = getattr(node, "style", None)
    if text is None or is_quoted:
        return text
    if node.tag == _BOOL:
        return _SWITCH.get(text.lower(), text)
    return dotted_value(text)
