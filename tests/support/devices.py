"""Tests run on the GPUs that there are. With none, kernels run in Triton's interpreter."""

import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 GEMMs are wrong.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_close(seen, wanted):
    tolerance = _TOLERANCES[wanted.dtype]
    torch.testing.assert_close(seen, wanted, rtol=tolerance, atol=tolerance)


def gpus_for(ranks):
    """A GPU for each rank where the machine has enough. Otherwise ranks share them."""
    return [rank % max(torch.cuda.device_count(), 1) for rank in range(ranks)]
