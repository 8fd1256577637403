"""Gets a request's images, has helper processes prepare them side by side, and keeps the recent ones."""

import asyncio
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec import msgpack
from PIL import Image as Pillow

from dist_engine.config.engine import EngineConfig
from dist_engine.config.hf_config import Json
from dist_engine.config.vision import options_problem
from dist_engine.errors import InvalidRequest
from dist_engine.media import files
from dist_engine.media.decode import MAX_PIXELS
from dist_engine.media.files import BadImage
from dist_engine.media.parts import ImagePart
from dist_engine.media.preparing import ImagePreparer, PreparedImage, set_up_helper
from dist_engine.process_pool import ProcessPool, TooCostly

# By marker: each image, or the note that stands in a tool's result for one that cannot be used.
ReadImages = Mapping[str, PreparedImage | str]

_MAX_PROCESSES = 8
_CPU_SECONDS = 30.0
_BYTES_PER_PIXEL = 24  # the copies that decoding, rotating and resizing hold at once
_IMAGES_AT_ONCE = 4  # of one request, so that another's need not wait for all of them


def usable(images: ReadImages) -> dict[str, PreparedImage]:
    return {marker: image for marker, image in images.items() if not isinstance(image, str)}


class ImageReader:
    """Turns a request's image parts into pixels and tokens. Any thread's event loop may call `read`."""

    def __init__(self, config: EngineConfig) -> None:
        from dist_engine.media.fetch import fetch  # late, since a text model has no use for the HTTP client

        assert config.vision
        self._fetch = partial(fetch, allowed_domains=config.settings.allowed_media_domains)
        self._config = config
        self._vision = config.vision
        self._pool = ProcessPool(
            "Decoding the image",
            max_processes=min(max((os.cpu_count() or 1) // 2, 2), _MAX_PROCESSES),
            memory_bytes=_BYTES_PER_PIXEL * MAX_PIXELS,
            setup=partial(set_up_helper, config.vision),
        )
        self._recent: OrderedDict[bytes, PreparedImage] = OrderedDict()  # the least recently used first
        self._recent_bytes = 0
        self._lock = threading.Lock()
        self.num_prepared = 0

    def warm_up(self) -> None:
        self._pool.submit(ImagePreparer.warm_up, cpu_seconds=_CPU_SECONDS)

    async def read(self, parts: Mapping[str, ImagePart], options: Any, salt: bytes) -> ReadImages:
        """Return the images by their markers. `options` are the request's `mm_processor_kwargs`, or None.

        A prepared image is reused only for a request with the same `salt`.
        """
        options = self._checked_options(options)
        images: dict[str, PreparedImage | str] = self._left_out(parts)
        waiting = iter([marker for marker in parts if marker not in images])
        num_tokens = 0

        async def read_in_turn() -> None:
            nonlocal num_tokens
            for marker in waiting:
                image = images[marker] = await self._read_part(parts[marker], options, salt)
                num_tokens += 0 if isinstance(image, str) else image.image.num_tokens
                if num_tokens > self._config.max_model_len:
                    limit = f"this model's maximum context length of {self._config.max_model_len} tokens"
                    raise InvalidRequest(f"The images alone are longer than {limit}.", "messages")

        readers = [asyncio.create_task(read_in_turn()) for _ in range(min(len(parts), _IMAGES_AT_ONCE))]
        try:
            await asyncio.gather(*readers)
        finally:
            for reader in readers:
                reader.cancel()
        return images

    def _checked_options(self, options: Any) -> Json:
        if not isinstance(options, Mapping | None):
            raise InvalidRequest("mm_processor_kwargs must be an object.", "mm_processor_kwargs")
        problem = options_problem(self._vision.options, dict(options or {}))
        if problem:
            raise InvalidRequest(f"mm_processor_kwargs {problem}", "mm_processor_kwargs")
        return dict(options or {})

    def _left_out(self, parts: Mapping[str, ImagePart]) -> dict[str, PreparedImage | str]:
        """Return notes for the oldest images of tools' results, if the request has too many images with those."""
        limit = self._vision.max_images
        excess = max(len(parts) - limit, 0)
        of_results = [marker for marker, part in parts.items() if part.in_result]
        if excess > len(of_results):
            message = f"The request has {len(parts)} images, and --limit-mm-per-prompt allows {limit}."
            raise InvalidRequest(message, "messages")
        return dict.fromkeys(of_results[:excess], "[Left out, because there are too many images.]")

    async def _read_part(self, part: ImagePart, options: Json, salt: bytes) -> PreparedImage | str:
        """Return the image, or a note if it is bad and in a tool's result, since a 400 would fail later turns too."""
        try:
            return await self._prepare(await self._content(part.source), options, salt)
        except BadImage as error:
            if part.in_result:
                return f"[Left out, because this image {error}.]"
            raise InvalidRequest(f"The image in {part.param} {error}.", part.param) from None

    async def _content(self, source: Any) -> bytes | Pillow.Image:
        if isinstance(source, bytes | Pillow.Image):
            return source
        if hasattr(source, "__array__"):
            return _from_array(np.asarray(source))
        if not isinstance(source, str):
            raise BadImage("has no URL and no data")
        match source[:5].lower():
            case "data:":
                return await asyncio.to_thread(files.read_data_url, source)
            case "file:":
                allowed_folder = self._config.settings.allowed_local_media_path
                return await asyncio.to_thread(files.read_file_url, source, allowed_folder)
            case _:
                return await self._fetch(source)

    async def _prepare(self, content: bytes | Pillow.Image, options: Json, salt: bytes) -> PreparedImage:
        name = await asyncio.to_thread(_name_of, content, options, salt)
        with self._lock:
            if name in self._recent:
                self._recent.move_to_end(name)
                return self._recent[name]
        call = self._pool.submit(ImagePreparer.prepare, content, options, salt, cpu_seconds=_CPU_SECONDS)
        try:
            prepared = await asyncio.wrap_future(call)
        except TooCostly:
            raise BadImage("takes too much time or memory to decode") from None
        if isinstance(prepared, str):
            raise BadImage(prepared)
        self._keep(name, prepared)
        return prepared

    def _keep(self, name: bytes, prepared: PreparedImage) -> None:
        with self._lock:
            self.num_prepared += 1
            if name not in self._recent:
                self._recent[name] = prepared
                self._recent_bytes += _size_of(prepared)
            while self._recent_bytes > self._config.settings.mm_processor_cache_gb * 2**30:
                _, evicted = self._recent.popitem(last=False)
                self._recent_bytes -= _size_of(evicted)

    def close(self) -> None:
        self._pool.close()


def _size_of(prepared: PreparedImage) -> int:
    return len(prepared.image.pixels) + len(prepared.text)


def _from_array(array: np.ndarray) -> Pillow.Image:
    if array.dtype != np.uint8 or array.ndim not in (2, 3):
        raise BadImage("must be an array of bytes, as [height, width] or with channels last")
    if array.ndim == 3 and array.shape[2] not in (3, 4):
        raise BadImage("must have its 3 or 4 channels last")
    return Pillow.fromarray(array)


def _name_of(content: bytes | Pillow.Image, options: Json, salt: bytes) -> bytes:
    """Return a digest of all that decides what an image is prepared into."""
    if isinstance(content, bytes):
        return hashlib.sha256(msgpack.encode([salt, repr(options), hashlib.sha256(content).digest()])).digest()
    form = [content.mode, content.size, content.getpalette(), repr(content.info)]  # its info holds its EXIF
    return _name_of(msgpack.encode([form, content.tobytes()]), options | {"decoded": True}, salt)
