"""Fits the settings to this machine's devices, or to a Ray cluster's, and makes the executor."""

import glob
import logging
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib import util
from pathlib import Path

from dist_engine.config.engine import DeviceType, EngineConfig, resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.executors import ray_cluster
from dist_engine.executors.base import Executor
from dist_engine.executors.inline import InlineExecutor
from dist_engine.executors.multiprocess import ProcessExecutor

# In a process of its own, since one that has initialised CUDA cannot fork.
_ASK_THE_DRIVER = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)), count.value)
"""
# Of the driver's statuses, a machine with no GPU can give the last two.
_SUCCESS, _STUB_LIBRARY, _NO_DEVICE = 0, 34, 100
_DEVICE_FILES = "/dev/nvidia[0-9]*"
_CPU_HINT = "To run on the CPU, pass --device cpu."


def count_gpus() -> int:
    """Without torch where possible: no rank could start until its import, which takes seconds, had ended."""
    spec = util.find_spec("torch")
    if spec and spec.origin and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists():
        return _ask_the_driver()
    import torch

    return torch.cuda.device_count()


def _ask_the_driver() -> int:
    """A GPU that cannot be used is refused: on the CPU the server would pass every probe."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    answer = subprocess.run([sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER], capture_output=True, text=True)
    if answer.returncode:
        seen = answer.stderr.strip().rpartition("\n")[2]
    else:
        status, count = map(int, answer.stdout.split())
        if status not in (_SUCCESS, _STUB_LIBRARY, _NO_DEVICE):
            raise Refusal(
                f"NVIDIA's driver does not start: cuInit returned CUDA error {status}.",
                f"See what nvidia-smi says. {_CPU_HINT}",
            )
        if status != _STUB_LIBRARY:
            return count
        seen = "libcuda.so.1 is the CUDA toolkit's stub"
    if devices := glob.glob(_DEVICE_FILES):
        raise Refusal(
            f"This machine has a GPU ({min(devices)}), but its driver cannot be loaded: {seen}.",
            f"Put the driver's folder, on GKE /usr/local/nvidia/lib64, first in LD_LIBRARY_PATH. {_CPU_HINT}",
        )
    return 0


def pick_device(settings: Settings, gpus: int | None = None) -> DeviceType:
    if settings.device == "cpu":
        return "cpu"
    if count_gpus() if gpus is None else gpus:
        return "cuda"
    if settings.device == "cuda" or settings.device_ids:
        asked = "--device cuda" if settings.device == "cuda" else "--device-ids"
        raise Refusal(f"{asked} needs a GPU, and torch sees none.", "Drop it to run on the CPU.")
    return "cpu"


def set_up(settings: Settings, cleanup: ExitStack) -> tuple[EngineConfig, Executor]:
    """What must be undone once the executor is closed goes on `cleanup`."""
    if _wants_ray(settings):
        return _set_up_on_ray(settings, cleanup)
    gpus = 0 if settings.device == "cpu" else count_gpus()
    config, ranks = resolve(settings, pick_device(settings, gpus)), settings.ranks
    if config.device == "cuda":
        _check_gpus(config, gpus)
    kind = InlineExecutor if settings.distributed_executor_backend in ("inline", "uni") else ProcessExecutor
    return config, kind(config.device_ids if config.device == "cuda" else [None] * ranks)


def _wants_ray(settings: Settings) -> bool:
    if settings.distributed_executor_backend != "auto" or settings.device_ids:
        return settings.distributed_executor_backend == "ray"
    if ray_cluster.in_placement_group():
        return True
    return settings.device != "cpu" and ray_cluster.cluster_is_at_hand() and settings.ranks > count_gpus()


def _set_up_on_ray(settings: Settings, cleanup: ExitStack) -> tuple[EngineConfig, Executor]:
    if settings.device_ids:
        raise Refusal("--device-ids cannot be used with Ray, which chooses the GPUs.", "Drop one of the two.")
    config = resolve(settings, "cpu")  # a wrong model or layout is refused before Ray takes its seconds
    if ray_cluster.connect(settings.ranks):
        cleanup.callback(ray_cluster.disconnect)
    if settings.device == "cuda" or (settings.device == "auto" and ray_cluster.count_gpus()):
        config = resolve(settings, "cuda")
    elif settings.device == "auto":
        logging.getLogger("dist_engine").warning(
            "Ray has no GPU now, so the model runs on the CPU. To wait for nodes with GPUs, pass --device cuda"
        )
    from dist_engine.executors.ray_executor import RayExecutor  # imports Ray, which is optional

    # The wait for a place ends before the start-up deadline, whose message would say less.
    patience = max(settings.startup_timeout / 2, settings.startup_timeout - 30)
    return config, RayExecutor(settings.replica_size, config.device == "cuda", patience)


def _check_gpus(config: EngineConfig, gpus: int) -> None:
    settings, ranks = config.settings, config.settings.ranks
    sizes = f"{settings.spelled('tensor_parallel_size')} and {settings.spelled('data_parallel_size')}"
    layout, shared = f"{sizes} make {ranks} ranks", ",".join(str(rank % gpus) for rank in range(min(ranks, 64)))
    if settings.device_ids is None and ranks > gpus:
        raise Refusal(
            f"{layout}, and this machine has {gpus} GPU{'s' * (gpus > 1)}.",
            f"Keep their product at {gpus} or less, or join a Ray cluster. "
            f"To try the layout slowly, share GPUs with --device-ids {shared}.",
        )
    if len(config.device_ids) < ranks or max(config.device_ids) >= gpus:
        raise Refusal(
            f"{layout}, so --device-ids needs {ranks} ids from 0 to {gpus - 1}.", f"For example: --device-ids {shared}"
        )
    if ranks > 1 and settings.distributed_executor_backend in ("inline", "uni"):
        raise Refusal(f"{layout}, and on GPUs each needs a process.", "Use --distributed-executor-backend mp.")
