"""One backend for prefill and another for decode."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, Batch, KVCache, LibraryCall


class _Part(NamedTuple):
    backend: AttentionBackend
    plan: Any
    tokens: slice


class SplitBackend(AttentionBackend):
    """The checker takes each half through its first three stages, and the whole through the last."""

    def __init__(self, prefill: AttentionBackend, decode: AttentionBackend) -> None:
        self.prefill, self.decode = prefill, decode
        self.capabilities = replace(decode.capabilities, expanded_mla=prefill.capabilities.expanded_mla)

    def library_calls(self) -> Sequence[LibraryCall]:
        return [*self.prefill.library_calls(), *self.decode.library_calls()]

    def plan(self, batch: Batch, **options: Any) -> list[_Part]:
        decodes, parts = batch.num_decodes, []
        if decodes:
            parts.append(_Part(self.decode, self.decode.plan(batch.select(0, decodes), **options), slice(decodes)))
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
        (first, first_lse), (second, second_lse) = results
        lse = None if first_lse is None or second_lse is None else torch.cat([first_lse, second_lse])
        return torch.cat([first, second]), lse
