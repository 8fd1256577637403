"""Log-probabilities in the API's three shapes."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.protocol import TokenLogprobs

# JSON has no -inf. This is what OpenAI and vLLM write for it.
_LOWEST = -9999.0
_SHORT = 32


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST


def _top(entry: TokenLogprobs) -> list[tuple[int, float]]:
    return [(token, _finite(logprob)) for token, logprob in zip(entry.top_ids, entry.top_logprobs, strict=True)]


def _each(write: Callable[..., Any], tokens: Sequence[int], *columns: Iterable[Any]) -> Iterable[Any]:
    """A long list stays an iterator, and is built only as fast as it is sent."""
    items = map(write, tokens, *columns)
    return list(items) if len(tokens) <= _SHORT else items


@lru_cache(maxsize=1 << 16)
def _spelling(tokenizer: Tokenizer | None, token: int) -> tuple[bytes, str]:
    """A token's bytes and its name. Different tokens get different names, since these are keys."""
    spelled = tokenizer.token_bytes(token) if tokenizer else b""
    try:
        return spelled, spelled.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return spelled, "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class LogprobWriter:
    """For one choice, whose offset in its text it follows."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def _bytes(self, token: int) -> bytes:
        return _spelling(self._tokenizer, token)[0]

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else _spelling(self._tokenizer, token)[1]

    def _next_offset(self, token: int) -> int:
        offset = self._offset
        self._offset += len(self._decoder.decode(self._bytes(token)))
        return offset

    def for_completion(self, tokens: Sequence[int], *runs: Iterable[TokenLogprobs | None]) -> dict[str, Any]:
        """The runs, one after another, hold an entry for each token."""

        def table(token: int, entry: TokenLogprobs | None) -> dict[str, float] | None:
            ranked = [(token, _finite(entry.logprob)), *reversed(_top(entry))] if entry else []
            return dict(reversed({self._name(other): value for other, value in ranked}.items())) or None

        return {
            "tokens": _each(self._name, tokens),
            "token_logprobs": _each(lambda _, entry: entry and _finite(entry.logprob), tokens, chain(*runs)),
            "top_logprobs": _each(table, tokens, chain(*runs)),
            "text_offset": _each(self._next_offset, tokens),
        }

    def for_chat(self, tokens: Sequence[int], entries: Sequence[TokenLogprobs]) -> dict[str, Any]:
        def item(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._bytes(token))}

        def position(token: int, entry: TokenLogprobs) -> dict[str, Any]:
            return item(token, entry.logprob) | {"top_logprobs": [item(*pair) for pair in _top(entry)]}

        return {"content": _each(position, tokens, entries), "refusal": None}

    def for_prompt(self, prompt: Sequence[int], entries: Iterable[TokenLogprobs]) -> Iterable[dict[int, Any] | None]:
        def table(token: int, entry: TokenLogprobs | None) -> dict[int, Any] | None:
            if entry is None:
                return None
            ranked = [(entry.rank, (token, _finite(entry.logprob))), *enumerate(_top(entry), start=1)]
            return {
                other: {"logprob": logprob, "rank": rank, "decoded_token": self._name(other)}
                for rank, (other, logprob) in ranked
            }

        return _each(table, prompt, chain([None], entries))
