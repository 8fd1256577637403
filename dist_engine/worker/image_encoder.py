"""Encodes a step's new images, keeps those that the scheduler says to, and gives the step their embeddings."""

import math

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import as_int64, upload
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ImageEmbeddings
from dist_engine.models.vision.tower import Tower
from dist_engine.protocol import Image
from dist_engine.step import StepImages


class ImageEncoder:
    def __init__(self, tower: Tower, context: BuildContext) -> None:
        self._tower = tower
        self._tp = context.groups.tp
        self._dtype = context.weights.dtype
        self._token_shape = (1 + tower.vision.num_deepstack, context.model.hidden_size)
        self._encoded: dict[bytes, Tensor] = {}

    def embeddings(self, images: StepImages) -> ImageEmbeddings:
        for key in images.dropped:
            del self._encoded[key]
        self._encoded.update(self._encode(images.encodes))
        parts = [self._encoded[part.key].narrow(0, part.first_in_image, part.num_tokens) for part in images.slices]
        (rows,) = upload(self._tower.device, as_int64(np.concatenate([part.in_step for part in images.slices])))
        return ImageEmbeddings(rows, torch.cat(parts))

    def _encode(self, images: list[Image]) -> dict[bytes, Tensor]:
        """The TP ranks take the images in turn. Each then adds zeros for the others', so one all-reduce joins them."""
        if self._tp.size == 1 or not images:
            return {image.key: self._tower.encode(image) for image in images}
        sizes = [image.num_tokens for image in images]
        joined = torch.zeros(sum(sizes), *self._token_shape, dtype=self._dtype, device=self._tower.device)
        for image, part in list(zip(images, joined.split(sizes), strict=True))[self._tp.rank :: self._tp.size]:
            part.copy_(self._tower.encode(image))
        joined = self._tp.all_reduce(joined.flatten(1)).view_as(joined)
        return {image.key: part.clone() for image, part in zip(images, joined.split(sizes), strict=True)}

    def encode_largest(self) -> None:
        """For the memory profile. Each rank runs it alone."""
        shape, grid = self._tower.largest_form()
        pixels = bytes(4 * math.ceil(math.prod(shape) / 4))
        image = Image(b"", [(0, math.prod(grid))], shape, grid, scales=(1, 1, 1), shifts=(0, 0, 0), pixels=pixels)
        self._tower.encode(image)
