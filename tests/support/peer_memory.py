"""Peer memory with no GPU: the real kernels in Triton's interpreter, between processes that share the host's memory.

An engine's ranks get it, and the faults that a test plants in it, through the attention backends at the end.
"""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from dist_engine.attention import TorchBackend
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.kernels.mailbox import CHANNELS
from dist_engine.parallel import cuda_ipc, exchange_trials, transports, trials
from dist_engine.parallel.peer_memory import PeerMemory
from dist_engine.parallel.routed import WireFormat

PLANTED = "tests.support.peer_memory:Planted"
PLANTED_ON_GPU = "tests.support.peer_memory:PlantedOnGpu"
PLANTED_IN_EXCHANGE = "tests.support.peer_memory:PlantedInExchange"


def build_driver(folder):
    import triton

    library, headers = folder / "libcuda-stand-in.so", Path(triton.__file__).parent / "backends/nvidia/include"
    source = Path(__file__).with_name("cuda_ipc.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Werror", f"-I{headers}", "-o", library, source], check=True)
    return str(library)


def interpret_peer_kernels(driver, most_delay=0.0):
    """For the rest of this process. A kernel's programs run side by side, and a store's words arrive out of order."""
    import triton.language as tl
    from triton.runtime import interpreter

    from dist_engine.kernels.triton import peer

    cuda_ipc.LIBRARY, transports.DEVICES = driver, ("cpu",)
    builder, own = interpreter.interpreter_builder, threading.local()
    store, patch, run = builder.create_masked_store, interpreter._patch_lang, interpreter.GridExecutor.__call__
    type(builder).grid_idx = property(lambda _: own.index, lambda _, index: setattr(own, "index", index))

    def store_in_two_parts(pointers, values, mask, *options):
        early = np.random.default_rng().random(mask.data.shape) < 0.5
        for part in (early, ~early):
            time.sleep(most_delay * random.random() ** 8)
            store(pointers, values, interpreter.TensorHandle(mask.data & part, tl.int1), *options)

    def patch_for_good(function, patched=set()):  # noqa: B006
        """The interpreter would do this for each call, and undo it under the other threads."""
        if function.__module__ not in patched:
            patch(function)
            patched.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    def run_side_by_side(executor, *arguments, **options):
        (count,), program, started = executor.grid, executor.fn, []

        def run_program(index, named):
            builder.grid_idx = index
            program(**named)

        def start(**named):
            started.append(pool.submit(run_program, builder.grid_idx, named))
            for each in started if len(started) == count else ():
                each.result()

        start.__signature__, start.__module__ = interpreter.inspect.signature(program), program.__module__
        patch_for_good(program)
        executor.fn = start
        with ThreadPoolExecutor(count) as pool, np.errstate(all="ignore"):
            run(executor, *arguments, **options)

    def clock():
        time.sleep(0.001)  # a poll would otherwise take the cores from those that it waits for
        return tl.full([], time.monotonic_ns(), tl.int64)

    def trap():
        raise RuntimeError("CUDA error: unspecified launch failure")

    if most_delay:
        builder.create_masked_store = store_in_two_parts
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_for_good, run_side_by_side
    peer.globaltimer, peer._trap = clock, trap


def _planted(fault):
    return Path(os.environ["FAULT_DIR"], f"{fault} on {sys.argv[1]}")


def _is_on(fault):
    return _planted(fault).exists()


def plant(folder, fault, rank):
    (folder / f"{fault} on rank={rank}").touch()


def _signal_if_planted():
    for fault, number in (("kill", signal.SIGKILL), ("stop", signal.SIGSTOP)):
        if _is_on(fault):
            _planted(fault).unlink()
            os.kill(os.getpid(), number)


@cache
def _plant_faults():
    """Peer memory and fixed slots win every benchmark, and have the faults that files in $FAULT_DIR name."""
    all_reduce, merge_shards, combine = PeerMemory.all_reduce, PeerMemory.merge_shards, PeerMemory.combine

    def faulty_all_reduce(peers, x):
        _signal_if_planted()
        if _is_on("error"):
            raise RuntimeError("the kernel does not compile")
        return x if _is_on("silence") else all_reduce(peers, x)

    def faulty_merge(peers, outputs, lses):
        return merge_shards(peers, outputs, lses / np.log(2) if _is_on("base 2") else lses)

    def faulty_combine(peers, outputs, dispatched):
        _signal_if_planted()
        return combine(peers, outputs.roll(1, dims=0) if _is_on("wrong slots") else outputs, dispatched)

    PeerMemory.all_reduce, PeerMemory.merge_shards, PeerMemory.combine = faulty_all_reduce, faulty_merge, faulty_combine
    if not _is_on("fair benchmark"):
        transports.peer_wins = lambda peer, nccl: True
        exchange_trials.TIMED_ON, exchange_trials._time_forms = ("cpu", "cuda"), lambda group, workload: 8
    if _is_on("no peer access"):
        os.environ["NO_PEER_ACCESS"] = "1"
    if any(path.name.startswith(("silence", "error")) for path in Path(os.environ["FAULT_DIR"]).iterdir()):
        transports.PROOF_SECONDS = 2.0


class Planted(TorchBackend):
    """Only for ranks that are processes. A rank makes its backend before its groups."""

    def __init__(self):
        super().__init__()
        if os.environ["STAND_IN_DRIVER"] != cuda_ipc.LIBRARY:
            interpret_peer_kernels(os.environ["STAND_IN_DRIVER"])
            transports.SIZES, transports.PROOF_SECONDS, trials.CALLS, trials.TIMED_ROUNDS = (3,), 120.0, 1, 2
        _plant_faults()


class PlantedOnGpu(TritonBackend):
    def __init__(self):
        super().__init__()
        # The benchmarks are decided anyway, and ranks that share a GPU take milliseconds for each call.
        transports.SIZES, trials.CALLS, trials.TIMED_ROUNDS = (64, CHANNELS), 3, 2
        _plant_faults()


class PlantedInExchange(TorchBackend):
    """With no peer memory. A rank is killed or stopped once it has received tokens, and before it returns outputs."""

    def __init__(self):
        super().__init__()
        unpack = WireFormat.unpack

        def faulty_unpack(*arguments):
            _signal_if_planted()
            return unpack(*arguments)

        WireFormat.unpack = faulty_unpack


def fork_server():
    """Its processes start at once, with torch and the kernels imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "dist_engine.kernels.triton.experts.exchange"])
    return context
