"""Plugins with one fault each."""

import math
import os
import signal
from dataclasses import replace

import numpy as np
import torch

from dist_engine.attention import Capabilities, Library, LibraryCall, TorchBackend
from dist_engine.attention.backends.flashinfer_backend import FlashInferBackend
from dist_engine.attention.backends.torch_backend import ReferenceBackend


class UnconvertedFlashInfer(FlashInferBackend):
    lse_to_natural = 1.0


class _Altered(TorchBackend):
    def attend(self, q, cache, plan, *, return_lse=False):
        out, lse = super().attend(q, cache, plan, return_lse=return_lse)
        return self.output(out, plan.batch), None if lse is None else self.lse(lse)

    def output(self, out, batch):
        return out

    def lse(self, lse):
        return lse


class DeclaresNoLse(TorchBackend):
    capabilities = Capabilities(window=True)


class TakesNoLse(TorchBackend):
    def attend(self, q, cache, plan):
        return super().attend(q, cache, plan)


class ReturnsNoLse(_Altered):
    def lse(self, lse):
        return None


class Base2(_Altered):
    def lse(self, lse):
        return lse / math.log(2)


class Transposed(_Altered):
    def lse(self, lse):
        return lse.T


class InfiniteWhenEmpty(_Altered):
    def lse(self, lse):
        return lse.nan_to_num(neginf=math.inf)


class NanWhenEmpty(_Altered):
    def output(self, out, batch):
        return out.index_fill(0, batch.query_starts[:-1][batch.kv_lens == 0].long(), math.nan)


class ShiftedLse(_Altered):
    def lse(self, lse):
        return lse + 0.25


class TakesNoDpMetadata(TorchBackend):
    def plan(self, batch):
        return super().plan(batch)


class PassesDpMetadataOn(TorchBackend):
    def plan(self, batch, **options):
        def build(batch):
            return TorchBackend.plan(self, batch)

        counts = options.get("tokens_across_dp")
        return build(batch, max_num_tokens_across_dp=counts.max_num_tokens_across_dp) if counts else build(batch)


class DividesByIdleReplicas(TorchBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        self.shares = [1 / count for count in tokens_across_dp.num_tokens_across_dp] if tokens_across_dp else []
        return super().plan(batch)


class TakesNeither(TakesNoLse, TakesNoDpMetadata):
    pass


class TakesAnotherBatch(TorchBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        return dict.fromkeys(batch.slot_mapping)


def _old_kernel(q, k, v, scale):
    return q


class OldLibrary(TorchBackend):
    library = Library("pytest", "2.5 to 2.8", "pip install 'kernels>=2.5'")

    def library_calls(self):
        return [LibraryCall(_old_kernel, 3, ["scale", "softcap"])]


class OldUndeclaredLibrary(_Altered):
    def output(self, out, batch):
        return _old_kernel(out, 1, 2, 3, 4, 5)


class BuiltForAnotherTorch(TorchBackend):
    def __init__(self):
        raise ImportError("kernels.so: undefined symbol: _ZN3c104cuda9SetDeviceEi")


class DependsOnNeighbours(_Altered):
    def output(self, out, batch):
        return out * 1.05 if batch.num_requests > 1 and batch.host_kv_lens.max() > 1000 else out


class IgnoresTheWindow(TorchBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        return super().plan(replace(batch, layer=replace(batch.layer, window=None)))


class ReadsWholeBlocks(TorchBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        size = batch.layer.block_size
        return super().plan(replace(batch, host_kv_lens=-(-batch.host_kv_lens // size) * size))


class TakesSharedBlocksForOneRequest(TorchBackend):
    """As a kernel would that reads a common prefix once, and takes the longest row's length for it."""

    def plan(self, batch, *, tokens_across_dp=None):
        firsts = batch.block_table[:, 0].numpy()
        longest = np.where(firsts[:, None] == firsts, batch.host_kv_lens, 0).max(axis=1)
        return super().plan(replace(batch, host_kv_lens=longest))


class IsAlwaysCausal(ReferenceBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        return super().plan(replace(batch, causal=True))


class NoKeyRanges(ReferenceBackend):
    capabilities = replace(ReferenceBackend.capabilities, key_ranges=False)


class RoundsKeyStartsDown(ReferenceBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        if batch.host_key_starts is not None:
            size = batch.layer.block_size
            batch = replace(batch, host_key_starts=batch.host_key_starts // size * size)
        return super().plan(batch)


class NoSharedPrefixes(ReferenceBackend):
    capabilities = replace(ReferenceBackend.capabilities, shared_prefixes=False)


class SkipsNestedPrefixes(ReferenceBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        plan = super().plan(batch)
        return replace(plan, shared_pieces=plan.shared_pieces[:1])


class ReadsSharedKeysTwice(ReferenceBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        if batch.shared_keys is not None:
            from_the_start = replace(batch.shared_keys, own_starts=0 * batch.shared_keys.own_starts)
            batch = replace(batch, shared_keys=from_the_start)
        return super().plan(batch)


class ReadsPicksWhilePlanning(ReferenceBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        return super().plan(replace(batch, block_table=batch.block_table.clone()))


class Raises(_Altered):
    def output(self, out, batch):
        raise RuntimeError("no kernel image is available")


class Narrow(TorchBackend):
    capabilities = Capabilities(dtypes=(torch.bfloat16,), block_sizes=(32, 64), lse=True)


class MisreadsFp8(_Altered):
    def output(self, out, batch):
        return out * 2 if batch.layer.fp8_cache else out


class DiffersOnRank1(_Altered):
    """For ranks that are processes."""

    def output(self, out, batch):
        with open("/proc/self/cmdline") as words:
            return out + 1 if "rank=1" in words.read() else out


class Recording(TorchBackend):
    """For ranks that are threads."""

    counts: list = []  # noqa: RUF012

    def plan(self, batch, *, tokens_across_dp=None):
        self.counts.append(tokens_across_dp and tokens_across_dp.num_tokens_across_dp)
        return super().plan(batch)


class DiesOn77Tokens(TorchBackend):
    def plan(self, batch, *, tokens_across_dp=None):
        if 77 in batch.host_query_lens:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().plan(batch)


class FailsOnceMarked(TorchBackend):
    def __init__(self):
        if os.path.exists(os.environ["FAULT_MARK"]):
            raise ImportError("the library has gone")
