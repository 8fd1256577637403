"""Writes a request's structured output as an llguidance grammar, and refuses one that cannot be compiled."""

import json
from typing import Any

from llguidance import LLMatcher, gbnf_to_lark, regex_to_lark

from dist_engine.chat.grammar import Grammar, literal
from dist_engine.engine import schemas
from dist_engine.engine.params import StructuredOutputsParams
from dist_engine.engine.schemas import MAX_GRAMMAR_LENGTH
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Vocabulary
from dist_engine.replica.compiler import grammar_tokenizer, special_tokens_only

_PARAM = "structured_outputs"
_KINDS = ("json", "regex", "choice", "grammar", "json_object")
# With no bound on white space, a model can fill all of `max_tokens` with it.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


def _json_rule(schema: schemas.Schema, spacing: dict[str, Any]) -> str:
    """A Lark expression for the JSON texts that follow an enforceable schema."""
    return "%json " + json.dumps(schema | {"x-guidance": schemas.OPTIONS | spacing}, ensure_ascii=False)


def _json_answer(params: StructuredOutputsParams) -> str:
    schema = {"type": "object"} if params.json_object else schemas.enforceable(params.json, _PARAM)
    for part in schemas.subschemas(schema) if params.disable_additional_properties else ():
        if part.keys() & {"properties", "patternProperties"}:
            part.setdefault("additionalProperties", False)
    if params.disable_any_whitespace:
        return _json_rule(schema, {"whitespace_flexible": False})
    if not isinstance(params.whitespace_pattern, str | None):
        raise InvalidRequest(f"{_PARAM}.whitespace_pattern must be a string.", _PARAM)
    return _json_rule(schema, {"whitespace_pattern": params.whitespace_pattern or _WHITESPACE})


def _lark(params: StructuredOutputsParams) -> str:
    if params.structural_tag is not None:
        raise InvalidRequest(f"{_PARAM}.structural_tag is not supported.", _PARAM)
    given = [kind for kind in _KINDS if (value := getattr(params, kind)) is not None and value is not False]
    if len(given) != 1:
        raise InvalidRequest(f"{_PARAM} needs exactly one of {', '.join(_KINDS)}.", _PARAM)
    if params.json is not None or params.json_object:
        return f"start: {_json_answer(params)}"
    if isinstance(params.regex, str):
        return f"start: /{regex_to_lark(params.regex, '')}/"
    if (
        isinstance(params.choice, list | tuple)
        and params.choice
        and all(isinstance(each, str) for each in params.choice)
    ):
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, params.choice))}"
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


def write_grammar(params: StructuredOutputsParams | None, top: Grammar | None = None) -> str:
    """In llguidance's format. A chat's grammar is the `top`, and says where the answer and each tool's JSON stand."""
    top = top or Grammar("start: @answer", {}, has_answer=True)
    parts = {}
    for name, each in top.schemas.items():
        schema = schemas.enforceable(each.schema, f"tool {each.tool!r:.100}", each.strict, "tools")
        parts[name] = f"start: {_json_rule(schema, {'whitespace_pattern': _WHITESPACE})}"
    if top.has_answer:
        if not isinstance(params, StructuredOutputsParams):
            raise InvalidRequest(f"{_PARAM} must be a StructuredOutputsParams.", _PARAM)
        parts["answer"] = _lark(params)
        _check_length(parts["answer"])
    # Forcing spells out all that a grammar leaves no choice in, which can be gigabytes, in the middle of a step.
    first = {"lark_grammar": '%llguidance {"no_forcing": true}\n' + top.lark}
    return json.dumps({"grammars": [first, *({"name": name, "lark_grammar": lark} for name, lark in parts.items())]})


def vocabulary_of(tokenizer: Tokenizer, end_token: int, vocab_size: int) -> Vocabulary:
    tokens = tokenizer.spellings + [b""] * (vocab_size - len(tokenizer.spellings))
    # As llguidance reads a tokenizer: text cannot hold an added token that looks like a tag, marked special or not.
    tags = {token for token in tokenizer.added_ids if tokens[token].startswith(b"<") and tokens[token].endswith(b">")}
    return Vocabulary(tokens, sorted(tokenizer.special_ids | tags), end_token)


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer | None, end_tokens: frozenset[int], vocab_size: int) -> None:
        self.vocabulary: Vocabulary | None = None
        if tokenizer and end_tokens:
            self.vocabulary = vocabulary_of(tokenizer, min(end_tokens), vocab_size)
            self._tokens = grammar_tokenizer(special_tokens_only(self.vocabulary))

    def write(self, params: StructuredOutputsParams | None, top: Grammar | None) -> str:
        if self.vocabulary is None:
            raise InvalidRequest("Structured output needs a tokenizer and an end token.", _PARAM)
        grammar = write_grammar(params, top)
        # This finds mistakes quickly. What it costs to compile shows only on the replica, which limits that.
        if error := LLMatcher.validate_grammar(grammar, self._tokens):
            raise InvalidRequest(f"The schema, pattern or grammar cannot be used: {error.splitlines()[0]:.300}", _PARAM)
        return grammar
