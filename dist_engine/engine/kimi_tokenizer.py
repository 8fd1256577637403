"""Kimi's vocabulary, which is published as a tiktoken file and code to read it. That code never runs here."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from dist_engine.config.files import ModelFiles

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The pre-tokenizer: no token spans two matches of this. Only Kimi's code holds it, and not the data files.
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
# This many special ids follow the vocabulary. tokenizer_config.json names some of them.
_NUM_RESERVED = 256


def load_kimi_tokenizer(files: ModelFiles) -> Any | None:
    """Kimi's vocabulary as a fast tokenizer, or None if the files are not Kimi's."""
    config = files.read_json("tokenizer_config.json") or {}
    if "tokenization_kimi" not in str(config.get("auto_map")):
        return None
    vocabulary = files.find("tiktoken.model")
    if vocabulary is None:
        return None
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):
        load_tiktoken_bpe = staticmethod(_read_ranks)  # its own needs the tiktoken package

    backend = Converter(str(vocabulary), PATTERN).converted()
    named = config.get("added_tokens_decoder") or {}
    first_reserved = backend.get_vocab_size()
    for token in range(first_reserved, first_reserved + _NUM_RESERVED):
        entry = named.get(str(token)) or {"content": f"<|reserved_token_{token}|>"}
        backend.add_tokens([AddedToken(entry["content"], normalized=False, special=entry.get("special", True))])
    template = files.find("chat_template.jinja")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8-sig") if template else config.get("chat_template"),
        **_special_tokens(config),
    )


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The text of each special token that tokenizer_config.json gives a role, either alone or in a record."""
    tokens = {}
    for role in ("bos_token", "eos_token", "unk_token", "pad_token"):
        token = config.get(role)
        if token:
            tokens[role] = token["content"] if isinstance(token, dict) else token
    return tokens


def _read_ranks(path: str) -> dict[bytes, int]:
    """Each line holds a token in base64, and its rank, which is its id."""
    words = Path(path).read_text("utf-8-sig").split()
    return {b64decode(token, validate=True): int(rank) for token, rank in zip(words[::2], words[1::2], strict=True)}
