"""Fits the settings to this machine's devices, and to those of other hosts, and makes the executor."""

import glob
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib import util
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dist_engine import __version__
from dist_engine.config.engine import DeviceType, EngineConfig, resolve
from dist_engine.config.hosts import local_ranks, spans_hosts
from dist_engine.config.settings import Settings
from dist_engine.console import log, start_log
from dist_engine.errors import Refusal, counted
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
# The driver's statuses. A machine with no GPU can give either of the last two.
_SUCCESS = 0
_STUB_LIBRARY = 34
_NO_DEVICE = 100
_DEVICE_FILES = "/dev/nvidia[0-9]*"
_CPU_HINT = "To run on the CPU, pass --device cpu."


class _HostPlan(NamedTuple):
    """The config for this host's device, and its ranks' GPUs, each of which is None on the CPU."""

    config: EngineConfig
    gpus: list[int | None]
    spare_gpus: list[int | None]  # for the ranks that a resize can add


def count_gpus() -> int:
    """The number of visible GPUs. It avoids importing torch where it can, which would delay the ranks by seconds."""
    spec = util.find_spec("torch")
    if spec and spec.origin and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists():
        return _ask_the_driver()
    import torch

    return torch.cuda.device_count()


def _ask_the_driver() -> int:
    """The driver's count. An unusable GPU is refused, since a server that fell back on the CPU would look healthy."""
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
    devices = glob.glob(_DEVICE_FILES)
    if devices:
        raise Refusal(
            f"This machine has a GPU ({min(devices)}), but its driver cannot be loaded: {seen}.",
            f"Put the driver's folder, on GKE /usr/local/nvidia/lib64, first in LD_LIBRARY_PATH. {_CPU_HINT}",
        )
    return 0


def pick_device(settings: Settings, num_gpus: int | None = None) -> DeviceType:
    """The device that `--device` means on this machine. A caller that has counted the GPUs passes `num_gpus`."""
    if settings.device == "cpu":
        return "cpu"
    if num_gpus is None:
        num_gpus = count_gpus()
    if num_gpus:
        return "cuda"
    if settings.device == "cuda" or settings.device_ids:
        asked = "--device cuda" if settings.device == "cuda" else "--device-ids"
        raise Refusal(f"{asked} needs a GPU, and torch sees none.", "Drop it to run on the CPU.")
    return "cpu"


def set_up(settings: Settings, cleanup: ExitStack, every_host: bool = False) -> tuple[EngineConfig, Executor]:
    """The config for the devices at hand, and the executor that will run the ranks on them.

    What must be undone once the executor is closed goes on `cleanup`. A head waits until one replica has its hosts,
    or with `every_host` until all have.
    """
    if settings.headless:
        raise Refusal("--headless takes no requests, and only runs ranks for a head.", "Use it with dist-engine serve.")
    if spans_hosts(settings):
        config, gpus, _ = _fit_to_this_host(settings)
        return gather_hosts(config, gpus, _placement_timeout(settings), every_host)
    if _wants_ray(settings):
        return _set_up_on_ray(settings, cleanup)
    config, gpus, spare_gpus = _fit_to_this_host(settings)
    if settings.runs_ranks_as_threads:
        return config, InlineExecutor(gpus)
    return config, ProcessExecutor(gpus, spare_gpus)


def run_headless(settings: Settings, rejoin: bool = True) -> None:
    """Run this host's ranks for the head, until that shuts down.

    If the head is lost, this waits for it to come back with `rejoin`, and fails without.
    """
    start_log()
    log.info("dist-engine %s", __version__)
    config, gpus, _ = _fit_to_this_host(settings)
    join_head(config, gpus, rejoin)


def _fit_to_this_host(settings: Settings) -> _HostPlan:
    num_ranks = len(local_ranks(settings))
    if not num_ranks:  # the other hosts will say which device they have
        return _HostPlan(resolve(settings, "cuda" if settings.device == "cuda" else "cpu"), [], [])
    num_gpus = 0 if settings.device == "cpu" else count_gpus()
    config = resolve(settings, pick_device(settings, num_gpus))
    if config.device == "cpu":
        return _HostPlan(config, [None] * num_ranks, [None] * (config.max_ranks - settings.ranks))
    _check_gpus(settings, num_ranks, num_gpus)
    spare_gpus = takewhile(lambda gpu: gpu < num_gpus, config.device_ids[num_ranks:])
    return _HostPlan(config, list(config.device_ids[:num_ranks]), list(spare_gpus))


def _placement_timeout(settings: Settings) -> float:
    """How long to wait for a host or for Ray's resources. Less than the start-up deadline, whose message says less."""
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

    stages_in_group = config.ep_replicas * config.pp
    return config, RayExecutor(stages_in_group, config.tp, config.device == "cuda", _placement_timeout(settings))


def _check_gpus(settings: Settings, num_ranks: int, num_gpus: int) -> None:
    """Refuse unless this host's GPUs can run its ranks."""
    layout = _describe_ranks(settings, num_ranks)
    example_ids = ",".join(str(rank % num_gpus) for rank in range(min(num_ranks, 64)))
    ids = settings.device_ids
    if ids is None and num_ranks > num_gpus:
        raise Refusal(
            f"{layout}, and this machine has {counted(num_gpus, 'GPU')}.",
            f"Keep a host's ranks at {num_gpus} or less: add hosts with --nnodes, or join a Ray cluster. "
            f"To try the layout slowly, share GPUs with --device-ids {example_ids}.",
        )
    if ids:
        # Across hosts, a longer list was most likely meant for the ranks of all of them.
        too_many = spans_hosts(settings) and len(ids) > num_ranks
        if len(ids) < num_ranks or too_many or max(ids[:num_ranks]) >= num_gpus:
            raise Refusal(
                f"{layout}, so --device-ids needs {num_ranks} ids from 0 to {num_gpus - 1}.",
                f"For example: --device-ids {example_ids}",
            )
    if num_ranks > 1 and settings.runs_ranks_as_threads:
        raise Refusal(f"{layout}, and on GPUs each needs a process.", "Use --distributed-executor-backend mp.")


def _describe_ranks(settings: Settings, num_local_ranks: int) -> str:
    """How the flags make the number of ranks, as the start of a message."""
    sizes = settings.spelled("tensor_parallel_size")
    if settings.pipeline_parallel_size > 1:
        sizes += f", {settings.spelled('pipeline_parallel_size')}"
    text = f"{sizes} and {settings.spelled('data_parallel_size')} make {settings.ranks} ranks"
    if spans_hosts(settings):
        text += f", {num_local_ranks} of them on this host"
    return text
