"""A rank's cache: where each group's blocks lie in its one piece of memory.

Backends need each layer's keys and values as contiguous tensors of blocks, although the groups share slabs. So the
memory is several planes, and a slab is the same range of each. A group deals its tensors over the planes. Here a
group with 4 tensors has 2 blocks in slab 1 of 2 planes, and `K1` is a block of layer 1's keys:

               slab 0 (zeros)   slab 1          slab 2
    plane 0  |                | K0 K1 K0 K1 | ...
    plane 1  |                | V0 V1 V0 V1 | ...

A plane's tensors are views of it that start one block apart, so a block table names only every second block of them.
That step is the group's stride. With one group, each tensor is simply a plane.

A pipeline stage has the same slabs and blocks as the others, but only its own layers' tensors in them.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.buffers import upload
from dist_engine.cache.layout import CacheLayout
from dist_engine.cache.retention import State
from dist_engine.cache.spec import CacheGroup, CacheId, cache_groups, cached_layers
from dist_engine.config.engine import EngineConfig
from dist_engine.config.ngrams import NgramSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.states import LayerStates, StateCache
from dist_engine.parallel.layout import ParallelRank, ceil_div
from dist_engine.parallel.virtual_memory import Region

# States are addressed in units of so many bytes, since their size need not divide a slab's.
_STATE_UNIT = 256


class _Storage(ABC):
    """How one group's caches lie in the planes. It is the ranks' counterpart of the group's manager."""

    num_tensors: int  # over all of the rank's layers
    tensor_block_bytes: int
    unit: int  # the bytes that a block table's entries count in
    slot_bytes: int  # the smallest piece that a kernel addresses by an int32
    holds_tokens: bool

    def __init__(self, config: EngineConfig, rank: ParallelRank, group: CacheGroup) -> None:
        self._spec = group.spec
        self._block_bytes = group.spec.block_bytes(config, rank)
        self._dtypes = [getattr(torch, tensor.dtype(config)) for tensor in group.spec.tensors]
        self._heads = group.spec.tensors[0].local_heads(rank)
        local_layers = cached_layers(config, rank)
        self.cache_ids = [CacheId(layer, group.spec.name) for layer in group.layers if layer in local_layers]

    @abstractmethod
    def view(self, tensors: list[Tensor]) -> list[Any]:
        """From the bytes of each tensor to each layer's cache."""

    @abstractmethod
    def starts(self, tensors: list[Tensor], index: int) -> list[int]:
        """Return the address of entry 0 of one of the spec's tensors, in each layer. `tensors` are as for `view`."""

    def roll_back(self, entries: np.ndarray, num_rejected: np.ndarray) -> None:  # noqa: B027
        """Take rejected drafts out of some blocks, where a later step would not simply overwrite them."""


class _PagedStorage(_Storage):
    holds_tokens = True

    def __init__(self, config: EngineConfig, rank: ParallelRank, group: CacheGroup) -> None:
        super().__init__(config, rank, group)
        self._block_entries = group.spec.entries_per_block(config)
        self.num_tensors = len(self.cache_ids) * len(group.spec.tensors)
        self.tensor_block_bytes = self._block_bytes[0]  # keys and values are equally large
        self.unit = self.tensor_block_bytes
        self.slot_bytes = self.tensor_block_bytes // self._block_entries

    def view(self, tensors: list[Tensor]) -> list[KVCache]:
        block_shape = (self._block_entries, self._heads, *self._spec.tensors[0].shape)
        tensors = [tensor.view(self._dtypes[0]).view(-1, *block_shape) for tensor in tensors]
        per_layer = len(self._spec.tensors)
        keys = tensors[::per_layer]
        values = tensors[per_layer - 1 :: per_layer]  # with one tensor, they are a part of the keys
        mixer = self._spec.mixer
        assert not isinstance(mixer, NgramSpec)
        return [KVCache(k, v[..., : mixer.value_dim]) for k, v in zip(keys, values, strict=True)]

    def starts(self, tensors: list[Tensor], index: int) -> list[int]:
        return [tensor.data_ptr() for tensor in tensors[index :: len(self._spec.tensors)]]


