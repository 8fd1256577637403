"""Records GPU work as a CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """Its graphs share one memory pool, so only one may run at a time, and its outputs last until the next."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """`work` must have run before with these shapes, so that nothing is left to compile."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # torch.cuda.graph would also collect garbage and empty the allocator's cache, for every graph.
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # allocates this stream's cuBLAS workspace outside the pool
            # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        return graph, result
