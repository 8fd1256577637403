"""Frees a rank's weights and cache while it sleeps. Their tensors keep their addresses."""

from collections.abc import Collection

import torch
from torch import Tensor

from dist_engine.errors import Refusal, quote
from dist_engine.kernels.packed import PackedTensor
from dist_engine.kernels.proof import Proof, count_differences
from dist_engine.layers.weights import Weights
from dist_engine.parallel.cuda_ipc import DriverError
from dist_engine.parallel.virtual_memory import DeviceRegion, HostRegion, Region
from dist_engine.weight_commands import MemoryTag

# Of a copy in pinned memory, whose allocator rounds each size up to a power of two.
_PIECE_BYTES = 1 << 28
_PROOF_BYTES = 1 << 26


class _HostCopy:
    """Keeps a GPU's region in host memory. That stays allocated between sleeps, since pinning it is slow."""

    def __init__(self, region: DeviceRegion) -> None:
        self._pieces = region.contents().split(_PIECE_BYTES) if region.num_bytes else ()
        self._copies = [torch.empty(len(piece), dtype=torch.uint8, pin_memory=True) for piece in self._pieces]

    def save(self) -> None:
        for piece, copy in zip(self._pieces, self._copies, strict=True):
            copy.copy_(piece, non_blocking=True)

    def load(self) -> None:
        for piece, copy in zip(self._pieces, self._copies, strict=True):
            piece.copy_(copy, non_blocking=True)


class SleepMemory:
    """The regions that a rank allocates from under --enable-sleep-mode."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.weights = self._new_region()
        self.drafter = self._new_region()  # always kept, since an update need not bring its weights
        self.cache = self._new_region()
        self._host_copies: dict[Region, _HostCopy] = {}
        self._saved: list[Region] = []  # whose host copies are to be loaded again
        self._column_orders: list[tuple[Tensor, Tensor]] = []  # each beside its copy

    def _new_region(self) -> Region:
        if self._device.type == "cpu":
            return HostRegion()
        _, total_bytes = torch.cuda.mem_get_info(self._device)
        return DeviceRegion(self._device, total_bytes)

    @property
    def weight_bytes(self) -> int:
        """What the weights take of a GPU, which torch's allocator does not count."""
        return sum(region.num_bytes for region in (self.weights, self.drafter) if isinstance(region, DeviceRegion))

    def sleep(self, weights: Weights, keeps_weights: bool) -> None:
        if not self.weights.is_released:
            if keeps_weights:
                self._move_to_host(self.weights)
            else:
                self._column_orders = [(order, order.to("cpu", copy=True)) for order in _column_orders(weights)]
                self._host_copies.pop(self.weights, None)
                self.weights.release()
        if not self.drafter.is_released:
            self._move_to_host(self.drafter)
        self.cache.release()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _move_to_host(self, region: Region) -> None:
        if not isinstance(region, DeviceRegion):  # it is there already
            return
        if region not in self._host_copies:
            self._host_copies[region] = _HostCopy(region)
        self._host_copies[region].save()
        self._saved.append(region)
        region.release()

    def wake_up(self, tags: Collection[MemoryTag]) -> None:
        """If this raises, it can be called again."""
        try:
            if "weights" in tags:
                self._restore_weights()
            if "kv_cache" in tags:
                self.cache.restore()
        except DriverError as error:
            raise Refusal(
                f"The engine cannot take its memory back: {error}.", "Free the GPU, and wake it again."
            ) from None

    def _restore_weights(self) -> None:
        self.weights.restore()
        self.drafter.restore()
        while self._saved:
            self._host_copies[self._saved.pop()].load()
        while self._column_orders:
            order, copy = self._column_orders.pop()
            order.copy_(copy)


def _column_orders(weights: Weights) -> list[Tensor]:
    """Return the activation orders of 4-bit weights. They are filled when the model is built, and not by a load."""
    packed = [target.data for target in weights.targets if isinstance(target.data, PackedTensor)]
    orders = {matrix.order.data_ptr(): matrix.order for matrix in packed if matrix.order is not None}
    return list(orders.values())


def prove_sleep(device: torch.device) -> None:
    """Refuse unless a CUDA graph reads a region rightly after that was moved to the host and back."""
    expected = torch.arange(_PROOF_BYTES // 8, dtype=torch.int32)

    def replay_after_sleep() -> Tensor:
        region = DeviceRegion(device, _PROOF_BYTES)
        halves = [region.zeros((len(expected) // 2,), torch.int32) for _ in range(2)]  # so in two mappings
        for half, values in zip(halves, expected.chunk(2), strict=True):
            half.copy_(values)
        torch.cat(halves)  # loads the kernel
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = torch.cat(halves)
        host_copy = _HostCopy(region)
        host_copy.save()
        region.release()
        region.restore()
        host_copy.load()
        graph.replay()
        result = output.cpu()
        region.release()
        return result

    try:
        Proof(
            name="A CUDA graph",
            run=replay_after_sleep,
            reference=lambda: expected,
            tolerance=0,
            measure=count_differences,
            if_wrong="reads other values after its memory was freed and mapped again",
        ).check()
    except (Refusal, RuntimeError) as error:
        raise Refusal(f"--enable-sleep-mode does not work on this GPU. {quote(error)}", "Drop the flag.") from None
