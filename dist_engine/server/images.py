"""A body with images is prepared in two rounds. The first only takes them out, so that no helper waits for a URL."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import structs

from dist_engine.engine.input_processor import InputProcessor
from dist_engine.errors import InvalidRequest
from dist_engine.media.parts import ImagePart, take_images
from dist_engine.media.reader import ReadImages, usable
from dist_engine.server.admission import check_size
from dist_engine.server.bodies import MAX_BODY_BYTES
from dist_engine.server.reply import Reply

_OPTIONS = "mm_processor_kwargs"


@dataclass(frozen=True)
class BodyWithImages:
    data: bytearray  # its JSON, with markers in their places
    parts: dict[str, ImagePart]
    options: Any
    cache_salt: Any

    async def read(self, input_processor: InputProcessor, key_digest: bytes = b"") -> ReadImages:
        return await input_processor.read_images(self.parts, self.options, self.cache_salt, key_digest)


def split_images(content: Any, input_processor: InputProcessor) -> BodyWithImages | None:
    """Take the images and their options out of a parsed body. Returns None if it has none for the model."""
    if input_processor.config.vision is None or not isinstance(content, dict):
        return None
    options = content.pop(_OPTIONS, None)
    if options and not input_processor.config.settings.trust_request_mm_kwargs:
        raise InvalidRequest(f"{_OPTIONS} needs a server started with --trust-request-mm-kwargs.", _OPTIONS)
    parts: dict[str, ImagePart] = {}
    for field in content.keys() & {"messages", "input"}:
        content[field], found = take_images(content[field], field)
        parts |= found
    if not parts:
        return None
    data = bytearray(msgspec.json.encode(content))
    check_size(len(data), MAX_BODY_BYTES)
    return BodyWithImages(data, parts, options, content.get("cache_salt"))


def without_pixels(images: ReadImages) -> ReadImages:
    """For a helper process, which needs only the images' tokens."""
    return {**images, **{marker: image.without_pixels() for marker, image in usable(images).items()}}


def add_pixels(reply: Reply, images: ReadImages) -> None:
    pixels = {prepared.image.key: prepared.image.pixels for prepared in usable(images).values()}
    for request in reply.requests:
        prompt = request.packed_prompt
        prompt.images = [structs.replace(image, pixels=pixels[image.key]) for image in prompt.images]
