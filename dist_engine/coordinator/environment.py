"""The environment variables that a rank's process starts with, unless the user has set them."""

import os

from dist_engine.config.engine import EngineConfig


def rank_environment(config: EngineConfig, rank: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = max(cores // (config.dp * config.tp), 1)
    if config.device == "cpu":
        return {"OMP_NUM_THREADS": str(threads)}
    environment = {"OMP_NUM_THREADS": str(min(threads, 8)), "NCCL_SOCKET_IFNAME": "lo"}
    if len(set(config.device_ids)) < len(config.device_ids):
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        environment |= {"NCCL_HOSTID": f"dist-engine-{rank}", "NCCL_IB_DISABLE": "1"}
    return environment
