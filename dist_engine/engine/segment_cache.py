"""Tokenizes a long text segment by segment, so that a conversation's turn tokenizes only what is new."""

import hashlib
import os
from array import array
from typing import Any

from dist_engine.engine.segment_cuts import SegmentCutter
from dist_engine.engine.segment_store import SegmentStore

# A turn looks up each earlier segment, and tokenizes the last one again. This length makes their sum about the least.
SEGMENT_CHARACTERS = 4096
_SAMPLE = "One two, 3  four\n five"


class SegmentCache:
    """Gives the ids that a whole pass of a `tokenizers` tokenizer would. Thread-safe, and can be pickled."""

    def __init__(self, backend: Any, cutter: SegmentCutter) -> None:
        self.store = SegmentStore()
        self._backend = backend
        self._cutter = cutter
        self._settings = _changeable_settings(backend)
        self._secret = os.urandom(32)  # so that no client can aim at another's place in the store
        # The special tokens that the post-processor puts around a text.
        sample = backend.encode(_SAMPLE, add_special_tokens=True)
        in_text = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self._opening_ids = sample.ids[: min(in_text, default=0)]
        self._closing_ids = sample.ids[max(in_text, default=-1) + 1 :]

    @classmethod
    def of(cls, backend: Any, pieces: list[str]) -> "SegmentCache | None":
        """The tokenizer's cache, or None if segments might not give its exact ids."""
        cutter = SegmentCutter(backend, pieces)
        if not cutter.can_cut:
            return None
        try:
            cache = cls(backend, cutter)
            return cache if cache._passes_trial() else None
        except Exception:  # the library's error for a vocabulary that cannot write the sample has no narrower class
            return None

    def _passes_trial(self) -> bool:
        """Whether a sample, cut wherever it can be, keeps its ids. A post-processor could do more than surround it."""
        tag = min(self._cutter.tags, default="")
        text = f"{_SAMPLE}{tag}{_SAMPLE} {tag} {_SAMPLE}"
        segments = list(self._cutter.segments(text, min_length=1))
        ids = array("i", b"".join(self._tokenize(segments))).tolist()
        is_exact_alone = ids == self._backend.encode(text, add_special_tokens=False).ids
        surrounded = self._opening_ids + ids + self._closing_ids
        return is_exact_alone and surrounded == self._backend.encode(text, add_special_tokens=True).ids

    @property
    def is_valid(self) -> bool:
        """False while the tokenizer differs from what it was. `LLM.get_tokenizer` lets a program change it."""
        return _changeable_settings(self._backend) == self._settings

    def encode(self, text: str, add_special_tokens: bool, salt: bytes) -> "array[int]":
        """The ids of a text that is not empty. It finds only the segments of earlier texts with the same salt."""
        *closed, last = self._cutter.segments(text, SEGMENT_CHARACTERS)
        seed = hashlib.sha256(self._secret + salt).digest()
        keys = [hashlib.sha256(seed + segment.encode()).digest() for segment in closed]
        packed: dict[bytes, bytes] = {}
        missing: dict[bytes, str] = {}
        for key, segment in zip(keys, closed, strict=True):
            stored = self.store.get(key)
            if stored is None:
                missing[key] = segment
            else:
                packed[key] = stored

        # The last segment is not stored, since it will have grown by the next turn.
        *new, packed_last = self._tokenize([*missing.values(), last])
        for key, segment_ids in zip(missing, new, strict=True):
            self.store.put(key, segment_ids)
            packed[key] = segment_ids

        ids = array("i", self._opening_ids if add_special_tokens else ())
        for key in keys:
            ids.frombytes(packed[key])
        ids.frombytes(packed_last)
        if add_special_tokens:
            ids.extend(self._closing_ids)
        return ids

    def _tokenize(self, segments: list[str]) -> list[bytes]:
        """Each segment's ids, as int32."""
        encodings = self._backend.encode_batch_fast(segments, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]


def _changeable_settings(backend: Any) -> tuple[Any, ...]:
    """What transformers changes in a tokenizer, for a call with options, for new tokens or for `add_bos_token`."""
    num_added_tokens = len(backend.get_added_tokens_decoder())
    post_processor = backend.post_processor and backend.post_processor.__getstate__()
    return backend.padding, backend.truncation, backend.encode_special_tokens, num_added_tokens, post_processor
