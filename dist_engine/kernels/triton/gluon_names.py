"""The Gluon functions whose names differ between the Triton releases that the Hopper kernels support."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first_defined(owner: Any, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


# The newer name comes first, since a release can keep the older one only to raise an error.
sync_warps = _first_defined(gl, "barrier", "thread_barrier")
reinterpret = _first_defined(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
async_load = _first_defined(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _first_defined(tma, "async_load", "async_copy_global_to_shared")
