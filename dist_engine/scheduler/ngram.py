"""Prompt lookup: guesses that a request's last tokens go on as they did where they last occurred."""

import sys

from dist_engine.scheduler.request import Request


def lookup(request: Request, shortest: int, longest: int, count: int, reach: int) -> list[int]:
    """The `count` tokens after the longest match among the last `reach` tokens, or none."""
    tokens = request.tokens
    # With a character for each token, the search is one call into C.
    request.text += "".join([chr(token % sys.maxunicode) for token in tokens[len(request.text) :]])
    text, after = request.text, None
    end = len(text) - 1
    for size in range(shortest, min(longest, len(text) - 1) + 1):
        # A longer match holds a shorter one, so it cannot end later.
        if (found := text.rfind(text[-size:], max(len(text) - reach, 0), end)) < 0:
            break
        after = end = found + size
    # A match that overlaps the end is a repetition, which may well go on.
    return [] if after is None else [tokens[after + nth % (len(tokens) - after)] for nth in range(count)]
