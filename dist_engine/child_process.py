"""What the engine's child processes share: their parent's modules, and its end."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def python_path() -> dict[str, str]:
    """Return the environment variable under which a child imports the same modules as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def end_with_parent(parent_pid: int) -> None:
    """Have the kernel send SIGKILL when the parent ends, which works even while stopped or in native code."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # it has ended already
        sys.exit()
