"""Finds where a text can be cut, so that its segments, tokenized apart, give exactly the ids of the whole.

There are two kinds of cut. Each is used only if the tokenizer's pipeline guarantees it:

    <|im_start|>user Read this<|im_end|>
                    ^    ^                  a word cut, between a letter or digit and a space
                              ^             a tag cut, before an added token

`tokenizers` first takes the added tokens out of a text, and then treats each run of text between them by itself. So a
tag cut holds under any normalizer, pre-tokenizer and model. A word cut lies inside such a run, and holds only under
those that are listed here.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from dist_engine.engine import kimi_tokenizer

Json = dict[str, Any]

_WORD_CUT = r"(?<=[^\W_]) "
# Candidates for a tag cut. A pattern that listed thousands of added tokens would be slow on a text full of "<".
_TAG = r"<[^<>]{1,64}>|\[[^\[\]]{1,64}\]"
_METASPACE = "▁"
_SPACE_TO_METASPACE = {"type": "Replace", "pattern": {"String": " "}, "content": _METASPACE}

_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# The alternatives of published pre-tokenizers' patterns. None looks behind, none matches a space after anything but
# white space, and none looks ahead except after white space. So no match spans a word cut, or depends on its far side.
_SAFE_ALTERNATIVES = (
    _CONTRACTION,
    rf"{_BEFORE_A_WORD}\p{{L}}+",
    rf"{_BEFORE_A_WORD}[\p{{L}}\p{{M}}]+",
    f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+",
    f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*",
    f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
    f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
    r"\p{N}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
    # DeepSeek's.
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    kimi_tokenizer.PATTERN,
)
_SAFE_ALTERNATIVE = "(?:" + "|".join(map(re.escape, _SAFE_ALTERNATIVES)) + ")"
_SAFE_PATTERN = re.compile(rf"{_SAFE_ALTERNATIVE}(?:\|{_SAFE_ALTERNATIVE})*")


class SegmentCutter:
    """Cuts texts for one tokenizer of the `tokenizers` library. `pieces` are its tokens as the vocabulary has them."""

    def __init__(self, backend: Any, pieces: list[str]) -> None:
        self.tags: frozenset[str] = frozenset()
        self.cuts_words = False
        if _is_predictable(backend):
            self.tags = _safe_tags(backend)
            self.cuts_words = _allows_word_cuts(backend, pieces)
        self._candidates = re.compile(f"{_WORD_CUT}|{_TAG}" if self.cuts_words else _TAG)

    @property
    def can_cut(self) -> bool:
        return self.cuts_words or bool(self.tags)

    def segments(self, text: str, min_length: int) -> Iterator[str]:
        """Cut a text at the first cut after every `min_length` characters.

        Cuts depend only on the text up to them, so a text that has grown begins with the segments that it had.
        """
        start = 0
        while start < len(text):
            end = self._next_cut(text, start + min_length)
            yield text[start:end]
            start = end

    def _next_cut(self, text: str, start: int) -> int:
        for candidate in self._candidates.finditer(text, start):
            if candidate[0] == " " or candidate[0] in self.tags:
                return candidate.start()
        return len(text)


def _is_predictable(backend: Any) -> bool:
    """Whether the tokenizer has no random choice, no Python code, and no added token that looks at its neighbours."""
    if getattr(backend.model, "dropout", None) or getattr(backend.model, "alpha", None):
        return False
    if any(token.single_word for token in backend.get_added_tokens_decoder().values()):
        return False
    try:
        _steps(backend.normalizer)
        _steps(backend.pre_tokenizer)
    except Exception:  # the library's error for a step in Python has no narrower class
        return False
    return True


def _steps(component: Any) -> list[Json]:
    """The steps of a normalizer or a pre-tokenizer, as tokenizer.json writes them."""
    if component is None:
        return []
    step = json.loads(component.__getstate__())
    if step["type"] == "Sequence":
        return step.get("normalizers") or step.get("pretokenizers") or []
    return [step]


def _safe_tags(backend: Any) -> frozenset[str]:
    """The added tokens that start a new run of text wherever they stand, and leave the run before them alone."""
    # The normalized ones are looked for later, inside the runs.
    tokens = [token for token in backend.get_added_tokens_decoder().values() if not token.normalized]
    # The longest token at a place wins. It may take the space before it, or be read as plain text after all.
    unsafe = [token.content for token in tokens if token.lstrip or (token.special and backend.encode_special_tokens)]
    starts_of_unsafe = {content[:length] for content in unsafe for length in range(1, len(content) + 1)}
    # A token that starts earlier wins too. It can reach into a tag only if it holds the tag's start.
    inner_pairs = {token.content[at : at + 2] for token in tokens for at in range(1, len(token.content))}

    tags = set()
    for token in tokens:
        content = token.content
        can_be_overlapped = content[:2] in inner_pairs or content[:1] in inner_pairs
        if re.fullmatch(_TAG, content) and content not in starts_of_unsafe and not can_be_overlapped:
            tags.add(content)
    return frozenset(tags)


def _allows_word_cuts(backend: Any, pieces: list[str]) -> bool:
    if _added_token_spans_word_cut(backend):
        return False
    normalizers = _steps(backend.normalizer)
    pre_tokenizers = _steps(backend.pre_tokenizer)
    if normalizers in ([], [{"type": "NFC"}]) and _splits_before_spaces(pre_tokenizers):
        return True
    return _only_marks_spaces(normalizers, pre_tokenizers) and _merges_stop_at_spaces(backend.model, pieces)


def _added_token_spans_word_cut(backend: Any) -> bool:
    """Whether an added token holds a word and the space after it, or can strip that space."""
    for token in backend.get_added_tokens_decoder().values():
        content = token.content
        space = " "
        if token.normalized and backend.normalizer:
            content = backend.normalizer.normalize_str(content)
            space = backend.normalizer.normalize_str(space)
        if re.search(rf"[^\s{_METASPACE}]{re.escape(space)}", content):
            return True
        if token.rstrip and not content.endswith((">", "]")):
            return True
    return False


def _splits_before_spaces(pre_tokenizers: list[Json]) -> bool:
    """Whether the pre-tokenizer splits at every word cut, and treats each side as it would alone."""
    splits = False
    for index, step in enumerate(pre_tokenizers):
        is_last = index == len(pre_tokenizers) - 1
        match step:
            case {"type": "Digits"}:
                pass
            case {"type": "Split", "pattern": {"Regex": pattern}} if _SAFE_PATTERN.fullmatch(pattern):
                keeps_matches_apart = step["behavior"] == "Isolated" or (
                    step["behavior"] == "Removed" and step["invert"]
                )
                if not keeps_matches_apart:
                    return False
                splits |= pattern.endswith(r"|\s+")  # then some match starts at the cut's space
            case {"type": "ByteLevel"} if is_last:  # it respells the text, so a later step would see no spaces
                splits |= step["use_regex"]  # GPT-2's pattern, which is as safe as those above
            case {"type": "Metaspace"} if len(pre_tokenizers) == 1:
                splits = step["split"]
            case _:
                return False
    return splits


def _only_marks_spaces(normalizers: list[Json], pre_tokenizers: list[Json]) -> bool:
    """Whether a text that starts with a space reaches the model whole, with SentencePiece's mark for each space."""
    match pre_tokenizers:
        case [{"type": "Metaspace", "replacement": replacement}]:
            return replacement == _METASPACE and not normalizers
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}]:  # which finds no space left
            return normalizers == [_SPACE_TO_METASPACE]
    return False


def _merges_stop_at_spaces(model: Any, pieces: list[str]) -> bool:
    """Whether the model is a BPE in which no merge joins a word to the space after it."""
    if type(model).__name__ != "BPE" or not model.byte_fallback:
        return False
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False  # each of these depends on where the text starts or ends
    # A character that the vocabulary lacks is written as <0xE8> or <unk>.
    word_then_space = re.compile(rf"(\w|<\w+>){_METASPACE}")
    merged = (piece for token, piece in enumerate(pieces) if _METASPACE in piece[1:] and model.id_to_token(token))
    return model.token_to_id(_METASPACE) is not None and not any(map(word_then_space.search, merged))
