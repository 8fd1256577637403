"""Text to token ids and back. Safe to call from several threads."""

import codecs
import math
import re
from collections.abc import Container
from typing import Any

from dist_engine.config.engine import EngineConfig
from dist_engine.engine.segment_cache import SEGMENT_CHARACTERS, SegmentCache
from dist_engine.engine.tokenizer_files import load_tokenizer
from dist_engine.errors import InvalidRequest, PromptTooLong
from dist_engine.protocol import TokenIds

# Tokenizing takes over 100 bytes of memory for each byte of text, and cannot be interrupted.
MAX_TEXT_BYTES = 4 << 20
# A long context raises that limit. Real text has about four bytes to a token.
_MAX_BYTES_PER_TOKEN = 16
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def _pieces(backend: Any) -> list[str]:
    """By id, each token as the vocabulary writes it. An unused id gets an empty string."""
    by_id = {token: piece for piece, token in backend.get_vocab().items()}
    return [by_id.get(token, "") for token in range(max(by_id) + 1)]


def _spell_byte_level(pieces: list[str], added_ids: Container[int]) -> list[bytes]:
    """Each token's bytes under byte-level BPE.

    That writes a printable byte as itself, and the others as the characters from U+0100 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable = [byte for byte in range(256) if byte not in printable]
    byte_of_character = dict(enumerate(unprintable, start=0x100))
    alphabet = set(map(chr, [*printable, *byte_of_character]))
    spellings = []
    for token, piece in enumerate(pieces):
        if token not in added_ids and alphabet.issuperset(piece):
            spellings.append(piece.translate(byte_of_character).encode("latin-1"))
        else:
            spellings.append(piece.encode())
    return spellings


def _spell_by_decoding(pieces: list[str], backend: Any) -> list[bytes]:
    """Each token's bytes under any other decoder.

    A decoder treats the start of a text specially, so a token is spelled as the second of a pair.
    """
    tokens = range(len(pieces))
    singles = backend.decode_batch([[token] for token in tokens], skip_special_tokens=False)
    doubles = backend.decode_batch([[token, token] for token in tokens], skip_special_tokens=False)
    spellings = []
    for piece, single, double in zip(pieces, singles, doubles, strict=True):
        byte_token = _BYTE_TOKEN.fullmatch(piece)
        if byte_token:
            spellings.append(bytes.fromhex(byte_token[1]))
        else:
            spellings.append(double[len(single) :].encode())
    return spellings


def _drops_first_space(spellings: list[bytes], backend: Any) -> bool:
    """Whether the decoder removes the space before a text's first word, as SentencePiece does."""
    for token, spelling in enumerate(spellings):
        if spelling.startswith(b" ") and spelling.strip():
            return not backend.decode([token], skip_special_tokens=False).startswith(" ")
    return False


class Tokenizer:
    """Wraps a transformers tokenizer, and knows each token's bytes.

    Whatever walks the vocabulary holds the GIL, so all of that is done here, before any request.
    """

    def __init__(self, pretrained: Any, max_model_len: int) -> None:
        self.pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._max_model_len = max_model_len
        self.max_text_bytes = max(MAX_TEXT_BYTES, _MAX_BYTES_PER_TOKEN * max_model_len)

        pieces = _pieces(self._backend)
        self.longest_token = max(map(len, pieces))  # no token stands for more characters than this
        added = self._backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token for token in added if added[token].special)

        decoder = self._backend.decoder
        byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()
        # By id, what each token adds to a text. That need not be whole characters.
        self.spellings = _spell_byte_level(pieces, added) if byte_level else _spell_by_decoding(pieces, self._backend)
        self.drops_first_space = _drops_first_space(self.spellings, self._backend)
        self.segment_cache = SegmentCache.of(self._backend, pieces)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, and restore a setting that the backend's pickle, which is its tokenizer.json, lacks."""
        vars(self).update(state)
        self._backend.encode_special_tokens = self.pretrained.split_special_tokens

    @classmethod
    def of(cls, config: EngineConfig) -> "Tokenizer":
        return cls(load_tokenizer(config), config.max_model_len)

    @property
    def eos_token_id(self) -> int | None:
        return self.pretrained.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._check_text(text)
        # Unlike `encode` and `decode`, the batch calls let other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_prompt(self, text: str, add_special_tokens: bool, salt: bytes) -> TokenIds:
        """The ids that `encode` gives. A long text costs only what earlier ones with this salt did not have."""
        cache = self.segment_cache
        if cache is None or len(text) <= SEGMENT_CHARACTERS or not cache.is_valid:
            return self.encode(text, add_special_tokens)
        self._check_text(text)
        return cache.encode(text, add_special_tokens, salt)

    def _check_text(self, text: str) -> None:
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise InvalidRequest("The prompt holds a lone surrogate, which is not text.", "prompt") from None
        if size > self.max_text_bytes:
            message = f"The prompt has {size} bytes of text, and the limit is {self.max_text_bytes}."
            raise PromptTooLong(message, tokens=math.ceil(size / _MAX_BYTES_PER_TOKEN), maximum=self._max_model_len - 1)

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. An id past the tokenizer's adds nothing."""
        return self.spellings[token] if token < len(self.spellings) else b""

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")


class Detokenizer:
    """Decodes one token at a time, holding back a character until it is whole.

    Output continues its prompt, unless it is a `new_text`: that loses the space which SentencePiece puts before
    a text's first word.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, new_text: bool) -> None:
        self._tokenizer = tokenizer
        self._at_start = new_text
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._decoder = _Utf8Decoder("replace")

    def step(self, token: int) -> str:
        if token in self._skipped:
            return ""
        spelling = self._tokenizer.token_bytes(token)
        if self._at_start and spelling:
            self._at_start = False
            if spelling.startswith(b" ") and self._tokenizer.drops_first_space:
                spelling = spelling[1:]
        return self._decoder.decode(spelling)

    def flush(self) -> str:
        """The replacement character for any bytes that are still held back."""
        return self._decoder.decode(b"", final=True)
