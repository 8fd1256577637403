"""Takes the images out of a conversation in any of the three chat APIs, and leaves a text part with its marker."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dist_engine.chat.image_markers import new_marker
from dist_engine.chat.messages import holds_media_of_result

_IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil")
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
_NESTED = ("content", "output", "source")  # the fields that can hold parts
_MAX_DEPTH = 8  # an image in a document in a tool's result lies less deep


class ImagePart(NamedTuple):
    source: Any  # a URL. From Python, it can also be a file's bytes, a PIL image or an array.
    param: str  # its place in the request, for errors
    in_result: bool = False  # of a tool


def take_images(value: Any, param: str) -> tuple[Any, dict[str, ImagePart]]:
    """Return a copy of some messages without their images, and those by their markers."""
    parts: dict[str, ImagePart] = {}

    def visit(node: Any, place: str, in_result: bool, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            return node
        if isinstance(node, list | tuple):
            return [visit(item, f"{place}[{index}]", in_result, depth + 1) for index, item in enumerate(node)]
        if not isinstance(node, Mapping):
            return node
        if node.get("type") in _IMAGE_TYPES:
            marker = new_marker()
            parts[marker] = ImagePart(_source(node), place, in_result)
            return {"type": "text", "text": marker}
        in_result = in_result or _is_result(node)
        nested = {name: visit(node[name], f"{place}.{name}", in_result, depth + 1) for name in _NESTED if name in node}
        return {**node, **nested}

    return visit(value, param, in_result=False, depth=0), parts


def with_notes(value: Any, images: Mapping[str, Any]) -> Any:
    """Return messages or a body with the note in place of each marker that has one, and no image."""
    notes = {marker: note for marker, note in images.items() if isinstance(note, str)}

    def visit(node: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH + 2:  # the body, and a part's text
            return node
        if isinstance(node, list):
            return [visit(item, depth + 1) for item in node]
        if isinstance(node, Mapping):
            return {name: visit(member, depth + 1) for name, member in node.items()}
        return notes.get(node, node) if isinstance(node, str) else node

    return visit(value, depth=0) if notes else value


def _is_result(node: Mapping[str, Any]) -> bool:
    is_result = node.get("role") in ("tool", "function") or node.get("type") in _RESULT_TYPES
    return is_result or holds_media_of_result(node.get("content"))


def _source(part: Mapping[str, Any]) -> Any:
    """Return the URL or the image of a part in any API's spelling, or None if it has neither."""
    given = next((part[name] for name in ("image_url", "source", "image_pil", "image", "url") if name in part), None)
    if not isinstance(given, Mapping):
        return given
    if given.get("type") == "base64" and isinstance(given.get("data"), str):
        return f"data:;base64,{given['data']}"
    return given.get("url")
