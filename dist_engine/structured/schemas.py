"""Fits a JSON schema to what llguidance can enforce. Generators such as pydantic and zod write more than that."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from dist_engine.errors import InvalidRequest

Schema = dict[str, Any]
MAX_GRAMMAR_LENGTH = 512 * 1024
# Agents send the same tools on every turn. Schemas up to this length are examined once.
_CACHED_LENGTH = 16 * 1024
_MOST_PROBES = 1000
# With `lenient`, llguidance skips a keyword or a format that it lacks, and warns.
OPTIONS = {"coerce_one_of": True, "lenient": True}
# It has these keywords, but fails on some values: a look-ahead, overlapping patterns, a number with many digits.
_PARTLY_ENFORCED: dict[str, Any] = {"pattern": str, "patternProperties": dict} | dict.fromkeys(
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float
)
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_MAP_TO_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class FittedSchema:
    schema: Schema  # a copy that llguidance takes with `OPTIONS`
    is_complete: bool  # llguidance enforces all of the original


def fit_schema(schema: Any, owner: str, param: str, strict: bool = False) -> FittedSchema:
    """Leave out of a schema, or of its JSON text, what llguidance cannot enforce. If `strict`, refuse that instead.

    `owner` says whose schema it is.
    """
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        if len(text) > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_LENGTH}")
        fit = _fit if len(text) <= _CACHED_LENGTH else _fit.__wrapped__
        fitted, skipped = fit(text)
        result = json.loads(fitted)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The JSON schema of {owner} cannot be used: {error!s:.300}", param) from None
    if strict and skipped:
        raise InvalidRequest(f"The schema of {owner} is strict, but this cannot be enforced: {skipped}.", param)
    return FittedSchema(result, is_complete=not skipped)


def subschemas(root: Schema) -> Iterator[Schema]:
    """The schema and all within it. Each may be changed before its own parts are looked up."""
    pending: list[Any] = [root]
    while pending:
        if isinstance(schema := pending.pop(), list):
            pending += schema
        elif isinstance(schema, dict):
            yield schema
            pending += [schema.get(keyword) for keyword in _HOLD_SCHEMAS]
            pending += [list(held.values()) for held in map(schema.get, _MAP_TO_SCHEMAS) if isinstance(held, dict)]


@lru_cache(maxsize=2048)
def _fit(text: str) -> tuple[str, str]:
    """The schema's new text, and what will not be enforced."""
    root = json.loads(text)
    if not isinstance(root, dict):
        raise TypeError("it is not an object")
    for schema in subschemas(root):
        _restate(schema, root)
    failed, messages = _examine(root)
    dropped = _drop_failing_keywords(root) if failed else []
    if dropped:
        failed, messages = _examine(root)
    if failed:
        raise ValueError(" ".join(messages[0].split()))
    skipped = f"{'; '.join(dict.fromkeys([*dropped, *messages])):.500}"
    return json.dumps(root), skipped


def _examine(schema: Schema) -> tuple[bool, list[str]]:
    """True and the error, or False and the warnings."""
    grammar = {"grammars": [{"json_schema": schema | {"x-guidance": OPTIONS}}]}
    return LLMatcher.validate_grammar_with_warnings(json.dumps(grammar))


def _restate(schema: Schema, root: Schema) -> None:
    """Say in other keywords what generators write for a map."""
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    names = schema.get("propertyNames")
    if not isinstance(names, dict):
        return
    if isinstance(target := names.get("$ref"), str) and isinstance(definitions := root.get("$defs"), dict):
        names = definitions.get(target.removeprefix("#/$defs/"))
    if not isinstance(names, dict) or names.keys() - {"type", "enum", "title", "description"}:
        return
    if "enum" in names:
        if not isinstance(names["enum"], list) or schema.keys() & {"properties", "patternProperties"}:
            return
        schema["properties"] = dict.fromkeys(map(str, names["enum"]), schema.get("additionalProperties", True))
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _drop_failing_keywords(root: Schema) -> list[str]:
    """llguidance's error does not say where it is, so each keyword that may be the cause is tried alone."""
    fails: dict[str, bool] = {}
    dropped = []
    for schema in subschemas(root):
        for keyword in [name for name, kind in _PARTLY_ENFORCED.items() if isinstance(schema.get(name), kind)]:
            value = dict.fromkeys(schema[keyword], True) if keyword == "patternProperties" else schema[keyword]
            shown = f"{keyword} {json.dumps(value)}"
            if shown not in fails and len(fails) < _MOST_PROBES:
                fails[shown] = _examine({keyword: value})[0]
            if fails.get(shown):
                dropped.append(f"{shown:.100}")
                del schema[keyword]
                if keyword == "patternProperties":  # or the keys that the patterns allowed would be forbidden
                    schema.pop("additionalProperties", None)
    return dropped
