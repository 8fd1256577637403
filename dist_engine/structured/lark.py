"""Writes a request's structured output as an llguidance grammar, which is a list of named Lark grammars."""

import json
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from dist_engine.chat.grammars.builder import Grammar
from dist_engine.chat.schema import Schema
from dist_engine.errors import InvalidRequest
from dist_engine.structured.params import PARAM, StrictResponseFormat, StructuredOutputsParams, param_name
from dist_engine.structured.schemas import MAX_GRAMMAR_LENGTH, OPTIONS, FittedSchema, fit_schema, subschemas

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
# With no bound on white space, a model can fill all of `max_tokens` with it.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
# Forcing spells out all that a grammar leaves no choice in, which can be gigabytes, in the middle of a step.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_ONLY_ANSWER = Grammar("start: @answer", schemas={}, has_answer=True)


def write_grammar(params: StructuredOutputsParams | None, top: Grammar | None = None) -> str:
    """The grammar of a whole reply, in llguidance's format.

    `top` is a chat's grammar, which says where the answer and each tool's JSON stand. Without it, the whole reply is
    the answer that `params` describes.
    """
    top = top or _ONLY_ANSWER
    grammars = [{"lark_grammar": _NO_FORCING + top.lark}]
    for name, part in top.schemas.items():
        fitted = fit_schema(part.schema, owner=f"tool {part.tool!r:.100}", param="tools", strict=part.strict)
        lark = _json_lark(fitted.schema, {"whitespace_pattern": _WHITESPACE})
        grammars.append({"name": name, "lark_grammar": lark})
    if top.has_answer:
        assert params is not None
        lark = _answer_lark(params)
        _check_length(lark)
        grammars.append({"name": "answer", "lark_grammar": lark})
    return json.dumps({"grammars": grammars})


def fit_answer_schema(params: StructuredOutputsParams) -> FittedSchema:
    """What llguidance can enforce of the schema of a JSON answer."""
    schema = {"type": "object"} if params.json_object else params.json
    name = param_name(params)
    return fit_schema(schema, owner=name, param=name, strict=isinstance(params, StrictResponseFormat))


def _answer_lark(params: StructuredOutputsParams) -> str:
    kind = _kind_of(params)
    if params.json is not None or params.json_object:
        return _json_answer_lark(params)
    if isinstance(params.regex, str):
        return f"start: /{regex_to_lark(params.regex, '')}/"
    if params.choice and _is_list_of_strings(params.choice):
        literals = [json.dumps(choice, ensure_ascii=False) for choice in params.choice]
        return "start: CHOICE\nCHOICE: " + " | ".join(literals)
    if isinstance(params.grammar, str):
        _check_length(params.grammar)
        try:
            return gbnf_to_lark.any_to_lark(params.grammar)
        except Exception as error:
            raise InvalidRequest(f"The grammar is neither Lark nor GBNF: {error!s:.300}", PARAM) from None
    wanted = "a list of at least one string" if kind == "choice" else "a string"
    raise InvalidRequest(f"{PARAM}.{kind} must be {wanted}.", PARAM)


def _kind_of(params: StructuredOutputsParams) -> str:
    """The name of the one constraint that is given."""
    if params.structural_tag is not None:
        raise InvalidRequest(f"{PARAM}.structural_tag is not supported.", PARAM)
    given = []
    for kind in _KINDS:
        value = getattr(params, kind)
        if value is not None and value is not False:
            given.append(kind)
    if len(given) != 1:
        raise InvalidRequest(f"{PARAM} needs exactly one of {', '.join(_KINDS)}.", PARAM)
    return given[0]


def _is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _json_answer_lark(params: StructuredOutputsParams) -> str:
    schema = fit_answer_schema(params).schema
    if params.disable_additional_properties:
        for part in subschemas(schema):
            if "properties" in part or "patternProperties" in part:
                part.setdefault("additionalProperties", False)
    if params.disable_any_whitespace:
        return _json_lark(schema, {"whitespace_flexible": False})
    if not isinstance(params.whitespace_pattern, str | None):
        raise InvalidRequest(f"{PARAM}.whitespace_pattern must be a string.", PARAM)
    return _json_lark(schema, {"whitespace_pattern": params.whitespace_pattern or _WHITESPACE})


def _json_lark(schema: Schema, whitespace_options: dict[str, Any]) -> str:
    """The Lark grammar of the JSON texts that follow a fitted schema."""
    with_options = schema | {"x-guidance": OPTIONS | whitespace_options}
    return "start: %json " + json.dumps(with_options, ensure_ascii=False)


def _check_length(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        size = f"{len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}"
        raise InvalidRequest(f"The schema, pattern or grammar has {size}.", PARAM)
