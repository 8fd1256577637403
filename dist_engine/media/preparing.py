"""What a helper process does with one image."""

import hashlib
import math
import sys
from typing import Any, NamedTuple

import numpy as np
from msgspec import msgpack, structs
from PIL import Image as Pillow

from dist_engine.config.hf_config import Json
from dist_engine.config.vision import VisionSpec
from dist_engine.errors import quote
from dist_engine.media.decode import as_rgb, decode
from dist_engine.media.files import BadImage
from dist_engine.media.processors import RESIZERS, make_processor, normalization
from dist_engine.protocol import Image


class PreparedImage(NamedTuple):
    image: Image  # with no runs yet
    text: str  # what replaces its marker

    def without_pixels(self) -> "PreparedImage":
        return self._replace(image=structs.replace(self.image, pixels=b""))


class ImagePreparer:
    """Decodes and resizes images for one model, and gives each its key."""

    def __init__(self, vision: VisionSpec) -> None:
        self._vision = vision
        self._processor = make_processor(vision, {})
        self._tower_digest = hashlib.sha256(msgpack.encode(vision.config, order="deterministic")).digest()

    def warm_up(self) -> None:
        """Do nothing. The call starts a process, so that the first image need not wait for one."""

    def prepare(self, source: Any, options: Json, salt: bytes) -> PreparedImage | str:
        """Return the image, or the message of its `BadImage`. `source` is a file's bytes or a PIL image."""
        try:
            return self._prepare(decode(source) if isinstance(source, bytes) else as_rgb(source), options, salt)
        except BadImage as error:
            return str(error)

    def _prepare(self, rgb: Pillow.Image, options: Json, salt: bytes) -> PreparedImage:
        vision = self._vision
        try:
            processor = make_processor(vision, options) if options else self._processor
            resized = RESIZERS[vision.kind](vision, processor, rgb)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise BadImage(f"cannot be resized with these mm_processor_kwargs: {quote(error):.200}") from None
        num_tokens = math.prod(resized.grid)
        if not 0 < num_tokens <= vision.max_tokens:
            raise BadImage(f"would take {num_tokens:,} tokens, and this server allows {vision.max_tokens:,} for one")
        pixels = resized.pixels.astype(np.uint8).tobytes()
        pixels += bytes(-len(pixels) % 4)
        scales, shifts = normalization(processor)
        image = Image(b"", [], resized.pixels.shape, resized.grid, scales, shifts, pixels)
        digest = hashlib.sha256(msgpack.encode([self._tower_digest, image])).digest()
        key = hashlib.sha256(msgpack.encode([salt, digest])).digest()
        return PreparedImage(structs.replace(image, key=key, name=digest.hex()), resized.text)


def set_up_helper(vision: VisionSpec) -> ImagePreparer:
    """Hide torch from transformers. Its PIL processors need none, and importing it is most of a helper's start."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    return ImagePreparer(vision)
