"""Text to token ids and back. Safe to call from several threads."""

import codecs
import math
import re
from collections.abc import Container
from typing import Any

from dist_engine.config.engine import EngineConfig
from dist_engine.engine.tokenizer_files import load_tokenizer
from dist_engine.errors import InvalidRequest, PromptTooLong

# Tokenizing takes over 100 bytes of memory for each byte of text, and cannot be interrupted.
MAX_TEXT_BYTES = 4 << 20
# A long context raises that limit. Real text has about four bytes to a token.
_MAX_BYTES_PER_TOKEN = 16
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def _spell_byte_level(pieces: list[str], added: Container[int]) -> list[bytes]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = {0x100 + n: byte for n, byte in enumerate(sorted({*range(256)}.difference(printable)))}
    alphabet = set(map(chr, [*printable, *others]))
    return [
        piece.translate(others).encode("latin-1")
        if token not in added and alphabet.issuperset(piece)
        else piece.encode()
        for token, piece in enumerate(pieces)
    ]


def _spell_by_decoding(pieces: list[str], backend: Any) -> list[bytes]:
    """A decoder treats the start of a text specially, so a token is spelled as the second of a pair."""
    alone, twice = (
        backend.decode_batch([[token] * times for token in range(len(pieces))], skip_special_tokens=False)
        for times in (1, 2)
    )
    return [
        bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(piece)) else both[len(first) :].encode()
        for piece, first, both in zip(pieces, alone, twice, strict=True)
    ]


class Tokenizer:
    """Whatever walks the vocabulary holds the GIL, so all of that is done here, before any request."""

    def __init__(self, pretrained: Any, max_model_len: int) -> None:
        self.pretrained, self._backend = pretrained, pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._max_model_len = max_model_len
        self.max_text_bytes = max(MAX_TEXT_BYTES, _MAX_BYTES_PER_TOKEN * max_model_len)
        by_id = {token: piece for piece, token in self._backend.get_vocab().items()}
        pieces = [by_id.get(token, "") for token in range(max(by_id) + 1)]
        self.longest_token = max(map(len, pieces))  # no token stands for more characters than this
        added, decoder = self._backend.get_added_tokens_decoder(), self._backend.decoder
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token for token in added if added[token].special)
        byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()
        # By id, what each token adds to a text. That need not be whole characters.
        self.spellings = _spell_byte_level(pieces, added) if byte_level else _spell_by_decoding(pieces, self._backend)
        spaced = (token for token, spelling in enumerate(self.spellings) if spelling[:1] == b" " and spelling.strip())
        word = next(spaced, None)
        self.drops_first_space = word is not None and not self._backend.decode([word], False).startswith(" ")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The backend's pickle is its tokenizer.json, which lacks this setting."""
        vars(self).update(state)
        self._backend.encode_special_tokens = self.pretrained.split_special_tokens

    @classmethod
    def of(cls, config: EngineConfig) -> "Tokenizer":
        return cls(load_tokenizer(config), config.max_model_len)

    @property
    def eos_token_id(self) -> int | None:
        return self.pretrained.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise InvalidRequest("The prompt holds a lone surrogate, which is not text.", "prompt") from None
        if size > self.max_text_bytes:
            message = f"The prompt has {size} bytes of text, and the limit is {self.max_text_bytes}."
            raise PromptTooLong(message, tokens=math.ceil(size / _MAX_BYTES_PER_TOKEN), maximum=self._max_model_len - 1)
        # Unlike `encode` and `decode`, the batch calls let other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, token: int) -> bytes:
        """An id past the tokenizer's adds nothing to a text."""
        return self.spellings[token] if token < len(self.spellings) else b""

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")


class Detokenizer:
    """Decodes one token at a time, holding back a character until it is whole.

    Output continues its prompt, unless it is a `new_text`: that loses the space which SentencePiece puts before
    a text's first word.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, new_text: bool) -> None:
        self._tokenizer, self._at_start = tokenizer, new_text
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
        return self._decoder.decode(b"", final=True)
