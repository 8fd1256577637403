"""The main program of a rank's process."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import zmq

from dist_engine.executors.base import run_rank


def _end_with_parent(folder: str) -> None:
    while os.read(0, 1):
        pass
    # The parent was killed outright, or it would have ended this process and tidied up itself.
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(folder: str, rank: str, entry: str) -> None:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    run_rank(zmq.Context(), folder, int(rank), entry, Path(folder, f"{rank}.payload").read_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
