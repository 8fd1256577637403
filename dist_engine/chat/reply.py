"""What a parser needs to know about a request's replies. All of it is plain data, which can go to another process."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from dist_engine.chat.formats import HARMONY_REASONING, ReasoningFormat, ToolFormat
from dist_engine.chat.tools import Tool


@dataclass(frozen=True)
class UnfinishedCall:
    """A call that a continued message has begun and not finished."""

    name: str
    arguments: str  # the JSON so far


@dataclass(frozen=True)
class Prefill:
    """What the prompt has written of the reply, once it has been parsed."""

    trail: str = ""  # a short text that brings a parser to the same state: see `parsing.cursor`
    open_call: UnfinishedCall | None = None
    undecided: str = ""  # the end of the prefill, if that may be the start of markup


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a request's replies can hold, and how much of them the prompt has written."""

    reasoning: ReasoningFormat | None = None
    calls: ToolFormat | None = None  # None if the model may not call
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel_calls: bool = True
    constrained: bool = False  # a grammar lets it either call or answer, so nothing within an answer is a call
    # A grammar leaves text free and takes over where a call begins. A call that begins otherwise is only text.
    guarded: bool = False
    call_tags_in_reasoning: tuple[str, ...] = ()  # those that begin a call if the reasoning is never closed
    prefill: Prefill = Prefill()
    # The text of each token that can be part of a tag that ends the reasoning.
    tag_spellings: Mapping[int, str] = field(default_factory=dict)

    @property
    def is_harmony(self) -> bool:
        return self.reasoning == HARMONY_REASONING

    def tokens_before(self, tokens: Sequence[int], tag: str) -> int:
        """How many of the tokens come before a tag's first appearance."""
        spellings = [self.tag_spellings.get(token, "\0") for token in tokens]
        position = "".join(spellings).find(tag)
        if position < 0:
            return len(tokens)
        token_ends = list(accumulate(map(len, spellings)))
        return bisect_right(token_ends, position)
