"""Compiles the Triton kernels for a GPU that need not be there, and prints a line of JSON for each.

    python -m tests.support.offline_build sm89 [--all] [--only WORD]

The engine's own launch code runs on meta tensors of real models' shapes, and each launch becomes a compilation.
"""

import argparse
import json
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tests.support.launches import launches

# The most shared memory for a thread block, from the technical specifications in the CUDA programming guide.
SHARED_MEMORY = {
    "sm75": 64 << 10,  # T4
    "sm80": 163 << 10,  # A100
    "sm89": 99 << 10,  # L4, L40S, RTX 4090
    "sm90": 227 << 10,  # H100, H200
    "sm100": 227 << 10,  # B200
    "sm120": 99 << 10,  # RTX 5090
}


def properties_of(target):
    """A stand-in for what `torch.cuda.get_device_properties` returns."""
    major, minor = divmod(int(target.removeprefix("sm")), 10)
    return SimpleNamespace(
        major=major, minor=minor, shared_memory_per_block_optin=SHARED_MEMORY[target], multi_processor_count=132
    )


def compile_launches(target, calls):
    gpu, run = GPUTarget("cuda", int(target.removeprefix("sm")), 32), JITFunction.run
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: gpu)
    )

    def compile_only(kernel, *arguments, warmup, **options):
        built = run(kernel, *arguments, warmup=True, **options)
        report = {
            "case": case,
            "kernel": f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
            "shared": built.metadata.shared,
            "tensor_memory": getattr(built.metadata, "tmem_size", 0) or 0,
            "wgmma": "wgmma.mma_async" in built.asm["ptx"],
            "relaxed_stores": "st.relaxed.sys" in built.asm["ptx"],
            "fp_fusion": options.get("enable_fp_fusion"),
        }
        print(json.dumps(report), flush=True)

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device=None: properties_of(target)),
        mock.patch.object(torch.version, "cuda", "13.0"),
        torch.device("meta"),
    ):
        for case, call in calls.items():  # noqa: B007 - `compile_only` reads it
            call()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("target", choices=SHARED_MEMORY)
    parser.add_argument("--all", action="store_true", help="more shapes and types, which takes some minutes")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    given = parser.parse_args()
    properties = properties_of(given.target)
    cases = launches((properties.major, properties.minor), given.all)
    compile_launches(given.target, {name: call for name, call in cases.items() if given.only in name})
