"""One backend for prefill and another for decode."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, Batch, KVCache, LibraryCall


class _Part(NamedTuple):
    """A batch's decodes or its prefills, with the backend that serves them."""

    backend: AttentionBackend
    plan: Any
    tokens: slice


class SplitBackend(AttentionBackend):
    """Gives a batch's decodes to one backend and its prefills to another.

    The checker takes each of the two through its first three stages, and the pair through the last.
    """

    def __init__(self, prefill: AttentionBackend, decode: AttentionBackend) -> None:
        self.prefill = prefill
        self.decode = decode
        self.capabilities = replace(decode.capabilities, expanded_mla=prefill.capabilities.expanded_mla)

    def library_calls(self) -> Sequence[LibraryCall]:
        return [*self.prefill.library_calls(), *self.decode.library_calls()]

    def plan(self, batch: Batch, **options: Any) -> list[_Part]:
        decodes = batch.num_decodes
        parts = []
        if decodes:
            plan = self.decode.plan(batch.select(0, decodes), **options)
            parts.append(_Part(self.decode, plan, slice(decodes)))
        if decodes < batch.num_requests:
            plan = self.prefill.plan(batch.select(decodes, batch.num_requests), **options)
            parts.append(_Part(self.prefill, plan, slice(decodes, None)))
        return parts

    def refresh(self, plan: list[_Part], batch: Batch, **options: Any) -> None:
        self.decode.refresh(plan[0].plan, batch, **options)

    def attend(self, q: Tensor, cache: KVCache, plan: list[_Part], **options: Any) -> tuple[Tensor, Tensor | None]:
        results = [part.backend.attend(q[part.tokens], cache, part.plan, **options) for part in plan]
        if len(results) == 1:
            return results[0]
        decode_out, decode_lse = results[0]
        prefill_out, prefill_lse = results[1]
        lse = None if decode_lse is None or prefill_lse is None else torch.cat([decode_lse, prefill_lse])
        return torch.cat([decode_out, prefill_out]), lse
