"""A rank's KV cache: where each group's blocks lie in its one piece of memory."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache, LayerShape
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.buffers import upload
from dist_engine.kernels.fp8 import as_bytes
from dist_engine.parallel.cache_layout import CacheLayout, cache_groups
from dist_engine.parallel.layout import ParallelRank, ceil_div


@dataclass(frozen=True)
class CacheSpec:
    """What one layer stores."""

    layer: LayerShape

    @property
    def num_tensors(self) -> int:
        return 1 if self.layer.latent else 2

    @property
    def block_shape(self) -> tuple[int, int, int]:
        return self.layer.block_size, self.layer.num_kv_heads, self.layer.head_dim

    @property
    def tensor_block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.layer.cache_dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.num_tensors * self.tensor_block_bytes

    def view(self, tensors: Tensor | list[Tensor]) -> KVCache:
        """A layer's cache in its stored tensors, each [blocks, block size, KV heads, head dim]."""
        keys, values = (tensors[index].view(self.layer.cache_dtype) for index in (0, -1))
        return KVCache(keys, values[..., : self.layer.value_dim])

    def stored(self, cache: KVCache) -> tuple[Tensor, ...]:
        """The tensors of a cache that have storage of their own, in a type that can be copied and sent."""
        return tuple(map(as_bytes, (cache.keys, cache.values)[: self.num_tensors]))


class CacheMemory:
    """Backends need each layer's keys and values as contiguous tensors of blocks, although the groups share slabs.

    So the memory is several planes, and a slab is the same range of each. A group deals its tensors over the planes.
    If it has `stride` tensors for each plane, those are views of the plane that start one block apart, and a block
    table names only every `stride`th block of them. With one group, each tensor is simply a plane.
    """

    def __init__(self, config: EngineConfig, rank: ParallelRank) -> None:
        self._layers = [group.layers for group in cache_groups(config.model)]
        self._specs = [CacheSpec(shapes.group_layer) for shapes in RankShapes.of_each_cache_group(config, rank)]
        self._per_slab = CacheLayout.of(config).blocks_per_slab
        tensors = [len(layers) * spec.num_tensors for layers, spec in zip(self._layers, self._specs, strict=True)]
        self._planes = math.gcd(*tensors)
        self._strides = [count // self._planes for count in tensors]
        self._units = [spec.tensor_block_bytes for spec in self._specs]
        needed = max(map(math.prod, zip(self._per_slab, self._strides, self._units, strict=True)))
        self._width = ceil_div(needed, math.lcm(*self._units)) * math.lcm(*self._units)  # of a slab, in one plane
        self._by_group = np.array([self._per_slab, self._units, self._strides])
        self.slab_bytes = self._planes * self._width
        # A block of every layer.
        self.block_bytes = sum(count * unit for count, unit in zip(tensors, self._units, strict=True))
        # Slots are int32.
        self.most_slabs = 2**31 // (config.settings.block_size * self._width // min(self._units)) - 2

    def allocate(self, slabs: int, device: torch.device) -> list[KVCache]:
        """One cache for each layer, in so many zeroed slabs and the null slab."""
        shape = (self._planes, (slabs + 1) * self._width)
        if device.type == "cpu":
            # numpy leaves the zeroing to the system, which does it as each page is first touched.
            self._storage = torch.from_numpy(np.zeros(shape, dtype=np.uint8))
        else:
            self._storage = torch.zeros(shape, dtype=torch.uint8, device=device)
        caches = {}
        for layers, spec, stride in zip(self._layers, self._specs, self._strides, strict=True):
            blocks = self._storage.view(spec.layer.cache_dtype).view(self._planes, -1, *spec.block_shape)
            count = blocks.shape[1] - stride + 1
            tensors = [plane[start : start + count] for start in range(stride) for plane in blocks]
            for nth, layer in enumerate(layers):
                caches[layer] = spec.view(tensors[nth * spec.num_tensors : (nth + 1) * spec.num_tensors])
        return [caches[layer] for layer in sorted(caches)]

    def table_entries(self, groups: np.ndarray | int, blocks: np.ndarray) -> np.ndarray:
        """From the scheduler's block ids to this rank's, which depend on how many heads it holds."""
        per_slab, unit, stride = self._by_group[:, groups]
        slab, nth = np.divmod(blocks, per_slab)
        return slab * (self._width // unit) + nth * stride

    def zero_blocks(self, group: int, blocks: np.ndarray) -> None:
        entries = self.table_entries(group, blocks)[:, None] + np.arange(self._strides[group])
        self._zero(entries.ravel(), self._units[group])

    def zero_slabs(self, slabs: np.ndarray) -> None:
        self._zero(slabs, self._width)

    def _zero(self, indices: np.ndarray, size: int) -> None:
        pieces = self._storage.view(self._planes, -1, size)
        words = pieces if size % 8 else pieces.view(torch.int64)
        words.index_fill_(1, upload(words.device, indices)[0].long(), 0)
