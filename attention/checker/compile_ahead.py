"""Compiles the kernels of all probes in threads, which is quicker than one by one as the probes reach them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from dist_engine.attention.checker.probes import Bench, Case
from dist_engine.attention.checker.requirements import EXPANDED, SHARED_PREFIXES, Use
from dist_engine.attention.checker.sharing import after_a_long_prefix, sharing_decodes
from dist_engine.attention.contract import AttentionBackend
from dist_engine.kernels.precompile import precompiling


@torch.inference_mode()
def compile_ahead(backend: AttentionBackend, uses: Sequence[Use], device: torch.device) -> None:
    with precompiling(device):
        for use in uses:
            with suppress(Exception):  # the probes find and explain any error
                bench = Bench(use.probed_layer, [(1, max(1100, 2 * use.layer.block_size)), (3, 3)], device)
                for cases in _batches(use, bench):
                    backend.attend(bench.queries(cases), bench.cache, backend.plan(bench.batch(cases)))


def _batches(use: Use, bench: Bench) -> Iterator[list[Case]]:
    """Yield a batch of each kind for which a backend may have a kernel of its own."""
    decode, prefill = bench.cases
    if use.need == SHARED_PREFIXES:
        yield sharing_decodes(bench, decode)
    elif use.need != EXPANDED:
        yield [decode]
    if use.prefill:
        yield [prefill]
        yield [after_a_long_prefix(bench, decode)]
