"""A rank's KV cache: where each group's blocks lie in its one piece of memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache, LayerShape
from dist_engine.attention.shapes import RankShapes
from dist_engine.buffers import upload
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import DeltaNetSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.delta_net import StateCache
from dist_engine.kernels.fp8 import as_bytes
from dist_engine.parallel.cache_layout import CacheLayout, cache_groups, cached_layers, state_group
from dist_engine.parallel.layout import ParallelRank, ceil_div, split_evenly

# States are addressed in units of so many bytes, since their size need not divide a slab's.
_STATE_UNIT = 256


def indexer_cache(layer: int) -> int:
    """Caches are found by their layer's number. A layer's second cache, its indexer's, is under this one."""
    return -1 - layer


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


@dataclass(frozen=True)
class StateSpec:
    """What one layer with a recurrent state stores for a request."""

    spec: DeltaNetSpec
    heads: int
    dtype: torch.dtype

    @property
    def part_bytes(self) -> list[int]:
        sizes = map(math.prod, self.spec.head_parts(self.dtype.itemsize))
        return [ceil_div(self.heads * size, _STATE_UNIT) * _STATE_UNIT for size in sizes]

    def view(self, memory: Tensor) -> StateCache:
        """An entry starts at every unit of `memory`, so neighbouring ones overlap."""
        entries, parts = (len(memory) - sum(self.part_bytes)) // _STATE_UNIT + 1, []
        for (rows, columns, itemsize), size in zip(
            self.spec.head_parts(self.dtype.itemsize), self.part_bytes, strict=True
        ):
            flat, memory = memory.view(torch.float32 if itemsize == 4 else self.dtype), memory[size:]
            strides = (_STATE_UNIT // itemsize, rows * columns, columns, 1)
            parts.append(flat.as_strided((entries, self.heads, rows, columns), strides))
        return StateCache(*parts)


class _Group(NamedTuple):
    tensors: int
    size: int  # the bytes of a block in one tensor
    unit: int  # the bytes that its table entries count in


class CacheMemory:
    """Backends need each layer's keys and values as contiguous tensors of blocks, although the groups share slabs.

    So the memory is several planes, and a slab is the same range of each. A group deals its tensors over the planes.
    If it has `stride` tensors for each plane, those are views of the plane that start one block apart, and a block
    table names only every `stride`th block of them. With one group, each tensor is simply a plane.

    A pipeline stage has the same slabs and blocks as the others, but only its own layers' tensors in them.
    """

    def __init__(self, config: EngineConfig, rank: ParallelRank) -> None:
        own = cached_layers(config, rank)
        self._layers = [
            [indexer_cache(layer) if group.attention.is_indexer else layer for layer in group.layers if layer in own]
            for group in cache_groups(config.model)
        ]
        self._specs = [CacheSpec(shapes.group_layer) for shapes in RankShapes.of_each_cache_group(config, rank)]
        self._groups = groups = [
            _Group(len(layers) * spec.num_tensors, spec.tensor_block_bytes, spec.tensor_block_bytes)
            for layers, spec in zip(self._layers, self._specs, strict=True)
        ]
        # A block of every layer that has keys and values.
        self.block_bytes = sum(group.tensors * group.size for group in groups)
        slot_bytes = min(group.size for group in groups) // config.settings.block_size
        self.state_spec, self._state_layers = None, list[int]()
        if states := state_group(config.model):
            heads = len(split_evenly(states.spec.value_heads, rank.tp)[rank.tp_rank])
            self.state_spec = StateSpec(states.spec, heads, getattr(torch, config.dtype))
            self._state_layers = [layer for layer in states.layers if layer in own]
            slot_bytes = min(slot_bytes, _STATE_UNIT)
            groups.append(_Group(len(self._state_layers), sum(self.state_spec.part_bytes), _STATE_UNIT))
        self._planes, per_slab = math.gcd(*(group.tensors for group in groups)), CacheLayout.of(config).blocks_per_slab
        units = [group.unit for group in groups]
        strides = [group.tensors // self._planes * group.size // group.unit for group in groups]
        needed = max(map(math.prod, zip(per_slab, units, strides, strict=True)))
        self._width = ceil_div(needed, math.lcm(*units)) * math.lcm(*units)  # of a slab, in one plane
        self._by_group = np.array([per_slab, units, strides])
        self.slab_bytes = self._planes * self._width
        if rank.pp > 1:  # a block also takes the room of the layers that other stages hold
            self.block_bytes = math.ceil(sum(self.slab_bytes / count for count in per_slab[: len(self._layers)]))
        self.most_slabs = 2**31 // (self._width // slot_bytes) - 2  # slots and table entries are int32

    def allocate(self, slabs: int, device: torch.device) -> tuple[dict[int, KVCache], dict[int, StateCache]]:
        """Each layer's cache, in so many zeroed slabs and the null slab."""
        shape = (self._planes, (slabs + 1) * self._width)
        if device.type == "cpu":
            # numpy leaves the zeroing to the system, which does it as each page is first touched.
            self._storage = torch.from_numpy(np.zeros(shape, dtype=np.uint8))
        else:
            self._storage = torch.zeros(shape, dtype=torch.uint8, device=device)
        caches, states = {}, {}
        for layers, spec, group in zip(self._layers, self._specs, self._groups, strict=False):
            tensors = [x.view(spec.layer.cache_dtype).view(-1, *spec.block_shape) for x in self._tensors(group)]
            for nth, layer in enumerate(layers):
                caches[layer] = spec.view(tensors[nth * spec.num_tensors : (nth + 1) * spec.num_tensors])
        if self.state_spec:
            states = dict(
                zip(self._state_layers, map(self.state_spec.view, self._tensors(self._groups[-1])), strict=True)
            )
        return caches, states

    def _tensors(self, group: _Group) -> list[Tensor]:
        starts = range(0, group.tensors // self._planes * group.size, group.size)
        return [plane[start : start + len(plane) - starts[-1]] for start in starts for plane in self._storage]

    def table_entries(self, groups: np.ndarray | int, blocks: np.ndarray) -> np.ndarray:
        """From the scheduler's block ids to this rank's, which depend on how many heads it holds."""
        per_slab, unit, stride = self._by_group[:, groups]
        slab, nth = np.divmod(blocks, per_slab)
        return slab * (self._width // unit) + nth * stride

    def state_entries(self, blocks: np.ndarray) -> np.ndarray:
        return self.table_entries(-1, blocks)

    def zero_blocks(self, group: int, blocks: np.ndarray) -> None:
        _, unit, stride = self._by_group[:, group].tolist()
        if stride:
            self._zero((self.table_entries(group, blocks)[:, None] + np.arange(stride)).ravel(), unit)

    def zero_slabs(self, slabs: np.ndarray) -> None:
        self._zero(slabs, self._width)

    def _zero(self, indices: np.ndarray, size: int) -> None:
        kernels.zero_pieces(self._storage.view(self._planes, -1, size), upload(self._storage.device, indices)[0])
