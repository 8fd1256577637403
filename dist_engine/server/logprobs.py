"""Log-probabilities in the API's three shapes: a completion's, a chat completion's, and vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.protocol import TokenLogprobs
from dist_engine.server.decoding import Json

# JSON has no -inf. This is what OpenAI and vLLM write for it.
_LOWEST = -9999.0
_MAX_EAGER_TOKENS = 32
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class _Spelling(NamedTuple):
    data: bytes
    name: str  # serves as a key, so a token that is empty or no valid text gets a name of its own too


@lru_cache(maxsize=1 << 16)
def _spelling(tokenizer: Tokenizer | None, token: int) -> _Spelling:
    data = tokenizer.token_bytes(token) if tokenizer else b""
    try:
        name = data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return _Spelling(data, name)


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST


def _sampled_logprob(token: int, entry: TokenLogprobs | None) -> float | None:
    return None if entry is None else finite(entry.logprob)


def _top_tokens(entry: TokenLogprobs) -> list[tuple[int, float]]:
    """The likeliest tokens at a position and their log-probabilities, the likeliest first."""
    return [(token, finite(logprob)) for token, logprob in zip(entry.top_ids, entry.top_logprobs, strict=True)]


def map_tokens(write: Callable[..., Any], tokens: Sequence[int], *columns: Iterable[Any]) -> Iterable[Any]:
    """Like `map`, but a list if it is short. A long one stays an iterator, and is built only as fast as it is sent."""
    items = map(write, tokens, *columns)
    return list(items) if len(tokens) <= _MAX_EAGER_TOKENS else items


class LogprobWriter:
    """Writes the log-probabilities of one choice. It must get the choice's tokens in order, to know their offsets."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids
        self._text_offset = 0
        self._decoder = _Utf8Decoder("replace")

    def for_completion(self, tokens: Sequence[int], *runs: Iterable[TokenLogprobs | None]) -> Json:
        """A completion's `logprobs`. The runs, one after another, hold an entry for each token."""
        return {
            "tokens": map_tokens(self._name, tokens),
            "token_logprobs": map_tokens(_sampled_logprob, tokens, chain(*runs)),
            "top_logprobs": map_tokens(self._completion_position, tokens, chain(*runs)),
            "text_offset": map_tokens(self._advance_offset, tokens),
        }

    def for_chat(self, tokens: Sequence[int], entries: Sequence[TokenLogprobs]) -> Json:
        """A chat completion's `logprobs`."""
        return {"content": map_tokens(self._chat_position, tokens, entries), "refusal": None}

    def for_prompt(self, prompt: Sequence[int], entries: Iterable[TokenLogprobs]) -> Iterable[dict[int, Json] | None]:
        """vLLM's `prompt_logprobs`. The first token has no entry, and gets None."""
        return map_tokens(self._prompt_position, prompt, chain([None], entries))

    def _completion_position(self, token: int, entry: TokenLogprobs | None) -> dict[str, float] | None:
        """Log-probabilities by name: the likeliest tokens in order, and then the sampled one."""
        if entry is None:
            return None
        # It is built backwards, so that of two tokens with one name the likelier gives the value.
        backwards = {self._name(token): finite(entry.logprob)}
        for other, logprob in reversed(_top_tokens(entry)):
            backwards[self._name(other)] = logprob
        return dict(reversed(backwards.items()))

    def _chat_position(self, token: int, entry: TokenLogprobs) -> Json:
        position = self._chat_token(token, finite(entry.logprob))
        position["top_logprobs"] = [self._chat_token(other, logprob) for other, logprob in _top_tokens(entry)]
        return position

    def _chat_token(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    def _prompt_position(self, token: int, entry: TokenLogprobs | None) -> dict[int, Json] | None:
        """Entries by token id: the prompt's own token, and then the likeliest ones."""
        if entry is None:
            return None
        position = {token: {"logprob": finite(entry.logprob), "rank": entry.rank, "decoded_token": self._name(token)}}
        for rank, (other, logprob) in enumerate(_top_tokens(entry), start=1):
            position[other] = {"logprob": logprob, "rank": rank, "decoded_token": self._name(other)}
        return position

    def _bytes(self, token: int) -> bytes:
        return _spelling(self._tokenizer, token).data

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else _spelling(self._tokenizer, token).name

    def _advance_offset(self, token: int) -> int:
        """Move past a token. Returns the offset in the choice's text at which it starts."""
        start = self._text_offset
        self._text_offset += len(self._decoder.decode(self._bytes(token)))
        return start
