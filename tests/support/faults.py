"""An attention backend whose faults a test switches on and off, by files in $FAULT_DIR, and a fault in a weight."""

import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dist_engine.attention import TorchBackend
from dist_engine.parallel import groups

FAULTY = "tests.support.faults:Faulty"
FAULTY_WITH_GRAPHS = "tests.support.faults:FaultyWithGraphs"
KILLS, RAISES = 433, 434  # a prompt of this many tokens does that


def _is_on(fault):
    return Path(os.environ["FAULT_DIR"], fault).exists()


@contextmanager
def one_bit_flipped(weight_file):
    """Meanwhile one weight differs in its lowest bit. The file keeps its inode, its size and its modification time."""

    def flip():
        before = weight_file.stat()
        data = bytearray(weight_file.read_bytes())
        data[-1000] ^= 1
        weight_file.write_bytes(data)
        os.utime(weight_file, ns=(before.st_atime_ns, before.st_mtime_ns))

    flip()
    yield
    flip()


class Faulty(TorchBackend):
    capabilities = replace(TorchBackend.capabilities, batch_invariant=True)

    def __init__(self):
        super().__init__()
        if _is_on(f"no start for {sys.argv[1]}"):
            raise ImportError("the library has gone")
        while _is_on("slow start"):
            time.sleep(0.05)

    def plan(self, batch, *, tokens_across_dp=None):
        if any(frame.f_globals["__name__"].endswith("replica.loop") for frame, _ in traceback.walk_stack(None)):
            time.sleep(0.01)  # as if on a GPU: a reply lasts long enough to be hit, and costs little CPU time
            if _is_on("batch sizes"):
                with Path(os.environ["FAULT_DIR"], "batch sizes").open("a") as sizes:
                    print(len(batch.host_query_lens), file=sizes)
            if KILLS in batch.host_query_lens:
                os.kill(os.getpid(), signal.SIGKILL)
            no_batch = _is_on("no batches") and len(batch.host_query_lens) > 1
            if RAISES in batch.host_query_lens or _is_on("no steps") or no_batch:
                raise RuntimeError("an illegal memory access was encountered")
        return super().plan(batch)


class _CapturedGroup:
    """A stand-in for an NCCL group whose collectives are in CUDA graphs, which closing it waits for."""

    def __init__(self, gloo):
        self._gloo = gloo

    def __getattr__(self, name):
        return getattr(self._gloo, name)

    def close(self):
        time.sleep(3600)


class FaultyWithGraphs(Faulty):
    """Only for ranks that are processes. A rank makes its backend before its groups."""

    def __init__(self, connect=groups._connect):
        super().__init__()
        groups._connect = lambda *arguments: _CapturedGroup(connect(*arguments))
