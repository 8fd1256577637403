"""A marker stands for an image in a message's text, and later in the prompt, until the image's tokens replace it.

So all that reads and rewrites conversations handles only text. A marker is random, and no client can guess one.
"""

import re
import secrets
from collections.abc import Iterable

MARKER = re.compile("\ufdd0[0-9a-f]{32}\ufdd1")  # the brackets are Unicode's noncharacters


def new_marker() -> str:
    return f"\ufdd0{secrets.token_hex(16)}\ufdd1"


def with_markers(text: str, placeholder: str, markers: Iterable[str]) -> str:
    """Put a marker in the place of each placeholder. Raises `ValueError` if their numbers differ."""
    first, *rest = text.split(placeholder)
    return first + "".join(marker + after for marker, after in zip(markers, rest, strict=True))
