"""The state of each request's grammar, and the masks that follow from it."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from dist_engine.parallel.layout import ceil_div
from dist_engine.protocol import Masks, NewRequest, Output, Vocabulary


def grammar_tokenizer(vocabulary: Vocabulary, vocab_size: int) -> LLTokenizer:
    ends = vocabulary.end_tokens
    tokenizer = LLTokenizer(vocabulary.tokenizer_json, eos_token=ends[0])
    if tokenizer.vocab_size < vocab_size:
        return LLTokenizer(vocabulary.tokenizer_json, n_vocab=vocab_size, eos_token=ends[0])
    return tokenizer


class Grammars:
    """Grammars are compiled on another thread, so that the running requests do not wait."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._pool = vocab_size, ThreadPoolExecutor(1)
        self._queue: deque[tuple[NewRequest, Future[LLMatcher]]] = deque()
        self._matchers: dict[int, LLMatcher] = {}

    def learn(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = self._pool.submit(grammar_tokenizer, vocabulary, self._vocab_size)
        self._ends = vocabulary.end_tokens

    def compile(self, request: NewRequest) -> None:
        def build() -> LLMatcher:
            matcher = LLMatcher(self._tokenizer.result(), request.sampling.grammar or "", log_level=0)
            matcher.consume_tokens(request.output)
            return matcher

        self._queue.append((request, self._pool.submit(build)))

    @property
    def compiling(self) -> bool:
        return bool(self._queue)

    def compiled(self) -> Iterator[NewRequest]:
        while self._queue and self._queue[0][1].done():
            request, matcher = self._queue.popleft()
            self._matchers[request.request_id] = matcher.result()
            yield request

    def drop(self, request_ids: Iterable[int]) -> None:
        dropped = set(request_ids)
        self._queue = deque(entry for entry in self._queue if entry[0].request_id not in dropped)
        for request_id in dropped:
            self._matchers.pop(request_id, None)

    def advance(self, outputs: list[Output]) -> None:
        for output in outputs if self._matchers else ():
            if output.finish_reason:
                self._matchers.pop(output.request_id, None)
            elif matcher := self._matchers.get(output.request_id):
                matcher.consume_tokens(output.tokens)

    def masks(self, request_ids: list[int]) -> tuple[Masks, list[Output]]:
        """The masks, and an ending for each request whose grammar has failed."""
        words = np.full((len(request_ids), ceil_div(self._vocab_size, 32)), 0xFFFFFFFF, dtype=np.uint32)
        failures = []
        for row, request_id in zip(words, request_ids, strict=True):
            if (matcher := self._matchers.get(request_id)) is None:  # it ended with the last step
                continue
            row[:] = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint32)[: len(row)]
            if matcher.is_error():
                cause = self._matchers.pop(request_id).get_error().splitlines()[0]
                message = f"The structured output cannot be continued: {cause:.300}"
                failures.append(Output(request_id, [], "error", error=message, invalid=True))
            elif matcher.is_accepting():
                for end in self._ends:
                    row[end // 32] |= np.uint32(1 << end % 32)
        return Masks(words.tobytes()), failures
