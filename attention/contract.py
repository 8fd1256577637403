"""What the engine gives an attention backend, and what it expects back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class LayerShape:
    """A layer's settings, for the heads that the backend is given."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int  # below `head_dim` under MLA
    scale: float
    window: int | None  # how many keys a query sees, its own among them
    block_size: int
    dtype: torch.dtype
    fp8_cache: bool = False  # the cache is float8_e4m3fn, to be taken at face value: the engine applies the scales
    latent: bool = False  # the values are the keys' first columns
    sparse: bool = False  # see `Capabilities.sparse`
    batch_invariant: bool = False  # see `Capabilities.batch_invariant`

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else self.dtype

    @property
    def key_bytes(self) -> int:
        """What the cache holds for one token: its keys and values."""
        width = self.head_dim if self.latent else self.head_dim + self.value_dim
        return self.num_kv_heads * width * self.cache_dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    """One layer's cache, each tensor [blocks, block size, KV heads, dim]. Unused slots hold any finite values."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, eq=False)
class SharedKeys:
    """The groups of a batch's decodes that have the same keys and values in some range, which can be read once.

    Group `g` is the decodes `order[firsts[g] : firsts[g] + counts[g]]`. Each of them has all the keys from
    `key_starts[g]` to `key_stops[g]`, so any one's block table serves. Two groups are nested or have no decode in
    common. A decode's groups cover its keys up to its own start, each key once. All arrays are on the host.
    """

    MAX_DEPTH: ClassVar[int] = 4  # the most groups that one decode is in

    order: np.ndarray  # [decodes]
    firsts: np.ndarray
    counts: np.ndarray
    key_starts: np.ndarray
    key_stops: np.ndarray
    own_starts: np.ndarray  # [decodes], in that order: the first key that each reads alone

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedKeys):
            return False
        return all(array.tobytes() == getattr(other, name).tobytes() for name, array in vars(self).items())


@dataclass(frozen=True, eq=False)
class Batch:
    """The requests of one attention call. A request's queries are its last tokens, whose keys are cached already.

    So query `i` of `n` sees the keys up to index `kv_len - n + i`. Under DCP a decode row can have no keys.
    """

    layer: LayerShape
    query_starts: Tensor  # int32 [requests + 1]: where each request's queries start in `q`
    kv_lens: Tensor  # int32 [requests]
    block_table: Tensor  # int32 [requests, blocks]. Entries past a request's last block name any valid block.
    # The same lengths on the host, so that planning never waits for the device.
    host_query_lens: np.ndarray
    host_kv_lens: np.ndarray
    # For a CUDA graph: a decode batch whose tensors keep their addresses and shapes, but not their values.
    static: bool = False
    causal: bool = True  # if not, every query sees all of its request's keys. See `Capabilities.expanded_mla`.
    # int32 [requests], and the same on the host: the first key that each sees. See `Capabilities.key_ranges`.
    key_starts: Tensor | None = None
    host_key_starts: np.ndarray | None = None
    shared_keys: SharedKeys | None = None  # of the leading decodes. See `Capabilities.shared_prefixes`.

    @property
    def num_requests(self) -> int:
        return len(self.host_kv_lens)

    @cached_property
    def num_decodes(self) -> int:
        """How many leading requests have a single query."""
        return self.num_requests if self.static else count_decodes(self.host_query_lens)

    @cached_property
    def host_query_starts(self) -> np.ndarray:
        return starts_of(self.host_query_lens)

    def select(self, start: int, stop: int) -> "Batch":
        """Some consecutive requests, as a batch of their own."""
        if (start, stop) == (0, self.num_requests):
            return self
        return replace(
            self,
            query_starts=self.query_starts[start : stop + 1] - int(self.host_query_starts[start]),
            # Copies, because kernels expect aligned tensors.
            kv_lens=self.kv_lens[start:stop].clone(),
            block_table=self.block_table[start:stop].clone(),
            host_query_lens=self.host_query_lens[start:stop],
            host_kv_lens=self.host_kv_lens[start:stop],
            key_starts=None if self.key_starts is None else self.key_starts[start:stop].clone(),
            host_key_starts=None if self.host_key_starts is None else self.host_key_starts[start:stop],
        )


def count_decodes(query_lens: np.ndarray) -> int:
    """Return how many leading requests have a single query."""
    is_longer = query_lens != 1
    return int(is_longer.argmax()) if np.count_nonzero(is_longer) else len(query_lens)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each of these consecutive runs starts, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(lengths, out=starts[1:], dtype=np.int64)
    return starts


def unroll(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's run and its offset there. Counts of [2, 3] give [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - starts_of(counts)[owners]


@dataclass(frozen=True)
class TokensAcrossDP:
    """This step's token count in each replica that steps with this one: a single count if they are independent."""

    num_tokens_across_dp: tuple[int, ...]

    @property
    def max_num_tokens_across_dp(self) -> int:
        return max(self.num_tokens_across_dp)


@dataclass(frozen=True)
class Capabilities:
    """What a backend claims. The checker runs each claim that the engine is about to rely on."""

    devices: Container[str] = ("cpu", "cuda")
    dtypes: Container[torch.dtype] = (torch.float32, torch.bfloat16, torch.float16)
    head_sizes: Sequence[int] | None = None  # None is any
    block_sizes: Sequence[int] | None = None
    window: bool = False
    lse: bool = False
    latent: bool = False
    fp8_cache: bool = False
    graphs: bool = False  # `attend` can be captured in a CUDA graph, and `refresh` readies it for a replay
    # Prefills whose values are a tensor of their own, narrower than the keys. They give the LSE, and can be non-causal.
    expanded_mla: bool = False
    # Decodes over selected keys, as blocks of one token. The device rewrites `block_table` and `kv_lens` before each
    # `attend`, so a plan can know only `host_kv_lens`, which are upper bounds.
    sparse: bool = False
    # Where the layer asks for it, the bits of a head's output and LSE depend only on its query and its keys and values.
    batch_invariant: bool = False
    # Decodes as work items: a row sees only its keys from `Batch.key_starts` on, and the engine merges the rows'
    # results by their LSE. A range can be empty. Such a batch has no window, and is not latent or batch-invariant.
    key_ranges: bool = False
    # Decodes come with `Batch.shared_keys`, and the backend reads what they share once. A static batch that has them
    # has them at every `refresh`. Such a batch has no key ranges, and is not sparse or batch-invariant.
    shared_prefixes: bool = False


@dataclass(frozen=True)
class Library:
    """The kernel library behind a backend, for messages."""

    distribution: str
    versions: str  # those that the backend is written for
    install: str  # the command that installs one of them


@dataclass(frozen=True)
class LibraryCall:
    """A call that a backend will make, to be checked against the function's signature."""

    function: Callable[..., Any]
    positional: int
    keywords: Sequence[str] = ()


class AttentionBackend(ABC):
    """Built with no arguments, once on each rank. Import the kernel library in `__init__`."""

    capabilities = Capabilities()
    library: Library | None = None

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> Any:
        """Prepare a batch, once for all layers. Several plans can be in use at a time."""
        return batch

    @abstractmethod
    def attend(self, q: Tensor, cache: KVCache, plan: Any, *, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        """Attend with `q` [tokens, heads, head dim]. Return the output [tokens, heads, value dim] and the LSE.

        The LSE is float32 [tokens, heads], in natural log. A row with no keys gives output 0 and LSE -inf.
        """

    def refresh(self, plan: Any, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> None:  # noqa: B027
        """Before a graph is replayed, update in place whatever the plan of a static batch took from its values."""

    def library_calls(self) -> Sequence[LibraryCall]:
        return ()
