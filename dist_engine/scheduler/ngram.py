"""Prompt lookup: guesses that a request's last tokens go on as they did where they last occurred."""

import sys

from dist_engine.scheduler.request import Request


def lookup(request: Request, shortest: int, longest: int, count: int, reach: int) -> list[int]:
    """The `count` tokens that followed the longest earlier match of the request's end, or none.

    A match has `shortest` to `longest` tokens, and lies among the last `reach`. Of equally long ones the latest wins.
    """
    tokens = request.tokens
    # With a character for each token, the search is one call into C.
    new_tokens = tokens[len(request.text) :]
    request.text += "".join([chr(token % sys.maxunicode) for token in new_tokens])
    text = request.text

    search_start = max(len(text) - reach, 0)
    search_end = len(text) - 1  # so that the end does not match itself
    match_end = None
    for size in range(shortest, min(longest, len(text) - 1) + 1):
        found = text.rfind(text[-size:], search_start, search_end)
        if found < 0:
            break
        match_end = found + size
        search_end = match_end  # a longer match holds a shorter one, so it cannot end later
    if match_end is None:
        return []
    # If fewer than `count` tokens follow the match, they are a repetition, which may well go on.
    period = len(tokens) - match_end
    return [tokens[match_end + index % period] for index in range(count)]
