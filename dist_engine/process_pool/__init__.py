"""Helper processes, for work whose cost a client controls.

A user's grammar or template can run for minutes, fill the memory or overflow the stack. A thread cannot be stopped,
and its crash ends every other thread. A process can be limited, and can end alone.
"""

from dist_engine.process_pool.lanes import TwoLanePool
from dist_engine.process_pool.messages import SliceEnded
from dist_engine.process_pool.pool import ProcessPool
from dist_engine.process_pool.process import TooCostly

__all__ = ["ProcessPool", "SliceEnded", "TooCostly", "TwoLanePool"]
