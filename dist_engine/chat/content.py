"""Turns the content parts of all three chat APIs into the text that the model reads."""

from collections.abc import Mapping
from typing import Any

from dist_engine.errors import InvalidRequest

# By a part's type, the field that holds its text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# By a part's type, what the model would have to support.
MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_pil", "image_embeds"), "images"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("file", "input_file", "document"), "files"),
}


def content_text(content: Any, param: str) -> str:
    """The text of a message's content, which is the request's field `param`.

    Media is refused, since the answer would ignore what was asked about.
    """
    return _text(content, param, in_result=False)


def result_text(content: Any, param: str) -> str:
    """The text of a tool's result, with a note in the place of media.

    A result stays in an agent's history, so a refusal would fail every later turn too.
    """
    return _text(content, param, in_result=True)


def _text(content: Any, param: str, in_result: bool) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{param} must be a string or a list of parts.", param)
    return "\n".join(_part_text(part, param, in_result) for part in content)


def _part_text(part: Any, param: str, in_result: bool) -> str:
    if not isinstance(part, Mapping):
        return _string(part, param)
    kind = str(part.get("type"))
    if kind in _TEXT_PARTS:
        return _string(part.get(_TEXT_PARTS[kind]), param)
    if kind == "tool_reference":
        tool_name = _string(part.get("tool_name", part.get("name")), param)
        return f"The tool {tool_name} is loaded."
    if kind == "search_result":
        return _with_heading(part, ("title", "source"), _text(part.get("content"), param, in_result))
    if kind == "document" and _is_text_source(part.get("source")):
        content = part["source"].get("data", part["source"].get("content"))
        return _with_heading(part, ("title", "context"), _text(content, param, in_result))
    if kind not in MEDIA_PARTS:
        raise InvalidRequest(f"{param} has a part of type {kind!r:.60}, which is not supported.", param)
    cause = f"this model does not support {MEDIA_PARTS[kind]}"
    if in_result:
        return f"[Left out, because {cause}.]"
    raise InvalidRequest(f"{param} has a part of type {kind!r}, and {cause} on this server.", param)


def _string(value: Any, param: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{param} has a part with no text.", param)
    return value


def _is_text_source(source: Any) -> bool:
    return isinstance(source, Mapping) and source.get("type") in ("text", "content")


def _with_heading(part: Mapping[str, Any], fields: tuple[str, ...], text: str) -> str:
    heading = [str(part[field]) for field in fields if part.get(field)]
    return "\n".join([*heading, text])
