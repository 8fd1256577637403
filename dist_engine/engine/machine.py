"""Fits the settings to this machine's devices."""

from dist_engine.config.engine import Device, EngineConfig, resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.executors.base import Executor
from dist_engine.executors.inline import InlineExecutor
from dist_engine.executors.multiprocess import ProcessExecutor


def count_gpus() -> int:
    import torch  # takes seconds, which a refusal of the settings alone should not wait for

    return torch.cuda.device_count()


def pick_device(settings: Settings) -> Device:
    if settings.device == "cpu":
        return "cpu"
    if count_gpus():
        return "cuda"
    if settings.device == "cuda" or settings.device_ids:
        asked = "--device cuda" if settings.device == "cuda" else "--device-ids"
        raise Refusal(f"{asked} needs a GPU, and torch sees none.", "Drop it to run on the CPU.")
    return "cpu"


def configure(settings: Settings) -> EngineConfig:
    config = resolve(settings, pick_device(settings))
    if config.device == "cuda":
        _check_gpus(config, count_gpus())
    return config


def _check_gpus(config: EngineConfig, gpus: int) -> None:
    settings, ranks = config.settings, config.dp * config.tp
    layout = (
        f"{settings.spelled('tensor_parallel_size')} and {settings.spelled('data_parallel_size')} make {ranks} ranks"
    )
    shared = ",".join(str(rank % gpus) for rank in range(min(ranks, 64)))
    if settings.device_ids is None and ranks > gpus:
        raise Refusal(
            f"{layout}, and this machine has {gpus} GPU{'s' * (gpus > 1)}.",
            f"Keep their product at {gpus} or less. To try the layout slowly, share GPUs with --device-ids {shared}.",
        )
    if len(config.device_ids) < ranks or max(config.device_ids) >= gpus:
        raise Refusal(
            f"{layout}, so --device-ids needs {ranks} ids from 0 to {gpus - 1}.", f"For example: --device-ids {shared}"
        )
    if ranks > 1 and settings.distributed_executor_backend in ("inline", "uni"):
        raise Refusal(f"{layout}, and on GPUs each needs a process.", "Use --distributed-executor-backend mp.")


def make_executor(config: EngineConfig) -> Executor:
    return ProcessExecutor() if config.settings.distributed_executor_backend == "mp" else InlineExecutor()
