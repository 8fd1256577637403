"""The one description of a KV cache: its tensors, their type and the bytes in a block."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache, LayerShape
from dist_engine.kernels.fp8 import as_bytes


@dataclass(frozen=True)
class CacheSpec:
    layer: LayerShape
    num_layers: int = 1

    def _shape(self, blocks: int) -> tuple[int, ...]:
        layer = self.layer
        return self.num_layers, 1 if layer.latent else 2, blocks, layer.block_size, layer.num_kv_heads, layer.head_dim

    @property
    def block_bytes(self) -> int:
        return math.prod(self._shape(1)) * self.layer.cache_dtype.itemsize

    def allocate(self, blocks: int, device: torch.device) -> list[KVCache]:
        """One cache for each layer, zeroed, because kernels read the unused tail of a block."""
        if device.type == "cpu":
            # numpy leaves the zeroing to the system, which does it as each page is first touched.
            storage = torch.from_numpy(np.zeros(blocks * self.block_bytes, dtype=np.uint8)).view(self.layer.cache_dtype)
        else:
            storage = torch.zeros(self._shape(blocks), dtype=self.layer.cache_dtype, device=device)
        return [self.view(tensors) for tensors in storage.view(self._shape(blocks))]

    def view(self, tensors: Tensor) -> KVCache:
        """A layer's cache in [stored tensors, blocks, block size, KV heads, head dim]."""
        tensors = tensors.view(self.layer.cache_dtype)
        return KVCache(tensors[0], tensors[-1][..., : self.layer.value_dim])

    def stored(self, cache: KVCache) -> tuple[Tensor, ...]:
        """The tensors of a cache that have storage of their own, in a type that can be copied and sent."""
        return tuple(map(as_bytes, (cache.keys,) if self.layer.latent else (cache.keys, cache.values)))
