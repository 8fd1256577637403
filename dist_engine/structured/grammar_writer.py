"""Has a request's grammar written and checked in a helper process, since even a check can take minutes or crash."""

import json
import pickle
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from llguidance import LLMatcher, LLTokenizer

from dist_engine.chat.json_limits import check_json_limits
from dist_engine.chat.request import Turn
from dist_engine.chat.schema import Schema
from dist_engine.errors import InvalidRequest, quote
from dist_engine.process_pool import TwoLanePool
from dist_engine.protocol import Vocabulary
from dist_engine.structured.lark import fit_answer_schema, write_grammar
from dist_engine.structured.params import PARAM, StrictResponseFormat, StructuredOutputsParams, param_name
from dist_engine.structured.reply_check import ReplyCheck
from dist_engine.structured.vocabulary import TokenSource, grammar_tokenizer, only_special_tokens, vocabulary_of

MAX_CHECK_SECONDS = 5.0  # of CPU time, to write and check one request's grammar


@dataclass(frozen=True)
class GrammarJob:
    """All that a request's grammar is written from. It can be pickled."""

    params: StructuredOutputsParams | None
    turn: Turn | None  # only for a chat whose turn has a grammar

    @classmethod
    def of(cls, params: StructuredOutputsParams | None, turn: Turn | None) -> Self | None:
        """A request's job, or None if it needs no grammar."""
        # The prompt is large, and the helper does not need it.
        turn = replace(turn, prompt="") if turn and turn.grammar else None
        if params is not None:
            return cls(_picklable_copy(params), turn)
        return cls(None, turn) if turn else None


@dataclass(frozen=True)
class OutputConstraint:
    """What holds a request's replies to their format: a grammar during generation, and perhaps a check after it."""

    grammar: str  # in llguidance's format
    reply_check: bytes | None  # for `ReplyChecker`, if a finished reply could still break a schema


class GrammarWriter:
    """The pool of processes that run `GrammarJob`s. It also holds the vocabulary that replicas match against."""

    def __init__(self, tokenizer: TokenSource | None, end_tokens: frozenset[int], vocab_size: int) -> None:
        self.vocabulary: Vocabulary | None = None
        self._pool: TwoLanePool | None = None
        if tokenizer:
            self.vocabulary = vocabulary_of(tokenizer, min(end_tokens, default=0), vocab_size)
        if self.vocabulary and end_tokens:
            setup = partial(grammar_tokenizer, only_special_tokens(self.vocabulary))
            self._pool = TwoLanePool("Checking the schema, pattern or grammar", setup)

    def submit(self, job: GrammarJob) -> Future[OutputConstraint]:
        """Start a job, without waiting. The future can be cancelled, and raises `InvalidRequest` or `EngineFailure`."""
        if self._pool is None:
            raise InvalidRequest("Structured output needs a tokenizer and an end token.", PARAM)
        return self._pool.submit(_write_and_check, job, cpu_seconds=MAX_CHECK_SECONDS, param=param_name(job.params))

    def close(self) -> None:
        if self._pool:
            self._pool.close()


def _picklable_copy(params: Any) -> StructuredOutputsParams:
    """Copy `params` through JSON. Another process could not unpickle a caller's classes, such as an enum of choices."""
    if not isinstance(params, StructuredOutputsParams):
        raise InvalidRequest(f"{PARAM} must be a StructuredOutputsParams.", PARAM)
    if isinstance(params.json, str):
        check_json_limits(params.json, param_name(params))
    kind = StrictResponseFormat if isinstance(params, StrictResponseFormat) else StructuredOutputsParams
    try:
        encoded = json.dumps(vars(params), ensure_ascii=False).encode()  # which refuses a lone surrogate
        return kind(**json.loads(encoded))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{PARAM} can hold only what JSON can. {quote(error):.300}", PARAM) from None


# What runs in a helper process.


def _write_and_check(tokenizer: LLTokenizer, job: GrammarJob) -> OutputConstraint:
    grammar = write_grammar(job.params, job.turn.grammar if job.turn else None)
    mistake = LLMatcher.validate_grammar(grammar, tokenizer)  # skips the part of compiling that costs most
    if mistake:
        raise InvalidRequest(f"The schema, pattern or grammar cannot be used: {mistake.splitlines()[0]:.300}", PARAM)
    check = _reply_check(job)
    return OutputConstraint(grammar, reply_check=pickle.dumps(check) if check else None)


def _reply_check(job: GrammarJob) -> ReplyCheck | None:
    """The check that the job's finished replies need, or None if the grammar enforces everything."""
    answer_schema = _answer_schema_to_check(job)
    tool_schemas = _tool_schemas_to_check(job.turn)
    if answer_schema is None and not tool_schemas:
        return None
    return ReplyCheck(
        answer_schema=answer_schema,
        answer_param=param_name(job.params),
        tool_schemas=tool_schemas,
        turn=replace(job.turn, grammar=None) if job.turn else None,
    )


def _answer_schema_to_check(job: GrammarJob) -> Schema | None:
    """The answer's schema, if the reply can have an answer and the grammar enforces only part of that schema."""
    params = job.params
    if job.turn and job.turn.grammar and not job.turn.grammar.has_answer:
        return None
    if params is None or params.json is None or fit_answer_schema(params).is_complete:
        return None
    return json.loads(params.json) if isinstance(params.json, str) else params.json


def _tool_schemas_to_check(turn: Turn | None) -> dict[str, Schema]:
    """The schema of each tool that the grammar constrains, by name.

    All of these are checked, since most models' formats can express less of a schema than JSON can.
    """
    if not (turn and turn.grammar):
        return {}
    return {tool.name: tool.schema for tool in turn.reply.tools.values() if tool.strict or turn.reply.constrained}
