"""Counts the bytes that tensors hold, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors which this thread makes have held at once."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view and not function._schema.is_mutable:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    self._live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result
