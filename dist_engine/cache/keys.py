"""The keys of the prefix cache. A key names a whole prefix:

    key(n) = SHA-256(request seed | the first n tokens as int32)

An image's key stands before its first token, after a -1 that no token is.

It depends on no earlier key, so caches with any block size and any layout agree on it. The seed covers all else that
decides what is cached. A collision would show one user another's text, hence a cryptographic hash.

Hashing a history's bytes is quick, and taking a digest at each of its thousands of blocks is not. So the keys of recent
prompts are kept in runs. A later prompt takes one digest for each run, and finds the run's other keys by it.
"""

import hashlib
import math
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import msgpack

from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import INVARIANT_TP_SIZES
from dist_engine.protocol import Prompt

_BLOCKS_PER_RUN = 128
_BEFORE_IMAGE = array("i", [-1]).tobytes()
_MAX_RUNS = 4096  # 40 MB, and 8 million tokens in blocks of 16


def engine_seed(config: EngineConfig, platform: Sequence[str] = (), weights_digest: bytes = b"") -> bytes:
    """Return a digest of the settings that decide the cache's contents. It holds no name of a model or a file.

    `platform` names the device, the attention backend and the libraries' versions. Like the layout, those change only
    the rounding, and so count only under --deterministic. `weights_digest` is needed where keys outlive the engine.
    """
    contents: list[object] = [config.model, config.dtype, config.fp8_cache, weights_digest]
    if config.speculation:
        contents += [config.speculation.model, config.speculation.eagle3]
    if config.deterministic:
        contents += [platform, _layout_that_decides_bits(config)]
    if config.deterministic and config.lora:  # slots keep a layer from fusing its kernels, and pad an adapter's sums
        lora = config.lora
        contents += [lora.target_modules, lora.adapts_experts, lora.max_lora_rank, lora.max_expert_lora_rank]
    return hashlib.sha256(msgpack.encode(contents, order="deterministic")).digest()


def _layout_that_decides_bits(config: EngineConfig) -> tuple[int, ...]:
    """Return what of the layout changes a deterministic result. The common layouts all give the same bits."""
    settings = config.settings
    if config.dcp > 1:
        return config.tp, config.dcp, settings.block_size, settings.cp_kv_cache_interleave_size
    return () if config.tp in INVARIANT_TP_SIZES else (config.tp,)


class RecentKeys:
    """The keys of the most recently used runs of blocks, by each run's last key.

    That key covers the seed and all the tokens, so a run is found only under its own API key and `cache_salt`.
    """

    def __init__(self) -> None:
        self._runs: OrderedDict[bytes, list[bytes]] = OrderedDict()

    def get(self, last_key: bytes) -> list[bytes] | None:
        run = self._runs.get(last_key)
        if run:
            self._runs.move_to_end(last_key)
        return run

    def add(self, run: list[bytes]) -> None:
        self._runs[run[-1]] = run
        if len(self._runs) > _MAX_RUNS:
            self._runs.popitem(last=False)


class PrefixKeys:
    """The keys at a request's block boundaries, each computed when it is first needed."""

    def __init__(
        self, seed: bytes, tokens: "array[int]", tokens_per_block: int, recent: RecentKeys | None = None
    ) -> None:
        """`tokens` is the request's own array, which grows. `recent` serves only one block size."""
        self.tokens = tokens
        self.prompt = Prompt(b"")  # the request's, for its images, and for the salts that KV events need
        self.known: list[bytes] = []  # entry n names the first n + 1 blocks
        self._tokens_per_block = tokens_per_block
        self._recent = recent or RecentKeys()
        self._hash = hashlib.sha256(seed)
        self._num_hashed_blocks = 0  # in `_hash`, which lags behind keys that were adopted

    def up_to(self, num_blocks: int) -> list[bytes]:
        """Return the keys of at least the first `num_blocks` blocks, whose tokens must be known."""
        num_known = len(self.known)
        if num_blocks <= num_known:
            return self.known
        if self._num_hashed_blocks < num_known:
            self._hash.update(self._bytes_of(self._num_hashed_blocks, num_known))
        while len(self.known) < num_blocks:
            first = len(self.known)
            end_of_run = (first // _BLOCKS_PER_RUN + 1) * _BLOCKS_PER_RUN
            stop = min(end_of_run, num_blocks)
            is_whole_run = stop - first == _BLOCKS_PER_RUN
            self.known += self._hash_run(first, stop) if is_whole_run else self._hash_blocks(first, stop)
        self._num_hashed_blocks = num_blocks
        return self.known

    def _hash_run(self, first: int, stop: int) -> list[bytes]:
        """As `_hash_blocks`, for a whole run, whose keys an earlier prompt may have left."""
        after_run = self._hash.copy()
        after_run.update(self._bytes_of(first, stop))
        run = self._recent.get(after_run.digest())
        if run is None:
            run = self._hash_blocks(first, stop)
            self._recent.add(run)
        self._hash = after_run
        return run

    def _hash_blocks(self, first: int, stop: int) -> list[bytes]:
        """Add the next blocks' bytes to the hash, and return their keys."""
        data = self._bytes_of(first, stop)
        block_bytes = self._tokens_per_block * self.tokens.itemsize
        if len(data) == (stop - first) * block_bytes:
            blocks = [data[start : start + block_bytes] for start in range(0, len(data), block_bytes)]
        else:  # an image starts among them
            blocks = [self._bytes_of(block, block + 1) for block in range(first, stop)]
        running_hash = self._hash
        keys = []
        for block_data in blocks:
            running_hash.update(block_data)
            keys.append(running_hash.digest())
        return keys

    def adopt(self, keys: list[bytes]) -> None:
        """Take over the keys that the router computed, unless those have another seed or block size."""
        if keys and len(self.tokens) >= self._tokens_per_block and self.up_to(1)[0] == keys[0]:
            self.known = list(keys)

    def _bytes_of(self, first_block: int, stop_block: int) -> bytes:
        start = first_block * self._tokens_per_block
        stop = stop_block * self._tokens_per_block
        pieces = []
        for image in self.prompt.images:
            if start <= image.start < stop:
                pieces += [self.tokens[start : image.start].tobytes(), _BEFORE_IMAGE, image.key]
                start = image.start
        return b"".join([*pieces, self.tokens[start:stop].tobytes()])


class BlockRange(NamedTuple):
    """Consecutive blocks of a request, whose keys are known."""

    keys: PrefixKeys
    blocks: range  # their places in the request


@dataclass(frozen=True)
class KeyMaker:
    """Makes the keys of one engine's requests. The router and the schedulers have equal ones."""

    seed: bytes  # from `engine_seed`
    tokens_per_block: int
    long_rope_after: float = math.inf
    recent: RecentKeys = field(default_factory=RecentKeys, init=False, repr=False, compare=False)

    def for_request(self, prompt: Prompt, tokens: "array[int]") -> PrefixKeys:
        """Return the keys of `tokens`, which begin with the prompt's."""
        # The two sets of LongRoPE factors cache different values for the same tokens.
        long_rope = len(tokens) > self.long_rope_after
        seed = hashlib.sha256(self.seed + bytes([long_rope]) + prompt.salt + prompt.adapter.encode()).digest()
        keys = PrefixKeys(seed, tokens, self.tokens_per_block, self.recent)
        keys.prompt = prompt
        keys.adopt(prompt.keys)
        return keys

    def for_prompt(self, prompt: Prompt) -> list[bytes]:
        """Return the key of each full block of a prompt."""
        return self.for_request(prompt, prompt.token_ids()).up_to(len(prompt) // self.tokens_per_block)
