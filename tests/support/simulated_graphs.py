"""CUDA graphs on the CPU, so that a machine with no GPU can test how the engine captures and feeds them.

As in a real graph, a replay runs no Python of the model. It repeats the captured operations on the very tensors that
they had, with the same numbers. A kernel, a collective or an `attend` is one operation, and can read its tensors.
"""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from dist_engine.attention.backends.torch_backend import ReferenceBackend
from dist_engine.kernels.registry import Kernel
from dist_engine.parallel.groups import Group
from dist_engine.worker import cuda_graphs, sampler
from dist_engine.worker.worker import Worker


@dataclass
class Graph:
    operations: list = field(default_factory=list)
    replays: int = 0

    def replay(self):
        self.replays += 1
        for operation, outputs in self.operations:
            for output, new in zip(tree_leaves(outputs), tree_leaves(operation()), strict=True):
                if isinstance(output, torch.Tensor) and not output.is_set_to(new):
                    output.copy_(new)


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.graphs = [Graph()]

    def record(self, operation):
        self.graphs[-1].operations.append((operation, outputs := operation()))
        return outputs

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the host cannot read during a capture"
        return self.record(partial(function, *args, **kwargs or {}))


def _as_one_operation(function):
    def call(*args, **kwargs):
        if not isinstance(capture := _get_current_dispatch_mode(), _Capture):
            return function(*args, **kwargs)
        with _disable_current_modes():
            return capture.record(partial(function, *args, **kwargs))

    return call


@cache
def _create_all_operators():
    """torch creates an operator's Python object on first use, with no lock, and its dispatcher borrows the pointer.

    If two ranks' threads both create one, the second replaces the first, and the next capture of it segfaults.
    """
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            getattr(getattr(torch.ops.aten, name), overload or "default")


def simulate_graphs(monkeypatch):
    """Inline engines then warm up, capture and prove as on a GPU. Returns the list of all their graphs."""
    _create_all_operators()
    graphs, plan, attend, profile = [], ReferenceBackend.plan, ReferenceBackend.attend, Worker.profile

    class Pool(cuda_graphs.GraphPool):
        def __init__(self):
            pass

        def capture_piecewise(self, work):
            with _Capture() as self._capture:
                result = work()
            graphs.extend(self._capture.graphs)
            return self._capture.graphs, result

        def cut(self):
            self._capture.graphs.append(Graph())

    def attend_to_what_the_tensors_say(self, q, cache, planned, **options):
        if (batch := planned.batch).static:
            key_starts = None if batch.key_starts is None else batch.key_starts.numpy()
            planned = plan(self, replace(batch, host_kv_lens=batch.kv_lens.numpy(), host_key_starts=key_starts))
        return attend(self, q, cache, planned, **options)

    def refresh(self, planned, batch, **options):
        object.__setattr__(planned, "batch", replace(planned.batch, shared_keys=batch.shared_keys))

    def warm_up(worker):
        with patch.object(worker, "_device", Mock(is_gpu=True, end_profile=lambda: (0, 0), time=lambda work: 1.0)):
            worker.warm_up.launch_every_kernel()
            profile(worker)

    for name in ("all_reduce", "all_gather", "all_to_all", "reduce_scatter"):
        monkeypatch.setattr(Group, name, _as_one_operation(getattr(Group, name)))
    monkeypatch.setattr(Worker, "profile", warm_up)
    monkeypatch.setattr(cuda_graphs, "GraphPool", Pool)
    monkeypatch.setattr(sampler, "_to_host", torch.clone)  # the next replay overwrites a graph's outputs
    monkeypatch.setattr(Kernel, "__call__", _as_one_operation(Kernel.__call__))
    monkeypatch.setattr(ReferenceBackend, "attend", _as_one_operation(attend_to_what_the_tensors_say))
    monkeypatch.setattr(ReferenceBackend, "refresh", refresh)
    monkeypatch.setattr(Worker, "capture_graphs", lambda self, announce: self.warm_up.capture_graphs(announce))
    return graphs
