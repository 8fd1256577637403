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
        (graph,), result = self.capture_in_pieces(lambda cut: work())
        return graph, result

    def capture_in_pieces(self, work: Callable[[Callable[[], None]], T]) -> tuple[list[torch.cuda.CUDAGraph], T]:
        """`work` gets a function that ends one graph and begins the next. They must be replayed in order."""
        graphs: list[torch.cuda.CUDAGraph] = []

        def cut() -> None:
            if graphs:
                graphs[-1].capture_end()
            graphs.append(torch.cuda.CUDAGraph())
            # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        torch.cuda.synchronize()
        # torch.cuda.graph would also collect garbage and empty the allocator's cache, for every graph.
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # allocates this stream's cuBLAS workspace outside the pool
            cut()
            try:
                result = work(cut)
            finally:
                graphs[-1].capture_end()
        return graphs, result
