"""How a layer's keys and values lie in tensors, for code that builds a cache of its own."""

from dataclasses import dataclass

from torch import Tensor

from dist_engine.attention.contract import KVCache, LayerShape
from dist_engine.kernels.fp8 import as_bytes


@dataclass(frozen=True)
class KVFormat:
    layer: LayerShape

    @property
    def num_tensors(self) -> int:
        """A latent's values are a view of its keys."""
        return 1 if self.layer.latent else 2

    @property
    def block_shape(self) -> tuple[int, int, int]:
        return self.layer.block_size, self.layer.num_kv_heads, self.layer.head_dim

    def view(self, tensors: Tensor | list[Tensor]) -> KVCache:
        """Return the cache that lies in these tensors, each [blocks, block size, KV heads, head dim]."""
        keys = tensors[0].view(self.layer.cache_dtype)
        values = tensors[-1].view(self.layer.cache_dtype)
        return KVCache(keys, values[..., : self.layer.value_dim])

    def stored(self, cache: KVCache) -> list[Tensor]:
        """Return the tensors of a cache that have storage of their own, in a type that can be copied and sent."""
        tensors = [cache.keys] if self.layer.latent else [cache.keys, cache.values]
        return [as_bytes(tensor) for tensor in tensors]
