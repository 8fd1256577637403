"""The main program of an API process. Its arguments are its index, its socket's descriptor and its parent's id."""

import signal
import socket
import sys

import uvloop

from dist_engine.child_process import end_with_parent
from dist_engine.replica.collector import import_without_gc


def main() -> None:
    index, descriptor, parent_pid = map(int, sys.argv[1:])
    end_with_parent(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    program = import_without_gc("dist_engine.server.processes.program")
    uvloop.run(program.main(index, socket.socket(fileno=descriptor)))


if __name__ == "__main__":
    main()
