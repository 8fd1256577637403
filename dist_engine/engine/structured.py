"""Writes a request's structured output as an llguidance grammar, and refuses one that cannot be compiled."""

import json
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from dist_engine.chat.grammar import Grammar
from dist_engine.engine import schemas
from dist_engine.engine.params import StrictResponseFormat, StructuredOutputsParams
from dist_engine.engine.schemas import MAX_GRAMMAR_LENGTH
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import InvalidRequest, quote
from dist_engine.process_pool import ProcessPool, TooCostly
from dist_engine.protocol import Vocabulary
from dist_engine.replica.compiler import TrialCompiler

# Of CPU time, to write and check one request's grammar. It holds one of the few threads that take in requests.
MAX_CHECK_SECONDS = 5.0
_PARAM = "structured_outputs"
_KINDS = ("json", "regex", "choice", "grammar", "json_object")
# With no bound on white space, a model can fill all of `max_tokens` with it.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"

Warn = Callable[[str], None]


def _json_rule(schema: schemas.Schema, spacing: dict[str, Any]) -> str:
    """A Lark expression for the JSON texts that follow an enforceable schema."""
    return "%json " + json.dumps(schema | {"x-guidance": schemas.OPTIONS | spacing}, ensure_ascii=False)


def _json_answer(params: StructuredOutputsParams, warn: Warn) -> str:
    strict = isinstance(params, StrictResponseFormat)
    name = "response_format" if strict else _PARAM
    schema = schemas.enforceable({"type": "object"} if params.json_object else params.json, name, name, warn, strict)
    if params.disable_additional_properties:
        for part in schemas.subschemas(schema):
            if part.keys() & {"properties", "patternProperties"}:
                part.setdefault("additionalProperties", False)
    if params.disable_any_whitespace:
        return _json_rule(schema, {"whitespace_flexible": False})
    if not isinstance(params.whitespace_pattern, str | None):
        raise InvalidRequest(f"{_PARAM}.whitespace_pattern must be a string.", _PARAM)
    return _json_rule(schema, {"whitespace_pattern": params.whitespace_pattern or _WHITESPACE})


def _lark(params: StructuredOutputsParams, warn: Warn) -> str:
    if params.structural_tag is not None:
        raise InvalidRequest(f"{_PARAM}.structural_tag is not supported.", _PARAM)
    given = [kind for kind in _KINDS if (value := getattr(params, kind)) is not None and value is not False]
    if len(given) != 1:
        raise InvalidRequest(f"{_PARAM} needs exactly one of {', '.join(_KINDS)}.", _PARAM)
    if params.json is not None or params.json_object:
        return f"start: {_json_answer(params, warn)}"
    if isinstance(params.regex, str):
        return f"start: /{regex_to_lark(params.regex, '')}/"
    choices = params.choice
    if isinstance(choices, list | tuple) and choices and all(isinstance(each, str) for each in choices):
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
    if isinstance(params.grammar, str):
        _check_length(params.grammar)
        try:
            return gbnf_to_lark.any_to_lark(params.grammar)
        except Exception as error:
            raise InvalidRequest(f"The grammar is neither Lark nor GBNF: {error!s:.300}", _PARAM) from None
    wanted = "a list of at least one string" if given == ["choice"] else "a string"
    raise InvalidRequest(f"{_PARAM}.{given[0]} must be {wanted}.", _PARAM)


def _check_length(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        size = f"{len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}"
        raise InvalidRequest(f"The schema, pattern or grammar has {size}.", _PARAM)


def write_grammar(
    params: StructuredOutputsParams | None, top: Grammar | None = None, warn: Warn = schemas.warn_once
) -> str:
    """In llguidance's format. A chat's grammar is the `top`, and says where the answer and each tool's JSON stand."""
    top = top or Grammar("start: @answer", {}, has_answer=True)
    parts = {}
    for name, each in top.schemas.items():
        schema = schemas.enforceable(each.schema, f"tool {each.tool!r:.100}", "tools", warn, each.strict)
        parts[name] = f"start: {_json_rule(schema, {'whitespace_pattern': _WHITESPACE})}"
    if top.has_answer:
        assert params is not None
        parts["answer"] = _lark(params, warn)
        _check_length(parts["answer"])
    # Forcing spells out all that a grammar leaves no choice in, which can be gigabytes, in the middle of a step.
    first = {"lark_grammar": '%llguidance {"no_forcing": true}\n' + top.lark}
    return json.dumps({"grammars": [first, *({"name": name, "lark_grammar": lark} for name, lark in parts.items())]})


def _write_and_check(
    compiler: TrialCompiler, params: StructuredOutputsParams | None, top: Grammar | None
) -> tuple[str, list[str]]:
    """The grammar and its warnings. This runs in a process of the pool."""
    warnings: list[str] = []
    grammar = write_grammar(params, top, warnings.append)
    if mistake := compiler.find_mistake(grammar):
        raise InvalidRequest(f"The schema, pattern or grammar cannot be used: {mistake.splitlines()[0]:.300}", _PARAM)
    return grammar, warnings


def _plain_copy(params: Any) -> StructuredOutputsParams:
    """A caller's own classes, such as an enum of choices, could not be unpickled in another process."""
    if not isinstance(params, StructuredOutputsParams):
        raise InvalidRequest(f"{_PARAM} must be a StructuredOutputsParams.", _PARAM)
    kind = StrictResponseFormat if isinstance(params, StrictResponseFormat) else StructuredOutputsParams
    try:
        return kind(**json.loads(json.dumps(vars(params), ensure_ascii=False).encode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{_PARAM} can hold only what JSON can. {quote(error):.300}", _PARAM) from None


def vocabulary_of(tokenizer: Tokenizer, end_token: int, vocab_size: int) -> Vocabulary:
    tokens = tokenizer.spellings + [b""] * (vocab_size - len(tokenizer.spellings))
    # As llguidance reads a tokenizer: text cannot hold an added token that looks like a tag, marked special or not.
    tags = {token for token in tokenizer.added_ids if tokens[token].startswith(b"<") and tokens[token].endswith(b">")}
    return Vocabulary(tokens, sorted(tokenizer.special_ids | tags), end_token)


class GrammarWriter:
    """Works in other processes, since even to check a grammar can take minutes or crash."""

    def __init__(self, tokenizer: Tokenizer | None, end_tokens: frozenset[int], vocab_size: int) -> None:
        self.vocabulary: Vocabulary | None = None
        self._processes: ProcessPool | None = None
        if tokenizer and end_tokens:
            self.vocabulary = vocabulary_of(tokenizer, min(end_tokens), vocab_size)
            self._processes = ProcessPool(
                "Checking the schema, pattern or grammar",
                max_processes=4,
                memory_bytes=1 << 30,
                setup=partial(copy, TrialCompiler(self.vocabulary)),
            )

    def write(self, params: StructuredOutputsParams | None, top: Grammar | None) -> str:
        if self._processes is None:
            raise InvalidRequest("Structured output needs a tokenizer and an end token.", _PARAM)
        params = None if params is None else _plain_copy(params)
        try:
            grammar, warnings = self._processes.submit(
                _write_and_check, params, top, cpu_seconds=MAX_CHECK_SECONDS
            ).result()
        except TooCostly as error:
            param = "tools" if params is None else _PARAM
            raise InvalidRequest(str(error), param) from None
        for warning in warnings:
            schemas.warn_once(warning)
        return grammar

    def close(self) -> None:
        if self._processes:
            self._processes.close()
