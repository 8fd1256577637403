"""Compiles grammars within a limit. As a program, it is the process that tries them first.

A few bytes of schema can keep llguidance busy for many minutes, and a thread cannot be stopped. So a grammar is
first compiled in a process, which can. Only one that gets through is compiled in the rank.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

import msgspec
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Vocabulary

# Of CPU time, so that whether a grammar is served does not depend on the load.
MAX_COMPILE_SECONDS = 10.0
_CANCEL_POLL_SECONDS = 0.05
_MOST_IDLE_PROCESSES = 4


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


def special_tokens_only(vocabulary: Vocabulary) -> Vocabulary:
    """Enough to compile a grammar against, and quick to learn."""
    tokens = [b""] * len(vocabulary.tokens)
    for token in vocabulary.special:
        tokens[token] = vocabulary.tokens[token]
    return msgspec.structs.replace(vocabulary, tokens=tokens)


class _TrialProcess:
    """Reads its settings and then one grammar a line, and answers each with an empty line."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._send((vocabulary, MAX_COMPILE_SECONDS))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def _send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # the missing answer tells of that
            self._input.write(msgspec.json.encode(message) + b"\n")
            self._input.flush()

    def attempt(self, grammar: str, is_wanted: Callable[[], bool]) -> None:
        self._send(grammar)
        while not wait([self._output.fileno()], _CANCEL_POLL_SECONDS):
            if not is_wanted():
                raise InvalidRequest("nobody waits for it")
        if not self._output.readline():
            if (status := self._process.wait()) == -signal.SIGPROF:
                raise InvalidRequest(f"it takes more than {MAX_COMPILE_SECONDS:g} seconds to compile")
            raise InvalidRequest(f"its compiler ended with status {status}")

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:  # closes the pipes, and waits
            pass


class Compiler:
    """`compile` blocks, and may be called from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._for_trials = grammar_tokenizer(vocabulary), special_tokens_only(vocabulary)
        self._idle: list[_TrialProcess] = []

    def compile(self, grammar: str, is_wanted: Callable[[], bool]) -> LLMatcher:
        """Raises `InvalidRequest` past the limit, and soon after the grammar is no longer wanted."""
        process = self._take_process()
        try:
            process.attempt(grammar, is_wanted)
        except InvalidRequest:
            process.close()
            raise
        if len(self._idle) < _MOST_IDLE_PROCESSES:
            self._idle.append(process)
        else:
            process.close()
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    def _take_process(self) -> _TrialProcess:
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive:
                process.close()
            return process
        return _TrialProcess(self._for_trials)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.nice(5)  # the ranks come first
    vocabulary, seconds = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[Vocabulary, float])
    tokenizer = grammar_tokenizer(vocabulary)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even if the rank has gone
        LLMatcher(tokenizer, msgspec.json.decode(line), log_level=0)
        print(flush=True)


if __name__ == "__main__":
    main()
