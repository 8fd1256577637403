"""Lets a request name an image that its replica has had before, in place of carrying the pixels again."""

from collections import OrderedDict

from msgspec import structs

from dist_engine.protocol import Image, NewRequest

_MAX_BYTES = 512 << 20
_MAX_IMAGES = 1000


class PixelCache:
    """The coordinator has one for each leader, and the leader has its twin.

    Both see the same requests in the same order, so they evict alike without telling each other.
    """

    def __init__(self) -> None:
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # by key, the least recently used first
        self._pixels: dict[bytes, bytes] = {}  # only at the leader
        self._total_bytes = 0

    def strip(self, request: NewRequest) -> NewRequest:
        """At the coordinator: return the request without the pixels that the leader has."""
        if not request.prompt.images:
            return request
        images = []
        for image in request.prompt.images:
            images.append(structs.replace(image, pixels=b"") if image.key in self._sizes else image)
            self._use(image)
        return structs.replace(request, prompt=structs.replace(request.prompt, images=images))

    def restore(self, request: NewRequest) -> None:
        """At the leader: give the request's images their pixels back."""
        for image in request.prompt.images:
            image.pixels = self._pixels.setdefault(image.key, image.pixels)
            self._use(image)

    def _use(self, image: Image) -> None:
        if image.key not in self._sizes:
            self._sizes[image.key] = len(image.pixels)
            self._total_bytes += len(image.pixels)
        self._sizes.move_to_end(image.key)
        while self._total_bytes > _MAX_BYTES or len(self._sizes) > _MAX_IMAGES:
            evicted, size = self._sizes.popitem(last=False)
            self._total_bytes -= size
            self._pixels.pop(evicted, None)
