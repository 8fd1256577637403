"""Compiles grammars. Each is first tried in a process of its own, and only one that gets through in the rank."""

from collections.abc import Callable
from concurrent.futures import wait
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from dist_engine.process_pool import ProcessPool
from dist_engine.protocol import Vocabulary

MAX_COMPILE_SECONDS = 10.0


@dataclass
class _Tokens:
    """What `TokenizerWrapper` reads. This is twice as fast as llguidance's own reading of tokenizer.json."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text is ever tokenized, and our grammars turn forcing off


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """Holds the GIL, for some tenths of a second with a large vocabulary."""
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary.tokens, vocabulary.special, vocabulary.end_token)))


class TrialCompiler:
    """Knows only the special tokens. That is enough to compile against, and quick for a new process to learn."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokens = [b""] * len(vocabulary.tokens)
        for token in vocabulary.special:
            tokens[token] = vocabulary.tokens[token]
        self._vocabulary = Vocabulary(tokens, vocabulary.special, vocabulary.end_token)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Made in the process that uses it, since it cannot be pickled."""
        return grammar_tokenizer(self._vocabulary)

    def find_mistake(self, grammar: str) -> str:
        """Empty if there is none. This skips the part of compiling that is usually the costly one."""
        return LLMatcher.validate_grammar(grammar, self._tokenizer)

    def compile(self, grammar: str) -> None:
        LLMatcher(self._tokenizer, grammar, log_level=0)


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = grammar_tokenizer(vocabulary)
        self._trials = ProcessPool(
            "Compiling the schema, pattern or grammar",
            max_processes=4,
            memory_bytes=1 << 30,
            setup=partial(copy, TrialCompiler(vocabulary)),
        )

    def compile(self, grammar: str, is_wanted: Callable[[], bool]) -> LLMatcher:
        """Blocks, on any thread. Raises `TooCostly` past the limit, and soon after the grammar is no longer wanted."""
        trial = self._trials.submit(TrialCompiler.compile, grammar, cpu_seconds=MAX_COMPILE_SECONDS)
        while not trial.done():
            wait([trial], 0.05)
            if not is_wanted():
                trial.cancel()
        trial.result()
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    def close(self) -> None:
        self._trials.close()
