"""Each 16-bit GEMM kernel's speed on a GPU for 1 to 256 tokens, timed as start-up times it.

python benchmarks/small_batches.py 4608x3584 3584x3584 37888x3584:silu 3584x18944 152064x3584
"""

import argparse
from functools import partial
from typing import Any

import torch

from dist_engine.kernels.choices import LARGE_BATCHES, SMALL_BATCHES, GemmLayers, GemmShape
from dist_engine.kernels.triton.gemm.small_batch import small_batch_linear
from dist_engine.kernels.triton.gemm.unquantized import CANDIDATES, DEEP_CANDIDATES, cublas_linear, linear
from dist_engine.worker.gemm_tuning import GraphTimer, time_candidates

GPU = torch.device("cuda", 0)
LAYERS = 8
KERNELS = CANDIDATES | {"64 rows": partial(small_batch_linear, rows=64), "cuBLAS": cublas_linear}


def kernels_for(tokens: int) -> dict[str, Any]:
    if tokens == 1:
        return {"GEMV": linear}
    return DEEP_CANDIDATES if tokens in LARGE_BATCHES else KERNELS


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="OUTxIN[:ACTIVATION]")
    args = parser.parse_args()
    timer = GraphTimer(GPU)
    print(torch.cuda.get_device_name())
    for text in args.shapes:
        sizes, _, activation = text.partition(":")
        rows, k = map(int, sizes.split("x"))
        shape = GemmShape(rows, k, False, activation or None, torch.bfloat16, SMALL_BATCHES)
        weights = torch.randn(LAYERS, rows, k, dtype=shape.dtype, device=GPU).mul_(k**-0.5)
        layers = [(weight, None) for weight in weights]
        for tokens in (1, 2, *SMALL_BATCHES, *LARGE_BATCHES):
            kernels = kernels_for(tokens)
            seconds = time_candidates(shape, GemmLayers(kernels, layers), tokens, timer)
            speeds = (
                f"{name} {time * 1e6:.1f} µs ({weights[0].nbytes / time / 1e12:.2f} TB/s)"
                for name, time in zip(kernels, seconds, strict=True)
            )
            print(f"{text}, batch {tokens}: {', '.join(speeds)}")


if __name__ == "__main__":
    main()
