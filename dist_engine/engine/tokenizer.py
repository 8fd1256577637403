"""Text to token ids and back. Safe to call from several threads."""

import json
import re
from functools import cache, cached_property
from typing import Any

from tokenizers.decoders import DecodeStream

from dist_engine.config.engine import EngineConfig
from dist_engine.errors import InvalidRequest, Refusal, quote

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# How many of a prompt's last tokens are enough to decide the spacing of the next.
_CONTEXT = 5


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


class Tokenizer:
    def __init__(self, config: EngineConfig) -> None:
        from transformers import AutoTokenizer  # takes seconds, which are spent while the ranks load

        settings, files = config.settings, config.files
        name = settings.tokenizer or files.name
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(
                name,
                revision=None if settings.tokenizer else files.revision,
                cache_dir=files.download_dir,
                trust_remote_code=settings.trust_remote_code,
            )
            self._fast = self.pretrained.backend_tokenizer
            # Given only a config.json, transformers makes up a tokenizer that has nothing but special tokens.
            if self._fast.get_vocab_size() <= len(self.pretrained.all_special_ids) + 1:
                raise FileNotFoundError("there are no tokenizer files")
        except Exception as error:
            raise Refusal(
                f"Cannot load the tokenizer of {name!r}. {quote(error).splitlines()[0]}",
                "Name another with --tokenizer, allow its own code with --trust-remote-code, "
                "or work in token ids with --skip-tokenizer-init.",
            ) from None
        self._fast.no_truncation()
        self._fast.no_padding()
        decoder = self._fast.decoder
        self._byte_level = decoder is not None and "ByteLevel" in json.dumps(json.loads(decoder.__getstate__()))
        self._added = {index: token.content for index, token in self._fast.get_added_tokens_decoder().items()}

    @property
    def eos_token_id(self) -> int | None:
        return self.pretrained.eos_token_id

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._fast.get_vocab()))

    def is_special(self, text: str) -> bool:
        """Whether `skip_special_tokens` would drop this text."""
        token = self._fast.token_to_id(text)
        return token is not None and not self.decode([token], skip_special_tokens=True)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("The prompt holds a lone surrogate, which is not text.", "prompt") from None
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        return self._fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._fast.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which need not be whole characters. An id past the tokenizer's adds nothing."""
        if token in self._added:
            return self._added[token].encode()
        piece = self._fast.id_to_token(token) or ""
        if self._byte_level:
            alphabet = _byte_level_alphabet()
            return bytes(map(alphabet.__getitem__, piece)) if set(piece) <= alphabet.keys() else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def stream(self, prompt: list[int], skip_special_tokens: bool) -> "TextStream":
        context = prompt[-_CONTEXT:]
        # Half a character at the prompt's end would otherwise come out as part of the output.
        return TextStream(self._fast, [] if self.decode(context).endswith("\ufffd") else context, skip_special_tokens)


class TextStream:
    """Decodes one token at a time, holding back a character until it is whole."""

    def __init__(self, tokenizer: Any, context: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._stream = DecodeStream(context, skip_special_tokens=skip_special_tokens)
        self._held: list[int] = []

    def step(self, token: int) -> str:
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # a stray byte can change how the bytes before it decode, which the stream cannot follow
            self._stream = DecodeStream([], skip_special_tokens=self._skip)
            self._held.append(token)
            return self.flush()
        if text is None:
            self._held.append(token)
            return ""
        self._held.clear()
        return text

    def flush(self) -> str:
        held, self._held = self._held, []
        return self._tokenizer.decode(held, skip_special_tokens=self._skip) if held else ""