class _StateStorage(_Storage):
    """A layer's block is the parts of one state, side by side. An entry starts at every unit, so entries overlap."""

    holds_tokens = False
    unit = _STATE_UNIT
    slot_bytes = _STATE_UNIT

    def __init__(self, config: EngineConfig, rank: ParallelRank, group: CacheGroup) -> None:
        super().__init__(config, rank, group)
        self._part_bytes = [ceil_div(size, _STATE_UNIT) * _STATE_UNIT for size in self._block_bytes]
        self._verifies_drafts = config.speculation is not None
        self._all_layers: LayerStates | None = None
        self.num_tensors = len(self.cache_ids)
        self.tensor_block_bytes = sum(self._part_bytes)

    def view(self, tensors: list[Tensor]) -> list[Any]:
        caches = [StateCache(*self._view_parts(memory)) for memory in tensors]
        if caches and self._verifies_drafts:
            self._all_layers = LayerStates.of(caches)
        return caches

    def starts(self, tensors: list[Tensor], index: int) -> list[int]:
        return [memory.data_ptr() + sum(self._part_bytes[:index]) for memory in tensors]

    def _view_parts(self, memory: Tensor) -> list[Tensor]:
        num_entries = (len(memory) - self.tensor_block_bytes) // _STATE_UNIT + 1
        parts = []
        for tensor, dtype, size in zip(self._spec.tensors, self._dtypes, self._part_bytes, strict=True):
            rows, columns = tensor.shape
            strides = (_STATE_UNIT // dtype.itemsize, rows * columns, columns, 1)
            parts.append(memory.view(dtype).as_strided((num_entries, self._heads, rows, columns), strides))
            memory = memory[size:]
        return parts

    def roll_back(self, entries: np.ndarray, num_rejected: np.ndarray) -> None:
        """One launch serves all layers, and leaves the large matrices and the null entry alone.

        `entries` are the targets of verifications, which nothing has read or written since.
        """
        if self._all_layers:
            (rejections,) = upload(self._all_layers.offsets.device, np.column_stack([entries, num_rejected]))
            kernels.reject_drafts(rejections, self._all_layers)


class _HistoryStorage(_StateStorage):
    """A state that is only a convolution's last inputs. Later tokens overwrite rejected drafts there."""

    def view(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return each layer's [entries, rows, channels]."""
        return [self._view_parts(memory)[0].squeeze(1) for memory in tensors]


def _storage_for(config: EngineConfig, rank: ParallelRank, group: CacheGroup) -> _Storage:
    if group.spec.name == "ngrams":
        return _HistoryStorage(config, rank, group)
    kind = _StateStorage if isinstance(group.spec.retention, State) else _PagedStorage
    return kind(config, rank, group)


class CacheMemory:
    def __init__(self, config: EngineConfig, rank: ParallelRank) -> None:
        groups = cache_groups(config.model)
        storages = self._storages = [_storage_for(config, rank, group) for group in groups]
        self._num_planes = math.gcd(*(storage.num_tensors for storage in storages))
        # Each of these is by group. A stride counts units, from one block to the next in a plane.
        self._blocks_per_slab = np.array(CacheLayout.of(config).blocks_per_slab)
        self._units = np.array([storage.unit for storage in storages])
        block_bytes = np.array([storage.num_tensors * storage.tensor_block_bytes for storage in storages])
        self._strides = block_bytes // self._num_planes // self._units

        needed_width = int((self._blocks_per_slab * self._strides * self._units).max())
        alignment = math.lcm(*self._units.tolist())
        self._slab_width = ceil_div(needed_width, alignment) * alignment  # in one plane
        self.slab_bytes = self._num_planes * self._slab_width
        slots_per_slab = self._slab_width // min(storage.slot_bytes for storage in storages)
        self.most_slabs = 2**31 // slots_per_slab - 2  # slots and table entries are int32

        if rank.pp > 1:  # a block also takes the room of the layers that other stages hold
            block_bytes = self.slab_bytes / self._blocks_per_slab
        # Of one block of tokens in every layer.
        self.block_bytes = math.ceil(block_bytes[[storage.holds_tokens for storage in storages]].sum())

    def allocate(self, slabs: int, device: torch.device, region: Region | None = None) -> dict[CacheId, Any]:
        """Return each layer's caches, in so many zeroed slabs and the null slab."""
        shape = (self._num_planes, (slabs + 1) * self._slab_width)
        if region:
            self._planes = region.zeros(shape, torch.uint8)
        elif device.type == "cpu":
            # numpy leaves the zeroing to the system, which does it as each page is first touched.
            self._planes = torch.from_numpy(np.zeros(shape, dtype=np.uint8))
        else:
            self._planes = torch.zeros(shape, dtype=torch.uint8, device=device)
        self.bytes = self._planes.view(-1)
        self._tensors = [self._tensors_of(storage) for storage in self._storages]
        caches: dict[CacheId, Any] = {}
        for storage, tensors in zip(self._storages, self._tensors, strict=True):
            caches.update(zip(storage.cache_ids, storage.view(tensors), strict=True))
        return caches

    def _tensors_of(self, storage: _Storage) -> list[Tensor]:
        tensors_per_plane = storage.num_tensors // self._num_planes
        length = self._planes.shape[1] - (tensors_per_plane - 1) * storage.tensor_block_bytes
        starts = [index * storage.tensor_block_bytes for index in range(tensors_per_plane)]
        return [plane[start : start + length] for start in starts for plane in self._planes]

    def table_entries(self, groups: np.ndarray | int, blocks: np.ndarray) -> np.ndarray:
        """From the scheduler's block ids to this rank's, which depend on how many heads it holds."""
        slabs, places = np.divmod(blocks, self._blocks_per_slab[groups])
        return slabs * (self._slab_width // self._units[groups]) + places * self._strides[groups]

    def tensor_starts(self, group: int, tensor: int) -> np.ndarray:
        """Return where in `bytes` one of a group's tensors starts, in each of this rank's layers."""
        return np.array(self._storages[group].starts(self._tensors[group], tensor)) - self.bytes.data_ptr()

    def block_starts(self, group: int, blocks: np.ndarray) -> np.ndarray:
        """Return the bytes from the start of any of a group's tensors to each of these blocks."""
        return self.table_entries(group, blocks) * self._units[group]

    def roll_back(self, group: int, blocks: np.ndarray, num_rejected: np.ndarray) -> None:
        self._storages[group].roll_back(self.table_entries(group, blocks), num_rejected)

    def zero_blocks(self, group: int, blocks: np.ndarray) -> None:
        stride = int(self._strides[group])
        if stride:  # or this stage has no layer of the group
            pieces = self.table_entries(group, blocks)[:, None] + np.arange(stride)
            self._zero(pieces.ravel(), int(self._units[group]))

    def zero_slabs(self, slabs: np.ndarray) -> None:
        self._zero(slabs, self._slab_width)

    def _zero(self, pieces: np.ndarray, piece_bytes: int) -> None:
        (indices,) = upload(self._planes.device, pieces)
        kernels.zero_pieces(self._planes.view(self._num_planes, -1, piece_bytes), indices)
