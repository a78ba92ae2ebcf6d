"""Stands in for a CUDA graph on the CPU: the same operations, on the same memory, with no Python between."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITS_FOR_THE_DEVICE = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select")


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        assert operation.overloadpacket.__name__ not in WAITS_FOR_THE_DEVICE, f"{operation} in a capture"
        result = operation(*arguments, **(named or {}))
        if not operation.is_view:
            self.calls.append((operation, arguments, named or {}, result))
        return result


def record(work, pool=None):
    with _Recording() as recording:
        result = work()

    @torch.no_grad()
    def replay():
        for operation, arguments, named, kept in recording.calls:
            for old, new in zip(tree_leaves(kept), tree_leaves(operation(*arguments, **named)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)

    return SimpleNamespace(replay=replay, pool=lambda: None), result
