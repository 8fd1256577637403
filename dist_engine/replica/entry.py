"""What an executor runs for each rank: the rank's life, and the report of any error that ends it."""

import traceback
from contextlib import ExitStack
from importlib import import_module
from typing import NoReturn

import zmq

from dist_engine.errors import Refusal
from dist_engine.executors.channels import RankSockets
from dist_engine.protocol import Failed
from dist_engine.replica.collector import import_without_gc, owns_process
from dist_engine.replica.link import Link


def check(sockets: RankSockets, payload: bytes) -> NoReturn:
    main(sockets, payload, module="check")


def main(sockets: RankSockets, payload: bytes, module: str = "rank") -> NoReturn:
    """Run the `main` of one of this package's modules, and report any error that ends it."""
    link = Link(sockets)
    with ExitStack() as cleanup:
        try:
            # Imported here, so that a torch that cannot be imported is reported too.
            name = f"dist_engine.replica.{module}"
            imported = import_without_gc(name) if owns_process() else import_module(name)
            imported.main(link, payload, cleanup)
        except zmq.ContextTerminated:
            raise
        except Refusal as refusal:
            link.send(Failed(str(refusal), refusal=True))
        except Exception:
            link.send(Failed(traceback.format_exc(), refusal=False))
    # Wait to be ended: an exit could overtake the message that explains it.
    while True:
        link.receive()
