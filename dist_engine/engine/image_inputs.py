"""Reads the images of the Python API's prompts and conversations, and leaves markers in their places."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from dist_engine.chat.image_markers import new_marker, with_markers
from dist_engine.engine.input_processor import IMAGE_MARKERS, InputProcessor, PromptType
from dist_engine.engine.validation import check_prompt
from dist_engine.errors import InvalidRequest
from dist_engine.media.parts import ImagePart, take_images, with_notes
from dist_engine.media.preparing import PreparedImage
from dist_engine.media.reader import ReadImages, usable
from dist_engine.media.spans import expand_ids

T = TypeVar("T")
_READS_AT_ONCE = 16  # so that a long list of URLs opens few connections


class Marked(NamedTuple):
    content: Any  # a prompt or a conversation
    images: ReadImages


def has_media(prompt: PromptType) -> bool:
    return isinstance(prompt, Mapping) and bool(prompt.get("multi_modal_data"))


def run_on_own_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    """The caller's thread can have an event loop already, as in a notebook."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def read_all(reads: Iterable[Coroutine[Any, Any, Marked]]) -> Marked:
    """Run reads side by side, and return a list of their contents with all their images."""
    waiting = enumerate(reads)
    by_index: dict[int, Marked] = {}

    async def read_in_turn() -> None:
        for index, read in waiting:
            by_index[index] = await read

    async def read_side_by_side() -> None:
        await asyncio.gather(*(read_in_turn() for _ in range(_READS_AT_ONCE)))

    run_on_own_thread(read_side_by_side())
    results = [by_index[index] for index in range(len(by_index))]
    images = {marker: image for result in results for marker, image in result.images.items()}
    return Marked([result.content for result in results], images)


async def read_conversation(input_processor: InputProcessor, messages: Any, options: Any) -> Marked:
    marked, parts = take_images(messages, "messages")
    images = await input_processor.read_images(parts, options, cache_salt=None) if parts else {}
    return Marked(with_notes(marked, images), images)


async def read_prompt(input_processor: InputProcessor, prompt: PromptType) -> Marked:
    if not (isinstance(prompt, Mapping) and has_media(prompt)):
        return Marked(prompt, {})
    parts = {new_marker(): ImagePart(source, "multi_modal_data") for source in _sources(prompt["multi_modal_data"])}
    images = await input_processor.read_images(parts, prompt.get("mm_processor_kwargs"), prompt.get("cache_salt"))
    marked = {name: value for name, value in prompt.items() if name != "multi_modal_data"}
    if "prompt_token_ids" in prompt:
        prepared = usable(images)
        ids = _expanded(input_processor, prompt["prompt_token_ids"], [prepared[marker] for marker in parts])
        return Marked(marked | {"prompt_token_ids": ids, IMAGE_MARKERS: list(parts)}, images)
    assert input_processor.config.vision
    placeholder = input_processor.config.vision.placeholder
    text = prompt.get("prompt")
    if not isinstance(text, str) or text.count(placeholder) != len(parts):
        raise InvalidRequest(f"The prompt must have {placeholder} once for each of its {len(parts)} images.", "prompt")
    return Marked(marked | {"prompt": with_markers(text, placeholder, parts)}, images)


def _sources(data: Any) -> list[Any]:
    if not isinstance(data, Mapping):
        raise InvalidRequest('multi_modal_data must be {"image": an image or a list of them}.', "multi_modal_data")
    for kind in data.keys() - {"image"}:
        raise InvalidRequest(f"multi_modal_data has {kind!r:.40}, and only images are supported.", "multi_modal_data")
    return list(data["image"]) if isinstance(data["image"], list | tuple) else [data["image"]]


def _expanded(input_processor: InputProcessor, given: Any, images: list[PreparedImage]) -> list[int]:
    """Return ids that have all the images' tokens. They can have those already, or a placeholder for each image."""
    vision = input_processor.config.vision
    assert vision
    ids = list(check_prompt(given, input_processor.config))
    tokenizer = input_processor.require_tokenizer()
    placeholder_id = tokenizer.pretrained.convert_tokens_to_ids(vision.placeholder)
    is_expanded = ids.count(vision.image_token_id) == sum(prepared.image.num_tokens for prepared in images)
    if is_expanded or ids.count(placeholder_id) != len(images):
        return ids
    return expand_ids(ids, placeholder_id, [tokenizer.encode(prepared.text, False) for prepared in images])
