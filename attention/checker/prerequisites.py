"""What a GPU needs of its machine, whatever the backend: every layer runs Triton kernels."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from dist_engine.config.engine import EngineConfig
from dist_engine.errors import Refusal, quote
from dist_engine.kernels.gpu import gpu_of


def prepare_gpu(config: EngineConfig, device: torch.device) -> None:
    """Make it the current device, or refuse with what is missing."""
    _start_cuda(device)
    _start_triton()
    if config.fp8_cache and gpu_of(device).capability < (8, 9):
        need = f"{config.settings.spelled('kv_cache_dtype')} needs compute capability 8.9 or later"
        raise Refusal(f"{need}, which {torch.cuda.get_device_name()} lacks.", "Set --kv-cache-dtype auto.")


def _start_cuda(device: torch.device) -> None:
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        build = f"torch {torch.__version__}, which is built for CUDA {torch.version.cuda}"
        if "too old" in str(error):
            raise Refusal(
                f"NVIDIA's driver is too old for {build}. {str(error).partition('. ')[0]}.",
                "Update the driver, or install a torch that is built for the CUDA version that nvidia-smi shows.",
            ) from None
        raise Refusal(f"{build}, cannot use {device}: {quote(error)}", "See what nvidia-smi says.") from None


def _start_triton() -> None:
    """Have Triton build the C module for its driver.

    A compiler is looked for only if that fails, since a module from Triton's cache needs none.
    """
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except ImportError as error:
        raise Refusal(f"The GPU kernels need Triton: {quote(error)}", "Reinstall torch, which brings it.") from None
    except Exception as error:
        raise _why_triton_fails(error) from None


def _why_triton_fails(error: Exception) -> Refusal:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return Refusal(
            f"Triton needs a C compiler to launch the GPU kernels, and {' or '.join(compilers)} was not found.",
            "Install one, as with `apt-get install gcc libc6-dev`, or name one in CC.",
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        return Refusal(
            f"Triton needs Python's headers to launch the GPU kernels, and {header} is missing.",
            f"Install them, as with `apt-get install python{sysconfig.get_python_version()}-dev`.",
        )
    return Refusal(f"Triton cannot start, so no GPU kernel can run: {quote(error)}")
