"""Reads a client's JSON schema. It can be malformed, so a keyword with the wrong type of value counts as absent."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]
# An integer is a number here: the difference never decides how a value is read.
ALL_TYPES = frozenset(("string", "number", "boolean", "null", "object", "array"))
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PYTHON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", dict: "object", list: "array"}
_COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
# References and unions can multiply, so a schema with more parts than this is taken to allow anything.
_MAX_PARTS = 256


def as_schema(value: Any) -> Schema:
    """The value if it is an object, and else the schema that allows anything."""
    return value if isinstance(value, dict) else {}


def list_at(schema: Schema, keyword: str) -> list[Any]:
    """A keyword's value if that is a list, and else an empty list."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def properties_of(schema: Schema) -> dict[str, Any]:
    value = schema.get("properties")
    return value if isinstance(value, dict) else {}


def constants_of(schema: Schema) -> list[Any]:
    """The values that `const` or `enum` allows."""
    return [schema["const"]] if "const" in schema else list_at(schema, "enum")


def declared_types(schema: Schema) -> list[Any]:
    """The value of `type`, as a list."""
    return list_at(schema, "type") or [schema.get("type")]


def types_of(schema: Schema) -> frozenset[str]:
    """The JSON types that a schema allows. It must have no unions or references."""
    if constants := constants_of(schema):
        return frozenset(_PYTHON_TYPES.get(type(value), "null") for value in constants)
    types = ALL_TYPES.intersection(str(name).replace("integer", "number") for name in declared_types(schema))
    if not types:
        types = frozenset({"object"}) if "properties" in schema else ALL_TYPES
    if schema.get("nullable") is True:
        types |= {"null"}
    return types


def types_of_any(schemas: list[Schema]) -> frozenset[str]:
    """The JSON types that at least one of the schemas allows."""
    return frozenset[str]().union(*map(types_of, schemas))


class _Branch(NamedTuple):
    """An alternative that is being worked out."""

    merged: Schema
    unmerged: list[Any]  # the schemas that must hold as well


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """A schema as a union of schemas that have no reference or union at their top. References lead into `root`."""
    done: list[Schema] = []
    pending = [_Branch({}, [schema])]
    for _ in range(_MAX_PARTS):
        if not pending:
            return done
        branch = pending.pop()
        if not branch.unmerged:
            done.append(branch.merged)
            continue
        part = as_schema(branch.unmerged[0])
        merged = _merge(branch.merged, part)
        unmerged = branch.unmerged[1:] + list_at(part, "allOf")[:_MAX_PARTS]
        if "$ref" in part:
            unmerged.append(_resolve(part["$ref"], root))
        choices = list_at(part, "anyOf") or list_at(part, "oneOf") or [None]
        for choice in reversed(choices[:_MAX_PARTS]):
            pending.append(_Branch(merged, unmerged if choice is None else [choice, *unmerged]))
    return [{}]


def _merge(base: Schema, part: Schema) -> Schema:
    """`base` with the keywords of `part`, apart from its references and unions. Properties add up."""
    merged = base | {keyword: value for keyword, value in part.items() if keyword not in _COMBINING_KEYWORDS}
    if "properties" in base:
        merged["properties"] = properties_of(base) | properties_of(part)
    if "required" in base:
        merged["required"] = list_at(base, "required") + list_at(part, "required")
    return merged


def _resolve(reference: Any, root: Schema) -> Any:
    """What a JSON pointer such as `#/$defs/stop` leads to, or None if that is not in `root`."""
    found: Any = root if str(reference).startswith("#") else None
    for step in unquote(str(reference)).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = as_schema(found).get(key)
    return found


class ValueSchema:
    """What a schema says about one value: its types, and the same about its members and items.

    Parsers use it to give a type to a value that the model writes bare.
    """

    def __init__(self, schemas: list[Any], root: Schema) -> None:
        """The value follows one of `schemas`, which are parts of `root`."""
        self._root = root
        self._alternatives = alternatives({"anyOf": schemas}, root)
        self._members: dict[str | None, ValueSchema] = {}  # by key. All undeclared keys share None.
        self.types = types_of_any(self._alternatives)

    @cached_property
    def has_properties(self) -> bool:
        return any(map(properties_of, self._alternatives))

    def declares(self, key: str) -> bool:
        return any(key in properties_of(schema) for schema in self._alternatives)

    def fits(self, keys: Collection[str]) -> bool:
        """Whether an object with these keys has all that are required, and only such as are declared."""
        for schema in self._alternatives:
            has_required = all(str(key) in keys for key in list_at(schema, "required"))
            if has_required and all(key in properties_of(schema) for key in keys):
                return True
        return False

    def member(self, key: str) -> "ValueSchema":
        """The schema of an object's member."""
        declared_key = key if self.declares(key) else None
        if declared_key not in self._members:
            if declared_key is None:
                schemas = [schema.get("additionalProperties") for schema in self._alternatives]
            else:
                schemas = [
                    properties[key] for properties in map(properties_of, self._alternatives) if key in properties
                ]
            self._members[declared_key] = ValueSchema(schemas, self._root)
        return self._members[declared_key]

    @cached_property
    def item(self) -> "ValueSchema":
        """The schema of an array's item, at any position."""
        schemas = []
        for schema in self._alternatives:
            if "array" in types_of(schema):
                schemas += list_at(schema, "prefixItems") or [schema.get("items")]
        return ValueSchema(schemas, self._root)
