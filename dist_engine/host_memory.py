"""How much memory this host can give."""

from contextlib import suppress
from pathlib import Path

import psutil


def free_host_memory() -> int:
    """What the machine has free, or the container's limit if that is lower."""
    free = psutil.virtual_memory().available
    for limit_file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # cgroup 2 and 1
        with suppress(OSError, ValueError):
            return min(free, int(Path(limit_file).read_text()))
    return free
