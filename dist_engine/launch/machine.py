"""Fits the settings to this machine's devices, and to those of other hosts, and makes the executor."""

import glob
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib import util
from pathlib import Path

from dist_engine import __version__
from dist_engine.config.engine import DeviceType, EngineConfig, resolve
from dist_engine.config.hosts import local_ranks, spans_hosts
from dist_engine.config.settings import Settings
from dist_engine.console import log, start_log
from dist_engine.errors import Refusal
from dist_engine.executors import ray_cluster
from dist_engine.executors.base import Executor
from dist_engine.executors.inline import InlineExecutor
from dist_engine.executors.multiprocess import ProcessExecutor
from dist_engine.launch.hosts import gather_hosts, join_head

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


def set_up(settings: Settings, cleanup: ExitStack, every_host: bool = False) -> tuple[EngineConfig, Executor]:
    """What must be undone once the executor is closed goes on `cleanup`.

    A head waits until one replica has its hosts, or with `every_host` until all have.
    """
    if settings.headless:
        raise Refusal("--headless takes no requests, and only runs ranks for a head.", "Use it with dist-engine serve.")
    if spans_hosts(settings):
        return gather_hosts(*_fit_to_this_host(settings), _patience(settings), every_host)
    if _wants_ray(settings):
        return _set_up_on_ray(settings, cleanup)
    config, gpus = _fit_to_this_host(settings)
    kind = InlineExecutor if settings.distributed_executor_backend in ("inline", "uni") else ProcessExecutor
    return config, kind(gpus)


def run_headless(settings: Settings, rejoin: bool = True) -> None:
    """Run this host's ranks for the head, until that shuts down. A lost head is waited for, or else is a failure."""
    start_log()
    log.info("dist-engine %s", __version__)
    join_head(*_fit_to_this_host(settings), rejoin)


def _fit_to_this_host(settings: Settings) -> tuple[EngineConfig, list[int | None]]:
    """With the GPU of each rank that runs here, which is None on the CPU."""
    ranks = len(local_ranks(settings))
    if not ranks:  # the other hosts will say which device they have
        return resolve(settings, "cuda" if settings.device == "cuda" else "cpu"), []
    gpus = 0 if settings.device == "cpu" else count_gpus()
    config = resolve(settings, pick_device(settings, gpus))
    if config.device == "cpu":
        return config, [None] * ranks
    _check_gpus(settings, ranks, gpus)
    return config, list(config.device_ids[:ranks])


def _patience(settings: Settings) -> float:
    """The wait for a place or a host ends before the start-up deadline, whose message would say less."""
    return max(settings.startup_timeout / 2, settings.startup_timeout - 30)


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
        log.warning("Ray has no GPU now, so the model runs on the CPU. To wait for nodes with GPUs, pass --device cuda")
    from dist_engine.executors.ray_executor import RayExecutor  # imports Ray, which is optional

    return config, RayExecutor(config.pp, config.tp, config.device == "cuda", _patience(settings))


def _check_gpus(settings: Settings, ranks: int, gpus: int) -> None:
    """`ranks` are to run here, on `gpus` GPUs."""
    names = ["tensor_parallel_size", *["pipeline_parallel_size"] * (settings.pipeline_parallel_size > 1)]
    sizes = f"{', '.join(map(settings.spelled, names))} and {settings.spelled('data_parallel_size')}"
    layout = f"{sizes} make {settings.ranks} ranks" + f", {ranks} of them on this host" * spans_hosts(settings)
    ids, shared = settings.device_ids, ",".join(str(rank % gpus) for rank in range(min(ranks, 64)))
    if ids is None and ranks > gpus:
        raise Refusal(
            f"{layout}, and this machine has {gpus} GPU{'s' * (gpus > 1)}.",
            f"Keep a host's ranks at {gpus} or less: add hosts with --nnodes, or join a Ray cluster. "
            f"To try the layout slowly, share GPUs with --device-ids {shared}.",
        )
    # Across hosts, a longer list was most likely meant for the ranks of all of them.
    if ids and (len(ids) < ranks or max(ids[:ranks]) >= gpus or (spans_hosts(settings) and len(ids) > ranks)):
        raise Refusal(
            f"{layout}, so --device-ids needs {ranks} ids from 0 to {gpus - 1}.", f"For example: --device-ids {shared}"
        )
    if ranks > 1 and settings.distributed_executor_backend in ("inline", "uni"):
        raise Refusal(f"{layout}, and on GPUs each needs a process.", "Use --distributed-executor-backend mp.")
