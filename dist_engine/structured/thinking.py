"""Follows a reply's reasoning token by token, and says how to close it once its budget is spent."""

from collections import deque
from enum import Enum, auto

from dist_engine.protocol import ThinkingBudget


class _Phase(Enum):
    BEFORE = auto()  # the text so far could still become an opening tag
    THINKING = auto()
    OVER = auto()


class ThinkingTracker:
    """Tracks one reply's reasoning against its budget.

    It depends only on the reply's tokens, so another replica can take over. It matches tags on the tokens' bytes, so it
    finds them in any tokenization.
    """

    def __init__(self, budget: ThinkingBudget, spellings: list[bytes]) -> None:
        self._budget = budget
        self._spellings = spellings  # each token's bytes, by id
        self._phase = _Phase.THINKING if budget.is_open else _Phase.BEFORE
        self._num_thinking_tokens = 0
        self._text = b""  # as much of the phase's text as can be part of a tag
        self._recent: deque[int] = deque(maxlen=len(budget.closing_ids))

    @property
    def is_over(self) -> bool:
        return self._phase is _Phase.OVER

    def may_run_out(self, more_tokens: int) -> bool:
        """Whether the budget could be spent after `more_tokens` further tokens."""
        return not self.is_over and self._num_thinking_tokens + more_tokens >= self._budget.max_tokens

    @property
    def forced_token(self) -> int | None:
        """The closing tag's next token, if the budget is spent. The model may have begun that tag by itself."""
        if self._phase is not _Phase.THINKING or not self.may_run_out(0):
            return None
        closing = self._budget.closing_ids
        recent = list(self._recent)
        for num_written in reversed(range(1, len(closing))):
            if recent[-num_written:] == closing[:num_written]:
                return closing[num_written]
        return closing[0]

    @property
    def banned_token(self) -> int | None:
        """The token that would open more reasoning, if the budget is spent."""
        if self._phase is not _Phase.BEFORE or not self.may_run_out(0) or not self._budget.reopening_ids:
            return None
        first, second = self._budget.reopening_ids
        return second if self._recent and self._recent[-1] == first else None

    def feed(self, tokens: list[int]) -> None:
        for token in tokens:
            self._recent.append(token)
            if self._phase is _Phase.BEFORE:
                self._look_for_opening(self._spellings[token])
            elif self._phase is _Phase.THINKING:
                self._add_reasoning(self._spellings[token])

    def _look_for_opening(self, spelling: bytes) -> None:
        self._text = (self._text + spelling).lstrip()
        text = self._text
        may_become_tag = any(tag.startswith(text) and tag != text for tag in self._budget.openings)
        if may_become_tag:
            return
        opening = next((tag for tag in self._budget.openings if text.startswith(tag)), None)
        if opening is None:
            self._phase = _Phase.OVER
            return
        self._phase = _Phase.THINKING
        self._text = b""
        if thought := text.removeprefix(opening):
            self._add_reasoning(thought)

    def _add_reasoning(self, spelling: bytes) -> None:
        budget = self._budget
        self._num_thinking_tokens += 1
        text = self._text + spelling
        if any(tag in text for tag in budget.closings) or list(self._recent) == budget.closing_ids:
            self._phase = _Phase.BEFORE if budget.reopening_ids else _Phase.OVER
            self._text = b""
        else:
            longest_tag = max(map(len, budget.closings))
            self._text = text[-longest_tag:]
