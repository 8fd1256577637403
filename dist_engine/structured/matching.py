"""Runs llguidance's matchers. Any call here can take minutes, gigabytes or the stack, so only helper processes do."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from dist_engine.errors import InvalidRequest

_NO_TOKEN = 2**32 - 1


class Mask(NamedTuple):
    """What a grammar allows next."""

    bits: bytes  # one for each token
    may_end: bool

    def allows(self, token: int) -> bool:
        byte, bit = divmod(token, 8)
        return bool((self.bits[byte] >> bit) & 1)


class GrammarTrial(NamedTuple):
    """The result of `run_trial`."""

    mask: Mask
    cpu_seconds: float


def run_trial(tokenizer: LLTokenizer, grammar: str, tokens: list[int]) -> GrammarTrial:
    """Compile a grammar, and compute its mask after some tokens. Run under limits, this shows that it is safe."""
    started = time.thread_time()
    matcher = compile_grammar(tokenizer, grammar)
    matcher.consume_tokens(tokens)
    mask = next_mask(matcher)
    return GrammarTrial(mask, cpu_seconds=time.thread_time() - started)


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0)


def consume_without_gil(matcher: LLMatcher, tokens: list[int]) -> None:
    """Advance a matcher while other threads run.

    llguidance releases the GIL only when it consumes for two matchers or more, so this adds a dummy.
    """
    executor = LLExecutor(1)
    dummy = matcher.deep_copy()
    for token in tokens:
        executor.consume_token_par([(matcher, token), (dummy, _NO_TOKEN)])


def next_mask(matcher: LLMatcher) -> Mask:
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        raise InvalidRequest(f"The structured output cannot be continued: {matcher.get_error().splitlines()[0]:.300}")
    return Mask(bits, matcher.is_accepting())


def masks_after_drafts(matcher: LLMatcher, mask: Mask, drafts: list[int]) -> Iterator[Mask]:
    """The mask after each draft, as far as the drafts are legal. `mask` is the one before the drafts."""
    matcher = matcher.deep_copy()
    for draft in drafts:
        if draft < 0 or not mask.allows(draft):
            return
        matcher.consume_token(draft)
        try:
            mask = next_mask(matcher)
        except InvalidRequest:  # if the draft is accepted, the request's next job reports this
            return
        yield mask
