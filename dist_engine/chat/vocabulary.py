"""What a model's tokenizer says about the tags in its formats."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

_HARMONY_TOKENS = {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"}


class TagVocabulary:
    """Looks up tags in a tokenizer's vocabulary. Results are cached, since some take a pass over all tokens."""

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is transformers', or None."""
        self._tokenizer = tokenizer
        self.tags_in = lru_cache(64)(self._find_tags)
        self.spellings_for = lru_cache(64)(self._find_spellings)

    @cached_property
    def _added(self) -> dict[int, Any]:
        return self._tokenizer.backend_tokenizer.get_added_tokens_decoder() if self._tokenizer else {}

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The id of each added token, by its text."""
        return {token.content: token_id for token_id, token in self._added.items()}

    @cached_property
    def tags(self) -> dict[str, int]:
        """The tokens that llguidance matches only by id: the special ones, and all added ones in angle brackets."""
        return {
            text: token_id
            for text, token_id in self.added_ids.items()
            if self._added[token_id].special or (text.startswith("<") and text.endswith(">"))
        }

    @property
    def has_harmony_tokens(self) -> bool:
        return self.added_ids.keys() >= _HARMONY_TOKENS

    def any_special(self, token_ids: Iterable[int]) -> bool:
        """Whether `skip_special_tokens` would drop any of these added tokens."""
        return any(self._added[token_id].special for token_id in token_ids)

    def _find_tags(self, markup: str) -> dict[str, int]:
        """Those of `tags` that occur in some markup."""
        return {text: token_id for text, token_id in self.tags.items() if text in markup}

    def _find_spellings(self, tags: tuple[str, ...]) -> dict[int, str]:
        """The text of each token that can be part of one of the tags."""
        spellings = {self.added_ids[tag]: tag for tag in tags if tag in self.added_ids}
        for tag in tags:
            if tag in self.added_ids:
                continue
            prefixes = tuple(tag[:length] for length in range(1, len(tag)))
            suffixes = tuple(tag[start:] for start in range(1, len(tag)))
            for token_id, text in enumerate(self._token_texts):
                overlaps = text in tag or tag in text or text.endswith(prefixes) or text.startswith(suffixes)
                if text and overlaps:
                    spellings[token_id] = text
        return spellings

    @cached_property
    def _token_texts(self) -> list[str]:
        """Each token's text, by id. It is decoded after another token, since some decoders drop a leading space."""
        backend = self._tokenizer.backend_tokenizer
        anchor = backend.encode("a", add_special_tokens=False).ids
        skipped = len(backend.decode(anchor))
        sequences = [[*anchor, token_id] for token_id in range(backend.get_vocab_size())]
        return [text[skipped:] for text in backend.decode_batch(sequences, skip_special_tokens=False)]
