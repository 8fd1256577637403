"""Fits a JSON schema to what llguidance can enforce. Generators such as pydantic and zod write more than that."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher

from dist_engine.chat.schema import NUMBER_KEYWORDS, Schema
from dist_engine.errors import InvalidRequest

MAX_GRAMMAR_LENGTH = 512 * 1024
# Agents send the same tools on every turn. Schemas up to this length are examined once.
_CACHED_LENGTH = 16 * 1024
_MAX_PROBES = 1000
# With `lenient`, llguidance skips a keyword or a format that it lacks, and warns.
OPTIONS = {"coerce_one_of": True, "lenient": True}
# Keywords that llguidance has, but fails on for some values: a look-ahead, overlapping patterns, a number with many
# digits. Each maps to the type of its value.
_PARTLY_ENFORCED: dict[str, Any] = {
    "pattern": str,
    "patternProperties": dict,
    **dict.fromkeys(NUMBER_KEYWORDS, int | float),
}
# Keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class FittedSchema:
    schema: Schema  # a copy that llguidance takes with `OPTIONS`
    is_complete: bool  # llguidance enforces all of the original


class _Validation(NamedTuple):
    failed: bool
    messages: list[str]  # the error if it failed, and else the warnings


def fit_schema(schema: Any, owner: str, param: str, strict: bool = False) -> FittedSchema:
    """Leave out of a schema, or of its JSON text, what llguidance cannot enforce. If `strict`, refuse that instead.

    Error messages call it the schema of `owner`, and name the request's field `param`.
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
    """The schema and all schemas within it. The caller may change each one before its children are looked up."""
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict):
            yield schema
            pending += [schema.get(keyword) for keyword in _SCHEMA_KEYWORDS]
            for keyword in _SCHEMA_MAP_KEYWORDS:
                children = schema.get(keyword)
                if isinstance(children, dict):
                    pending.append(list(children.values()))


@lru_cache(maxsize=2048)
def _fit(text: str) -> tuple[str, str]:
    """Returns the fitted schema's text, and a description of what will not be enforced."""
    root = json.loads(text)
    if not isinstance(root, dict):
        raise TypeError("it is not an object")
    for schema in subschemas(root):
        _rewrite_keywords(schema, root)
    failed, messages = _validate(root)
    dropped = _drop_failing_keywords(root) if failed else []
    if dropped:
        failed, messages = _validate(root)
    if failed:
        raise ValueError(" ".join(messages[0].split()))
    skipped = "; ".join(dict.fromkeys([*dropped, *messages]))
    return json.dumps(root), skipped[:500]


def _validate(schema: Schema) -> _Validation:
    grammar = {"grammars": [{"json_schema": schema | {"x-guidance": OPTIONS}}]}
    return _Validation(*LLMatcher.validate_grammar_with_warnings(json.dumps(grammar)))


def _rewrite_keywords(schema: Schema, root: Schema) -> None:
    """Replace `uniqueItems` and `propertyNames`, which llguidance lacks, where other keywords can say the same."""
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    names = schema.get("propertyNames")
    if not isinstance(names, dict):
        return
    target = names.get("$ref")
    definitions = root.get("$defs")
    if isinstance(target, str) and isinstance(definitions, dict):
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
    """Delete the keywords on which llguidance fails, and return a description of each.

    llguidance's error does not say where it is, so each keyword that may be the cause is validated alone.
    """
    fails: dict[str, bool] = {}  # by description
    dropped = []
    for schema in subschemas(root):
        suspects = [keyword for keyword, kind in _PARTLY_ENFORCED.items() if isinstance(schema.get(keyword), kind)]
        for keyword in suspects:
            value = schema[keyword]
            if keyword == "patternProperties":
                value = dict.fromkeys(value, True)  # only the patterns are in question
            description = f"{keyword} {json.dumps(value)}"
            if description not in fails and len(fails) < _MAX_PROBES:
                fails[description] = _validate({keyword: value}).failed
            if fails.get(description):
                dropped.append(f"{description:.100}")
                del schema[keyword]
                if keyword == "patternProperties":  # or the keys that the patterns allowed would be forbidden
                    schema.pop("additionalProperties", None)
    return dropped
