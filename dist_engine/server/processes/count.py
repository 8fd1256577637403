"""How many API processes a server has."""

import math
import os
from contextlib import suppress
from pathlib import Path

from dist_engine.config.server import ServerSettings
from dist_engine.config.settings import Settings

_REPLICAS_PER_PROCESS = 2  # about three fill one
_CORES_PER_PROCESS = 4  # which leaves cores for its helpers, the coordinator and the ranks
_MAX_BY_DEFAULT = 16  # the front process is full before so many are
# A container's CPU time and the period that it is for, in cgroup 2 and in cgroup 1.
_QUOTA_FILES = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


def count_api_processes(settings: Settings, http: ServerSettings) -> int:
    """--api-server-count, or its default. With 1, the front process serves the API itself."""
    if http.api_server_count:
        return http.api_server_count
    if settings.device == "cpu":  # the ranks take every core, and never outrun one process
        return 1
    wanted = math.ceil(settings.data_parallel_size / _REPLICAS_PER_PROCESS)
    return max(min(wanted, _usable_cores() // _CORES_PER_PROCESS, _MAX_BY_DEFAULT), 1)


def _usable_cores() -> int:
    """The cores that this process may run on, or its container's CPU limit if that is lower."""
    cores = len(os.sched_getaffinity(0))
    for paths in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # with no limit, cgroup 2 has the word "max" and cgroup 1 has -1
            quota, period = map(int, " ".join(Path(path).read_text() for path in paths).split())
            if quota > 0:
                return min(cores, quota // period)
    return cores
