"""The attention contract, its backends, the DCP wrapper and the checker. The names here serve plugin authors."""

from dist_engine.attention.backends.torch_backend import TorchBackend
from dist_engine.attention.contract import (
    AttentionBackend,
    Batch,
    Capabilities,
    KVCache,
    LayerShape,
    Library,
    LibraryCall,
    SharedKeys,
    TokensAcrossDP,
)

__all__ = [
    "AttentionBackend",
    "Batch",
    "Capabilities",
    "KVCache",
    "LayerShape",
    "Library",
    "LibraryCall",
    "SharedKeys",
    "TokensAcrossDP",
    "TorchBackend",
]
