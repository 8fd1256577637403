"""Log-probabilities in the API's three shapes."""

import codecs
from collections.abc import Sequence
from typing import Any

from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.protocol import TokenLogprobs

# JSON has no -inf. This is what OpenAI and vLLM write for it.
_LOWEST = -9999.0


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST


def _top(entry: TokenLogprobs) -> list[tuple[int, float]]:
    return [(token, _finite(logprob)) for token, logprob in zip(entry.top_ids, entry.top_logprobs, strict=True)]


class LogprobWriter:
    """For one choice, whose offset in its text it follows."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        """Different tokens get different names, since these are keys."""
        spelled = b"" if self._as_ids else self._bytes(token)
        try:
            return spelled.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def for_completion(self, tokens: Sequence[int], entries: Sequence[TokenLogprobs | None]) -> dict[str, Any]:
        offsets, tables = [], []
        for token, entry in zip(tokens, entries, strict=True):
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._bytes(token)))
            ranked = [(token, _finite(entry.logprob)), *reversed(_top(entry))] if entry else []
            tables.append(dict(reversed({self._name(other): value for other, value in ranked}.items())) or None)
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            "top_logprobs": tables,
            "text_offset": offsets,
        }

    def for_chat(self, tokens: Sequence[int], entries: Sequence[TokenLogprobs]) -> dict[str, Any]:
        def item(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._bytes(token))}

        content = [
            item(token, entry.logprob) | {"top_logprobs": [item(*pair) for pair in _top(entry)]}
            for token, entry in zip(tokens, entries, strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_prompt(self, prompt: Sequence[int], entries: Sequence[TokenLogprobs]) -> list[dict[int, Any] | None]:
        def table(token: int, entry: TokenLogprobs) -> dict[int, Any]:
            ranked = [(entry.rank, (token, _finite(entry.logprob))), *enumerate(_top(entry), start=1)]
            return {
                other: {"logprob": logprob, "rank": rank, "decoded_token": self._name(other)}
                for rank, (other, logprob) in ranked
            }

        return [None, *map(table, prompt[1:], entries)]
