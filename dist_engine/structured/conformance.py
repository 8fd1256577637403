"""Finds the keyword of a JSON schema that a value breaks. Schemas can make this arbitrarily slow."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import regex  # type: ignore[import-untyped]
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from dist_engine.chat.schema import Schema

# How jsonschema checks one keyword: (validator, the keyword's value, instance, schema) -> errors.
Keyword = Callable[[Any, Any, Any, Schema], Iterator[ValidationError]]


def find_violation(value: Any, schema: Schema) -> str | None:
    """Words that name the first broken keyword, such as "breaks uniqueItems at $.tags". None if the value is valid."""
    draft = validators.validator_for(schema, default=Draft202012Validator)
    # Drop `$schema`, at which jsonschema would switch from our keyword checks back to the draft's.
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
    """A draft's validator, made as lenient with real-world schemas as the grammar is."""
    keywords = {"dependencies": Draft7Validator.VALIDATORS["dependencies"]} | draft.VALIDATORS
    keywords |= {"pattern": _pattern, "multipleOf": _multiple_of}
    keywords |= {name: _unless_nullable(keywords[name]) for name in ("type", "enum")}
    return validators.extend(draft, {name: _unless_malformed(keyword) for name, keyword in keywords.items()})


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    r"""Check `pattern` with `regex`, which knows more of JavaScript's syntax than `re`: \p{L}, (?<name>...)."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, factor: float, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """Check `multipleOf` on the decimals as they are written. In floats, 0.07 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    remainder = Fraction(str(value)) % Fraction(str(factor))
    if remainder != 0:
        yield ValidationError(f"{value!r} is not a multiple of {factor}")


def _unless_nullable(keyword: Keyword) -> Keyword:
    """Wrap a keyword's check so that null passes it in a schema with OpenAPI's `nullable`."""

    def check(validator: Any, argument: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
        if not (value is None and schema.get("nullable") is True):
            yield from keyword(validator, argument, value, schema)

    return check


def _unless_malformed(keyword: Keyword) -> Keyword:
    """Wrap a keyword's check so that a malformed keyword, such as `"required": true`, is skipped."""

    def check(validator: Any, argument: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
        try:
            yield from keyword(validator, argument, value, schema) or ()
        except (Unresolvable, MemoryError, RecursionError):
            raise
        except Exception:
            return

    return check
