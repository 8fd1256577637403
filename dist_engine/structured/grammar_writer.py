"""Writes a request's structured output as an llguidance grammar, and refuses one that cannot be compiled."""

import json
import pickle
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from llguidance import LLMatcher, LLTokenizer, gbnf_to_lark, regex_to_lark

from dist_engine.chat.grammars.builder import Grammar
from dist_engine.chat.json_limits import check_json_limits
from dist_engine.chat.model import Turn
from dist_engine.errors import InvalidRequest, quote
from dist_engine.process_pool import TwoLanePool
from dist_engine.protocol import Vocabulary
from dist_engine.structured import schemas
from dist_engine.structured.params import StrictResponseFormat, StructuredOutputsParams
from dist_engine.structured.reply_check import ReplyCheck
from dist_engine.structured.schemas import MAX_GRAMMAR_LENGTH
from dist_engine.structured.vocabulary import TokenSource, grammar_tokenizer, only_special_tokens

MAX_CHECK_SECONDS = 5.0  # of CPU time, to write and check one request's grammar
_PARAM = "structured_outputs"
_KINDS = ("json", "regex", "choice", "grammar", "json_object")
# With no bound on white space, a model can fill all of `max_tokens` with it.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


@dataclass(frozen=True)
class GrammarJob:
    """All that a request's grammar is written from. It can be pickled."""

    params: StructuredOutputsParams | None
    turn: Turn | None  # a chat's, if that has a grammar

    @classmethod
    def of(cls, params: StructuredOutputsParams | None, turn: Turn | None) -> Self | None:
        """None for a request that needs no grammar."""
        turn = replace(turn, prompt="") if turn and turn.grammar else None
        if params is None:
            return cls(None, turn) if turn else None
        return cls(_plain_copy(params), turn)


@dataclass(frozen=True)
class Structure:
    grammar: str  # in llguidance's format
    reply_check: bytes | None  # for `ReplyChecker`, if a finished reply could still break a schema


def _json_rule(schema: schemas.Schema, spacing: dict[str, Any]) -> str:
    """A Lark expression for the JSON texts that follow an enforceable schema."""
    return "%json " + json.dumps(schema | {"x-guidance": schemas.OPTIONS | spacing}, ensure_ascii=False)


def _param_of(params: StructuredOutputsParams | None) -> str:
    if params is None:
        return "tools"
    return "response_format" if isinstance(params, StrictResponseFormat) else _PARAM


def _fit_answer(params: StructuredOutputsParams) -> schemas.FittedSchema:
    schema = {"type": "object"} if params.json_object else params.json
    name = _param_of(params)
    return schemas.fit_schema(schema, name, name, strict=isinstance(params, StrictResponseFormat))


def _json_answer(params: StructuredOutputsParams) -> str:
    schema = _fit_answer(params).schema
    if params.disable_additional_properties:
        for part in schemas.subschemas(schema):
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


def write_grammar(params: StructuredOutputsParams | None, top: Grammar | None = None) -> str:
    """In llguidance's format. A chat's grammar is the `top`, and says where the answer and each tool's JSON stand."""
    top = top or Grammar("start: @answer", {}, has_answer=True)
    parts = {}
    for name, part in top.schemas.items():
        schema = schemas.fit_schema(part.schema, f"tool {part.tool!r:.100}", "tools", part.strict).schema
        parts[name] = f"start: {_json_rule(schema, {'whitespace_pattern': _WHITESPACE})}"
    if top.has_answer:
        assert params is not None
        parts["answer"] = _lark(params)
        _check_length(parts["answer"])
    # Forcing spells out all that a grammar leaves no choice in, which can be gigabytes, in the middle of a step.
    first = {"lark_grammar": '%llguidance {"no_forcing": true}\n' + top.lark}
    return json.dumps({"grammars": [first, *({"name": name, "lark_grammar": lark} for name, lark in parts.items())]})


def _write_and_check(tokenizer: LLTokenizer, job: GrammarJob) -> Structure:
    """Runs in a helper process."""
    grammar = write_grammar(job.params, job.turn.grammar if job.turn else None)
    if mistake := LLMatcher.validate_grammar(grammar, tokenizer):  # skips the part of compiling that costs most
        raise InvalidRequest(f"The schema, pattern or grammar cannot be used: {mistake.splitlines()[0]:.300}", _PARAM)
    check = _reply_check(job)
    return Structure(grammar, pickle.dumps(check) if check else None)


def _reply_check(job: GrammarJob) -> ReplyCheck | None:
    """Calls under a grammar are always checked, since most models' formats hold less of a schema than JSON does."""
    params, turn = job.params, job.turn
    tool_schemas = {}
    has_answer = True
    if turn and turn.grammar:
        tools = turn.reply.tools.values()
        tool_schemas = {tool.name: tool.schema for tool in tools if tool.strict or turn.reply.constrained}
        has_answer = turn.grammar.has_answer
    answer_schema = None
    if has_answer and params and params.json is not None and not _fit_answer(params).is_complete:
        answer_schema = json.loads(params.json) if isinstance(params.json, str) else params.json
    if answer_schema is None and not tool_schemas:
        return None
    return ReplyCheck(answer_schema, _param_of(params), tool_schemas, replace(turn, grammar=None) if turn else None)


def _plain_copy(params: Any) -> StructuredOutputsParams:
    """A caller's own classes, such as an enum of choices, could not be unpickled in another process."""
    if not isinstance(params, StructuredOutputsParams):
        raise InvalidRequest(f"{_PARAM} must be a StructuredOutputsParams.", _PARAM)
    if isinstance(params.json, str):
        check_json_limits(params.json, _param_of(params))
    kind = StrictResponseFormat if isinstance(params, StrictResponseFormat) else StructuredOutputsParams
    try:
        return kind(**json.loads(json.dumps(vars(params), ensure_ascii=False).encode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{_PARAM} can hold only what JSON can. {quote(error):.300}", _PARAM) from None


def vocabulary_of(tokenizer: TokenSource, end_token: int, vocab_size: int) -> Vocabulary:
    tokens = tokenizer.spellings + [b""] * (vocab_size - len(tokenizer.spellings))
    # As llguidance reads a tokenizer: text cannot hold an added token that looks like a tag, marked special or not.
    tags = {token for token in tokenizer.added_ids if tokens[token].startswith(b"<") and tokens[token].endswith(b">")}
    return Vocabulary(tokens, sorted(tokenizer.special_ids | tags), end_token)


class GrammarWriter:
    """Works in other processes, since even to check a grammar can take minutes or crash."""

    def __init__(self, tokenizer: TokenSource | None, end_tokens: frozenset[int], vocab_size: int) -> None:
        self.vocabulary: Vocabulary | None = None
        self._pool: TwoLanePool | None = None
        if tokenizer:
            self.vocabulary = vocabulary_of(tokenizer, min(end_tokens, default=0), vocab_size)
        if self.vocabulary and end_tokens:
            setup = partial(grammar_tokenizer, only_special_tokens(self.vocabulary))
            self._pool = TwoLanePool("Checking the schema, pattern or grammar", setup)

    def submit(self, job: GrammarJob) -> Future[Structure]:
        """Returns at once. The future can be cancelled, and raises `InvalidRequest` or `EngineFailure`."""
        if self._pool is None:
            raise InvalidRequest("Structured output needs a tokenizer and an end token.", _PARAM)
        return self._pool.submit(_write_and_check, job, cpu_seconds=MAX_CHECK_SECONDS, param=_param_of(job.params))

    def close(self) -> None:
        if self._pool:
            self._pool.close()
