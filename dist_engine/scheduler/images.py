"""Decides which images a step encodes, and which encoded ones the ranks keep."""

from collections import OrderedDict
from collections.abc import Iterator

from dist_engine.config.vision import VisionSpec
from dist_engine.protocol import Image
from dist_engine.scheduler.step_builder import StepBuilder
from dist_engine.step import ImageSlice, StepImages


def _overlapping(images: list[Image], start: int, end: int) -> Iterator[Image]:
    return (image for image in images if any(first < end and stop > start for first, stop in image.runs))


class ImageScheduler:
    """Limits a step's new images, and mirrors the ranks' cache of encoded ones.

    A step encodes images up to its token budget. Its first image is encoded whatever its size. So is the first after
    those of the short prompts that overtake, or a steady stream of these would starve a large image.

    Ranks run steps in order, so an encoded image can be dropped as soon as the present step does not read it.
    """

    def __init__(self, vision: VisionSpec, token_budget: int) -> None:
        self._keeps_runs_whole = vision.bidirectional != "none"
        self._capacity = vision.cache_tokens(token_budget)
        self._encoder_budget = token_budget  # in tokens
        self._encoded: OrderedDict[bytes, int] = OrderedDict()  # each one's tokens, the least recently used first
        self._num_cached_tokens = 0
        self._stale: list[bytes] = []  # forgotten here, and still to be dropped by the ranks
        self._in_step: dict[bytes, int] = {}  # the tokens of each image that the step reads
        self._num_overtaking = 0  # of the step's new images, those of short prompts that went ahead of their turn
        self.num_encoded = 0

    def begin_step(self) -> None:
        self._in_step = {}
        self._num_overtaking = 0

    def forget_all(self) -> None:
        self._stale += self._encoded
        self._encoded.clear()
        self._num_cached_tokens = 0

    def chunk_end(self, images: list[Image], start: int, end: int, step: StepBuilder) -> int:
        """Return where a prompt's chunk can end, in place of `end`. That is `start` if it must wait a step."""
        if self._keeps_runs_whole:
            end = _outside_runs(images, start, end, step.token_budget)
        read = dict(self._in_step)
        encodes = step.images.encodes if step.images else []
        new_tokens = sum(image.num_tokens for image in encodes)
        is_first = not encodes if step.reserved else len(encodes) == self._num_overtaking
        for image in _overlapping(images, start, end):
            if image.key in read:
                continue
            read[image.key] = image.num_tokens
            is_new = image.key not in self._encoded
            exceeds_budget = is_new and not is_first and new_tokens + image.num_tokens > self._encoder_budget
            if exceeds_budget or sum(read.values()) > self._capacity:
                return max(image.start, start)
            if is_new:
                new_tokens += image.num_tokens
                is_first = False
        return end

    def schedule(self, images: list[Image], start: int, end: int, step: StepBuilder) -> None:
        """Give the step what a chunk needs, before the chunk joins its requests."""
        first_token = sum(request.num_tokens for request in step.requests)
        for image in _overlapping(images, start, end):
            if step.images is None:
                step.images = StepImages(dropped=self._stale)
                self._stale = []
            self._use(image, step.images)
            tokens_before = 0  # of the image, in its earlier runs
            for first, stop in image.runs:
                computed = range(max(first, start), min(stop, end))
                if computed:
                    in_step = first_token + computed.start - start
                    in_image = tokens_before + computed.start - first
                    step.images.slices.append(ImageSlice(image.key, in_step, in_image, len(computed)))
                tokens_before += stop - first
        if step.reserved and step.images:
            self._num_overtaking = len(step.images.encodes)

    def _use(self, image: Image, images: StepImages) -> None:
        self._in_step[image.key] = image.num_tokens
        if image.key not in self._encoded:
            self._encoded[image.key] = image.num_tokens
            self._num_cached_tokens += image.num_tokens
            images.encodes.append(image)
            self.num_encoded += 1
        self._encoded.move_to_end(image.key)
        while self._num_cached_tokens > self._capacity:
            evicted, num_tokens = self._encoded.popitem(last=False)
            self._num_cached_tokens -= num_tokens
            images.dropped.append(evicted)


def _outside_runs(images: list[Image], start: int, end: int, max_tokens: int) -> int:
    """Move a chunk's end out of any run of image tokens, since those attend to the whole of their run."""
    for image in images:
        for first, stop in image.runs:
            if first < end < stop:
                if first > start:
                    return first
                return stop if stop - start <= max_tokens else start
    return end
