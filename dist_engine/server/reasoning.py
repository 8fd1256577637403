"""Splits a model's reasoning from its answer. The result does not depend on where the text is cut."""

from dist_engine.engine.choice import start_of_overlap
from dist_engine.engine.structured import Thought

OPENING, CLOSING = "<think>", "</think>"


def expected_thought(parser: str, prompt: str) -> Thought | None:
    """The chat template decides: it can open a thought for the model, or close one to turn thinking off."""
    ending = prompt.rstrip()
    if ending.endswith(CLOSING):
        return None
    # R1 always thinks first, and at times leaves out the opening tag.
    return Thought(OPENING, CLOSING, is_open=ending.endswith(OPENING) or parser == "deepseek_r1")


class ReasoningSplitter:
    def __init__(self, thought: Thought) -> None:
        self._held, self._decided, self._inside = "", False, thought.is_open

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the content in the next piece of text."""
        text, self._held = self._held + text, ""
        if not self._decided:
            start = text.lstrip()
            if start.startswith(OPENING):
                text, self._inside = start.removeprefix(OPENING), True
            elif OPENING.startswith(start) and not last:
                self._held = text
                return "", ""
            self._decided = True
        if not self._inside:
            return "", text
        reasoning, closed, content = text.partition(CLOSING)
        if closed or last:
            self._inside = False
            return reasoning, content
        cut = start_of_overlap(text, CLOSING)
        self._held = text[cut:]
        return text[:cut], ""
