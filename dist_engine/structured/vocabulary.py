"""A model's vocabulary, as llguidance takes it."""

from dataclasses import dataclass
from typing import Protocol

from llguidance import LLTokenizer, TokenizerWrapper
from msgspec import msgpack

from dist_engine.protocol import Vocabulary


class TokenSource(Protocol):
    """What this package needs of the engine's `Tokenizer`."""

    spellings: list[bytes]  # each token's bytes, by id
    added_ids: frozenset[int]
    special_ids: frozenset[int]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def token_bytes(self, token: int) -> bytes: ...

    def token_text(self, token: int) -> str: ...


@dataclass
class _Tokens:
    """The attributes that `TokenizerWrapper` reads. Loading these is twice as fast as loading tokenizer.json."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text is ever tokenized, and our grammars turn forcing off


def vocabulary_of(tokenizer: TokenSource, end_token: int, vocab_size: int) -> Vocabulary:
    """A tokenizer's vocabulary, padded with empty tokens to the model's size."""
    padding = [b""] * (vocab_size - len(tokenizer.spellings))
    tokens = tokenizer.spellings + padding
    # As llguidance reads a tokenizer: text cannot hold an added token that looks like a tag, marked special or not.
    tags = {token for token in tokenizer.added_ids if tokens[token].startswith(b"<") and tokens[token].endswith(b">")}
    return Vocabulary(tokens, special=sorted(tokenizer.special_ids | tags), end_token=end_token)


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """Build llguidance's tokenizer. This holds the GIL, for some tenths of a second with a large vocabulary."""
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary.tokens, vocabulary.special, vocabulary.end_token)))


def load_tokenizer(encoded_vocabulary: bytes) -> LLTokenizer:
    """`grammar_tokenizer` of a vocabulary in msgpack, since pickling its tokens would hold up the step loop."""
    return grammar_tokenizer(msgpack.decode(encoded_vocabulary, type=Vocabulary))


def only_special_tokens(vocabulary: Vocabulary) -> Vocabulary:
    """The vocabulary with every other token empty. It is enough to check a grammar, and quick to load."""
    tokens = [b""] * len(vocabulary.tokens)
    for token in vocabulary.special:
        tokens[token] = vocabulary.tokens[token]
    return Vocabulary(tokens, vocabulary.special, vocabulary.end_token)
