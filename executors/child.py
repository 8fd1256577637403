"""The main program of a rank's process."""

import os
import shutil
import signal
import sys
import threading

import msgspec
import zmq

from dist_engine.executors.base import Program, run_rank
from dist_engine.executors.channels import RankAddress
from dist_engine.json_log import inherit_json_log


def _end_with_parent(folder: str | None) -> None:
    """Wait until the parent's end of standard input closes, and then kill this process group."""
    while os.read(0, 1):
        pass
    # The parent was killed outright, or it would have ended this process and tidied up itself.
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:  # the parent has gone already
        return
    address, program = msgspec.json.decode(line, type=tuple[RankAddress, Program])
    threading.Thread(target=_end_with_parent, args=(address.folder,), daemon=True).start()
    inherit_json_log()
    run_rank(zmq.Context(), address, program)


if __name__ == "__main__":
    main()
