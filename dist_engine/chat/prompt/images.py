"""Shows a template a conversation's images as the content parts that it expects."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from dist_engine.chat.image_markers import MARKER, with_markers
from dist_engine.chat.messages import Message
from dist_engine.chat.prompt.probing import Render

# With the line breaks that joined it to its neighbouring parts.
_MARKED_PART = re.compile(f"\n?({MARKER.pattern})\n?")
_ZERO_WIDTH_SPACE = "\u200b"


class ImageTokens(NamedTuple):
    """As in `VisionSpec`."""

    placeholder: str
    image_token: str


def with_result_images_after(messages: list[Message]) -> Iterator[Message]:
    """Move the images of tool results to a user's message after them, since most templates take only text there."""
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            yield from group
            continue
        markers = []
        for message in group:
            markers += MARKER.findall(message.content)
            yield replace(message, content=MARKER.sub("[An image, which follows.]", message.content))
        if markers:
            yield Message("user", "\n".join(markers))


def render_with_images(render: Render, tokens: ImageTokens, messages: list[dict[str, Any]], **variables: Any) -> str:
    """Render with the template, and return a prompt that has the images' markers in place of its placeholders."""
    markers = [marker for message in messages for marker in MARKER.findall(message["content"] or "")]
    if not markers:
        return render(messages, **variables)
    with_parts = [message | {"content": _parts(message["content"])} for message in _escaped(messages, tokens)]
    prompt = render(with_parts, **_escaped(variables, tokens))
    num_written = prompt.count(tokens.placeholder)
    if num_written != len(markers):
        raise ValueError(f"It wrote {tokens.placeholder} {num_written} times for {len(markers)} images.")
    return with_markers(prompt, tokens.placeholder, markers)


def _parts(content: str | None) -> str | list[dict[str, str]] | None:
    if not (content and MARKER.search(content)):
        return content
    pieces = filter(None, _MARKED_PART.split(content))
    return [{"type": "image"} if MARKER.fullmatch(piece) else {"type": "text", "text": piece} for piece in pieces]


def _escaped(value: Any, tokens: ImageTokens) -> Any:
    """Break up any text that spells an image's token, so that it stays text and is not taken for one more image."""
    if isinstance(value, str):
        for token in set(tokens):
            value = value.replace(token, token[0] + _ZERO_WIDTH_SPACE + token[1:])
        return value
    if isinstance(value, Mapping):
        return {key: _escaped(member, tokens) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(member, tokens) for member in value]
    return value
