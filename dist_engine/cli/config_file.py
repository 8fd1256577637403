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
_NULL, _BOOL, _MERGE = (_TAG + name for name in ("null", "bool", "merge"))
_SWITCH = yaml.SafeLoader.bool_values | {"1": True, "0": False}


class _Misfit(Exception):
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


def read_config(path: str, arities: Mapping[str, Arity], problems: list[str]) -> dict[str, Any]:
    """Values as the command line would give them. Names that are not in `arities` are the caller's to refuse."""
    try:
        # Composing stops before scalars are converted: each keeps its text, beside the tag that YAML would give it.
        root = yaml.compose(Path(path).expanduser().read_bytes(), Loader=yaml.SafeLoader)
        if root is None or root.tag == _NULL:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise Refusal(f"--config {path} must map flags to values.", "For example: max-model-len: 4096")
        entries = _entries(root)
    except _Misfit as misfit:
        raise Refusal(f"--config {path}, {misfit}") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        # PyYAML's own message quotes the line, which can hold a key.
        mark = getattr(error, "problem_mark", None)
        seen = f"Line {mark.line + 1}: {getattr(error, 'problem', '')}." if mark else quote(error)
        raise Refusal(f"--config {path} cannot be read. {seen}") from None

    values: dict[str, Any] = {}
    for key, node in entries.items():
        name, _, keys = key.lstrip("-").partition(".")
        name = name.replace("-", "_")
        negated = name not in arities and arities.get(name.removeprefix("no_")) == "switch"
        name = name.removeprefix("no_") if negated else name
        try:
            if keys:
                value = values[name] if isinstance(values.get(name), dict) else {}
                put_dotted(value, keys, _json(node))
            else:
                value = _value(node, flag(name), arities.get(name, "one"))
                value = not value if negated and value is not None else value
            if values.setdefault(name, value) != value:
                raise _Misfit(node, f"{key} conflicts with an earlier {flag(name)}. Keep one.")
        except _Misfit as misfit:
            problems.append(f"--config {path}, {misfit}")
        except RecursionError:
            problems.append(f"--config {path}: {key} is nested too deeply.")
    return values


def _entries(mapping: yaml.MappingNode) -> dict[str, yaml.Node]:
    """With `<<` merged in. YAML forbids a repeated key, but PyYAML would silently keep the last."""
    own: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, node in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Misfit(key, "a value that starts with { needs quotes, unless it is JSON.")
        if key.tag == _MERGE:
            for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                if not isinstance(source, yaml.MappingNode):
                    raise _Misfit(key, "<< takes a mapping.")
                merged = _entries(source) | merged
        elif (first := own.setdefault(key.value, node)).value != node.value:
            raise _Misfit(key, f"{key.value} is already set on line {first.start_mark.line + 1}. Keep one.")
    return merged | own


def _text(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise _Misfit(node, "a word is needed here. Put it in quotes.")
    if not node.tag.startswith(_TAG):  # `api-key: !x7` is a tag on an empty value
        raise _Misfit(node, "a value that starts with ! needs quotes.")
    return None if node.tag == _NULL else node.value


def _value(node: yaml.Node, name: str, arity: Arity) -> Any:
    if arity == "switch":
        text = _text(node) if isinstance(node, yaml.ScalarNode) and node.value else ""
        if text is not None and text.lower() not in _SWITCH:
            raise _Misfit(node, f"{name} is a switch. Write true or false.")
        return None if text is None else _SWITCH[text.lower()]
    if isinstance(node, yaml.SequenceNode):
        return [text for text in map(_text, node.value) if text is not None]
    return _json(node) if isinstance(node, yaml.MappingNode) else _text(node)


def _json(node: yaml.Node) -> Any:
    """A value inside a JSON flag. Quotes keep it text."""
    if isinstance(node, yaml.MappingNode):
        return {key: _json(each) for key, each in _entries(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_json, node.value))
    text = _text(node)
    if text is None or getattr(node, "style", None):
        return text
    return _SWITCH.get(text.lower(), text) if node.tag == _BOOL else dotted_value(text)
