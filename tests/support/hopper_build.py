"""Compiles for Hopper, on any machine, what Triton's interpreter cannot run. Prints each kernel's assembly."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from dist_engine.attention import LayerShape
from dist_engine.attention.backends import triton_backend
from dist_engine.attention.checker.probes import Bench
from dist_engine.kernels.triton import hopper_prefill


def build(kernel, *grid):
    return lambda *arguments, **options: print(kernel.warmup(*arguments, grid=grid, **options).asm["ptx"])


if __name__ == "__main__":
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    hopper_prefill.launch, triton_backend.runs_gluon = build, lambda device: True
    for heads, kv_heads, dim, block_size in ((28, 4, 128, 16), (16, 4, 256, 256)):
        layer = LayerShape(heads, kv_heads, dim, dim, 0.1, None, block_size, torch.bfloat16)
        bench = Bench(layer, [(9, 9)], torch.device("cpu"))
        q, batch, cache = bench.queries(bench.cases), bench.batch(bench.cases), bench.cache
        (work,) = triton_backend.TritonBackend().plan(batch).work
        outputs = torch.empty_like(q), torch.empty(q.shape[:2])
        hopper_prefill.attend(q, cache.keys, cache.values, batch.block_table, work, *outputs, layer.scale, 0)
