"""A rank's device, and its share of that device's memory."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch

from dist_engine.attention.checker.prerequisites import prepare_gpu
from dist_engine.config.engine import EngineConfig
from dist_engine.host_memory import free_host_memory
from dist_engine.worker.memory import gpu_budget


class Device:
    """A GPU, or the CPU if `gpu` is None."""

    def __init__(self, config: EngineConfig, rank: int, gpu: int | None, neighbours: int) -> None:
        """`neighbours` counts the ranks, this one too, that are about to take memory on the same device."""
        self._config = config
        self._neighbours = neighbours
        self.is_gpu = gpu is not None
        self.torch = torch.device("cpu")
        if gpu is not None:
            self.torch = torch.device("cuda", gpu)
            self._sharers = config.device_ids.count(gpu) if config.settings.device_ids else 1
            prepare_gpu(config, self.torch)
            self._held_by_caller = torch.cuda.memory_reserved()  # not 0 where the rank is a thread

    def free(self) -> int:
        """This rank's share of the bytes that are free now."""
        if not self.is_gpu:
            return free_host_memory() // self._neighbours
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info()
        return free_bytes // self._neighbours

    def budget(self) -> int:
        """What this rank's tensors may take in all."""
        if not self.is_gpu:
            return self.free()
        _, total_bytes = torch.cuda.mem_get_info()
        return gpu_budget(self._config, total_bytes / self._sharers)

    def time(self, work: Callable[[], object]) -> float:
        """The seconds until the device has finished some work."""
        synchronize = torch.get_device_module(self.torch).synchronize
        synchronize()
        started = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - started

    def start_profile(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def end_profile(self) -> tuple[int, int]:
        """What this rank holds between steps, and how much more it held at the peak."""
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
        return held - self._held_by_caller, peak - held

    def reserve(self, size: int) -> None:
        """Leaves one free segment in torch's allocator, which splits it for each step.

        The allocator never joins segments, so otherwise each batch that is larger than those before would add its own.
        """
        if self.is_gpu:
            torch.cuda.empty_cache()
            with suppress(torch.OutOfMemoryError):  # smaller steps can still fit
                torch.empty(size, dtype=torch.uint8, device=self.torch)
