"""Finds the keyword of a JSON schema that a value breaks. Schemas can make this arbitrarily slow."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import regex  # type: ignore[import-untyped]
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from dist_engine.structured.schemas import Schema

# jsonschema's form of a keyword: (validator, the keyword's value, instance, schema) to errors.
Keyword = Callable[[Any, Any, Any, Schema], Iterator[ValidationError]]


def find_violation(value: Any, schema: Schema) -> str | None:
    """A predicate that names the first broken keyword, such as "breaks uniqueItems at $.tags", or None."""
    draft = validators.validator_for(schema, default=Draft202012Validator)
    # At a `$schema`, jsonschema would go back to the draft's own keywords.
    schema = {keyword: part for keyword, part in schema.items() if keyword != "$schema"}
    # An empty registry retrieves nothing. The default one would fetch a remote `$ref`.
    validator = _validator_class(draft)(schema, registry=Registry(), format_checker=FormatChecker())
    try:
        error = next(validator.iter_errors(value), None)
    except Unresolvable:
        return "cannot be checked against a $ref that leads out of the schema"
    if error is None:
        return None
    return f"breaks {error.validator or 'a schema of false'} at {error.json_path:.200} ({error.message:.200})"


@cache
def _validator_class(draft: Any) -> Any:
    keywords = {"dependencies": Draft7Validator.VALIDATORS["dependencies"]} | draft.VALIDATORS
    keywords |= {"pattern": _pattern, "multipleOf": _multiple_of}
    keywords |= {name: _unless_nullable(keywords[name]) for name in ("type", "enum")}
    return validators.extend(draft, {name: _unless_malformed(keyword) for name, keyword in keywords.items()})


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    r"""`regex` knows more of JavaScript's syntax than `re`, such as \p{L} and (?<name>...)."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, factor: float, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """Divides the decimals as written. In floats, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(factor)):
        yield ValidationError(f"{value!r} is not a multiple of {factor}")


def _unless_nullable(keyword: Keyword) -> Keyword:
    """OpenAPI's `nullable` allows null beside any type."""

    def check(validator: Any, argument: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
        if not (value is None and schema.get("nullable") is True):
            yield from keyword(validator, argument, value, schema)

    return check


def _unless_malformed(keyword: Keyword) -> Keyword:
    """A keyword that means nothing, such as `"required": true`, is not broken. The others are still checked."""

    def check(validator: Any, argument: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
        try:
            yield from keyword(validator, argument, value, schema) or ()
        except (Unresolvable, MemoryError, RecursionError):
            raise
        except Exception:
            return

    return check
