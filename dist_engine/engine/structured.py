"""Writes a request's structured-output wish as an llguidance grammar, and refuses one that cannot be compiled."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer, gbnf_to_lark, regex_to_lark

from dist_engine.engine.params import StructuredOutputsParams
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Vocabulary
from dist_engine.replica.grammars import grammar_tokenizer

MAX_GRAMMAR_LENGTH = 512 * 1024
_PARAM = "structured_outputs"
# With no bound on white space, a model can fill all of `max_tokens` with it.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}", "coerce_one_of": True}


@dataclass(frozen=True)
class Thought:
    """Free text between two tags, which may come before the constrained output."""

    opening: str
    closing: str
    is_open: bool  # the prompt has given the opening tag already


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Any) -> str:
    """A Lark expression for the JSON texts that follow a schema."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise TypeError("it is not an object")
        return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The JSON schema cannot be read: {error}.", _PARAM) from None


def _lark(wish: StructuredOutputsParams) -> str:
    given = [name for name, value in vars(wish).items() if value is not None and value is not False]
    if len(given) != 1:
        raise InvalidRequest(f"{_PARAM} needs exactly one of {', '.join(vars(wish))}.", _PARAM)
    if wish.json is not None or wish.json_object:
        return f"start: {json_rule({'type': 'object'} if wish.json_object else wish.json)}"
    if isinstance(wish.regex, str):
        return f"start: /{regex_to_lark(wish.regex, '')}/"
    if isinstance(wish.choice, list | tuple) and wish.choice and all(isinstance(each, str) for each in wish.choice):
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, wish.choice))}"
    if isinstance(wish.grammar, str):
        _check_length(wish.grammar)
        try:
            return gbnf_to_lark.any_to_lark(wish.grammar)
        except Exception as error:
            raise InvalidRequest(f"The grammar is neither Lark nor GBNF: {error!s:.300}", _PARAM) from None
    wanted = "a list of at least one string" if given == ["choice"] else "a string"
    raise InvalidRequest(f"{_PARAM}.{given[0]} must be {wanted}.", _PARAM)


def _check_length(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        size = f"{len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}"
        raise InvalidRequest(f"The schema, pattern or grammar has {size}.", _PARAM)


class GrammarWriter:
    """Builds its vocabulary on first use, so that other requests and start-up pay nothing for it."""

    def __init__(self, tokenizer: Tokenizer | None, end_tokens: frozenset[int], vocab_size: int) -> None:
        self._tokenizer, self._end_tokens, self._vocab_size = tokenizer, end_tokens, vocab_size

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self._tokenizer is None or not self._end_tokens:
            raise InvalidRequest("Structured output needs a tokenizer and an end token.", _PARAM)
        return Vocabulary(self._tokenizer.pretrained.backend_tokenizer.to_str(), sorted(self._end_tokens))

    @cached_property
    def _tokens(self) -> LLTokenizer:
        vocabulary = self.vocabulary
        try:
            return grammar_tokenizer(vocabulary, self._vocab_size)
        except ValueError as error:
            raise InvalidRequest(f"Structured output cannot use this model's tokenizer: {error}", _PARAM) from None

    def write(self, wish: StructuredOutputsParams, thought: Thought | None) -> str:
        if not isinstance(wish, StructuredOutputsParams):
            raise InvalidRequest(f"{_PARAM} must be a StructuredOutputsParams.", _PARAM)
        body = _lark(wish)
        _check_length(body)
        # Forcing spells out all that a grammar leaves no choice in, which can be gigabytes, in the middle of a step.
        top = '%llguidance {"no_forcing": true}\n' + (self._after(thought) if thought else "start: @body")
        grammar = json.dumps({"grammars": [{"lark_grammar": top}, {"name": "body", "lark_grammar": body}]})
        if error := LLMatcher.validate_grammar(grammar, self._tokens):
            raise InvalidRequest(f"The schema, pattern or grammar cannot be used: {error.splitlines()[0]:.300}", _PARAM)
        return grammar

    def _after(self, thought: Thought) -> str:
        opening, closing = self._tag(thought.opening), self._tag(thought.closing)
        start = "thought GAP?" if thought.is_open else f"({opening} thought GAP?)?"
        rule = "thought[lazy]" if closing.startswith('"') else "thought"
        return f"start: {start} @body\n{rule}: TEXT {closing}\nTEXT: /(.|\\n)*/\nGAP: /\\n{{1,2}}/"

    def _tag(self, text: str) -> str:
        """llguidance matches a special token only by its id."""
        first, *rest = self._tokens.tokenize_str(text, parse_special=True)
        return f"<[{first}]>" if not rest and self._tokens.is_special_token(first) else literal(text)
