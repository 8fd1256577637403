"""Makes up prompts that share exactly the prefixes that a trace's block hashes say they share.

A prompt is a row of symbols, which are token ids or words. Each block has a key, the hash of its id and of the key
before it. The key picks the block's symbols out of one random pool, which is already encoded as JSON:

    hash ids    1       2       7       (the rest)
    keys        k1  ->  k2  ->  k3  ->  a key that no other request has
    prompt      pool[k1:k1+64]  pool[k2:k2+64]  pool[k3:k3+64]  ...

So a prompt costs one slice for each block, and no prompt is kept.
"""

import math
from dataclasses import dataclass

import msgspec
import numpy as np

from dist_engine.cli.bench_client import BenchClient
from dist_engine.cli.bench_trace import MAX_BLOCK_SIZE, TraceTurn
from dist_engine.errors import Refusal

_POOL_OFFSETS = 1 << 20
_PROBE_SYMBOLS = 32
_PROBE_ATTEMPTS = 3
_GUESSED_TEMPLATE_TOKENS = 64  # for a server that reports no usage


@dataclass(frozen=True)
class PromptAlphabet:
    """The symbols of a prompt, as JSON. All have the same width, so that bytes can be sliced by symbols."""

    name: str
    symbols: list[bytes]  # each starts with its separator
    opening: bytes
    closing: bytes
    context_share: float  # how much of a context to fill, since a count of tokens may be an estimate

    def encode(self, pieces: list[bytes]) -> msgspec.Raw:
        without_first_separator = memoryview(b"".join(pieces))[1:]
        return msgspec.Raw(b"".join([self.opening, without_first_separator, self.closing]))


# Every vocabulary has these ids.
TOKEN_IDS = PromptAlphabet(
    name="token_ids",
    symbols=[b",%d" % token for token in range(100, 256)],
    opening=b"[",
    closing=b"]",
    context_share=1.0,
)
# Common, so that most tokenizers make one token of each.
_WORDS = (
    b"time year life hand part work week case fact book city home room name line game "
    b"door side head area word idea body face form land plan road show team kind list"
)
WORDS = PromptAlphabet(
    name="words",
    symbols=[b" " + word for word in _WORDS.split()],
    opening=b'"',
    closing=b'"',
    context_share=0.98,
)


@dataclass(frozen=True)
class PromptFormat:
    """An alphabet that a server takes, and how many tokens the server makes of it."""

    alphabet: PromptAlphabet
    tokens_per_symbol: float
    added_tokens: int  # by the chat template, or at the start of a text


async def probe_format(client: BenchClient) -> PromptFormat:
    """Find out how to write prompts for a server. Token ids are best, since their lengths are exact."""
    alphabets = [WORDS] if client.target.is_chat else [TOKEN_IDS, WORDS]
    for alphabet in alphabets:
        try:
            return await _measure_format(client, alphabet)
        except ValueError as error:
            failure = error
    raise Refusal(
        f"{client.target.url} failed a short request {_PROBE_ATTEMPTS} times. {failure}",
        "Check --base-url, --api-key, --model and --endpoint. Some servers need --no-ignore-eos.",
    )


async def _measure_format(client: BenchClient, alphabet: PromptAlphabet) -> PromptFormat:
    """Send some symbols once and then twice. The difference in tokens leaves out what the server adds."""
    symbols = alphabet.symbols[:_PROBE_SYMBOLS]
    once = await _count_tokens(client, alphabet.encode(symbols))
    twice = await _count_tokens(client, alphabet.encode(symbols * 2))
    if once is None or twice is None or twice <= once:
        added_tokens = 0 if alphabet is TOKEN_IDS else _GUESSED_TEMPLATE_TOKENS
        return PromptFormat(alphabet, tokens_per_symbol=1.0, added_tokens=added_tokens)
    symbol_tokens = twice - once
    return PromptFormat(
        alphabet, tokens_per_symbol=symbol_tokens / len(symbols), added_tokens=max(once - symbol_tokens, 0)
    )


async def _count_tokens(client: BenchClient, prompt: msgspec.Raw) -> int | None:
    """A prompt's length as the server reports it, if it does. Raises ValueError if every attempt fails."""
    for _ in range(_PROBE_ATTEMPTS):
        timing = await client.send(client.body(prompt, max_tokens=1), input_len=0)
        if not timing.error:
            return timing.prompt_tokens
    raise ValueError(timing.error)


class SymbolPool:
    """Random symbols, from which every block of every prompt is a slice."""

    def __init__(self, prompt_format: PromptFormat, seed: int) -> None:
        self.format = prompt_format
        symbols = np.array(prompt_format.alphabet.symbols)
        self.width = symbols.itemsize
        longest_block = math.ceil(MAX_BLOCK_SIZE / prompt_format.tokens_per_symbol) + 1
        self.data = np.random.default_rng(seed).choice(symbols, _POOL_OFFSETS + longest_block).tobytes()


@dataclass(frozen=True)
class TracePrompts:
    """Writes the prompts of one replay of one conversation."""

    pool: SymbolPool
    block_size: int
    scale: float  # at most 1: the tokens to send for each token of the trace
    root_key: int  # conversations with the same one share the blocks that have the same ids
    number: int  # which no other conversation of the run has

    def scaled(self, tokens: int) -> int:
        """The tokens to send for a length in the trace."""
        return int(tokens * self.scale)

    def block_keys(self, turn: TraceTurn) -> list[int]:
        """A key for each block that has a hash id. Equal keys mean equal prefixes."""
        keys = []
        key = self.root_key
        for hash_id in turn.hash_ids:
            key = hash((key, hash_id))  # of integers, so it is the same in every process
            keys.append(key)
        return keys

    def prompt(self, turn: TraceTurn, block_keys: list[int]) -> msgspec.Raw:
        """A turn's prompt. A block's place depends only on its index, so a shrunk prefix is still shared."""
        num_blocks = math.ceil(turn.input_len / self.block_size)
        unshared_keys = [hash((self.number, turn.place, index)) for index in range(len(block_keys), num_blocks)]
        offsets = np.array(block_keys + unshared_keys) % _POOL_OFFSETS

        token_bounds = np.minimum(np.arange(num_blocks + 1) * self.block_size, turn.input_len)
        symbol_bounds = (token_bounds * self.scale / self.pool.format.tokens_per_symbol).astype(np.int64)
        symbol_bounds[-1] = max(symbol_bounds[-1], 1)
        starts = offsets * self.pool.width
        ends = starts + np.diff(symbol_bounds) * self.pool.width

        data = self.pool.data
        pieces = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return self.pool.format.alphabet.encode(pieces)
