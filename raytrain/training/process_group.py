"""The data-parallel workers of one run. The loop is the same for one as for many."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.training import compat

T = TypeVar("T")

# The watchdog ends a hung run. A rank that waits while another compiles or saves must not give up first.
PATIENCE = timedelta(days=1)
BUCKET_BYTES = 64 * 2**20  # that one broadcast carries


def join_group(rendezvous: str, rank: int, size: int, interface: str | None) -> None:
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    distributed.init_process_group("gloo", rendezvous, timeout=PATIENCE, world_size=size, rank=rank)


def leave_group() -> None:
    """The process can then join another. The barrier keeps it from closing a connection that is in use."""
    distributed.all_reduce(torch.zeros(1))
    distributed.destroy_process_group()


class ProcessGroup:
    """A single worker."""

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def wrap(self, module: nn.Module) -> nn.Module:
        return module

    def no_sync(self, module: nn.Module) -> AbstractContextManager[None]:
        return nullcontext()

    def sum(self, values: list[float]) -> list[float]:
        return values

    def gather(self, value: T) -> list[T]:
        return [value]

    def announce(self, flags: Callable[[], list[bool]]) -> Callable[[], list[bool]]:
        """Starts to send the leader's flags to all workers. The function that it returns gives them.

        A single worker has nothing to send, so it reads them as late as it can.
        """
        return flags

    def broadcast(self, owned: list[tuple[Tensor, int]]) -> None:
        """Each tensor becomes what it is on the rank that owns it."""

    def collect(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The leader gets those of all ranks."""
        return tensors

    def any(self, flag: bool) -> bool:
        return self.sum([float(flag)])[0] > 0


class DistributedGroup(ProcessGroup):
    """Needs `join_group`. Small values go over gloo, so agreeing never waits for a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._gradients = None  # This stands for the default group, which is gloo's.
        if device.type == "cuda":
            self._gradients = distributed.new_group(backend="nccl", timeout=PATIENCE)

    def wrap(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(
            module, process_group=self._gradients, broadcast_buffers=False, gradient_as_bucket_view=True
        )

    def no_sync(self, module: nn.Module) -> AbstractContextManager[None]:
        assert isinstance(module, DistributedDataParallel)
        held: AbstractContextManager[None] = module.no_sync()
        return held

    def sum(self, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(tensor)
        return list(tensor.tolist())

    def gather(self, value: T) -> list[T]:
        gathered: list[Any] = [None] * self.size
        distributed.all_gather_object(gathered, value)
        return gathered

    def announce(self, flags: Callable[[], list[bool]]) -> Callable[[], list[bool]]:
        tensor = torch.tensor(flags(), dtype=torch.uint8)
        transfer = distributed.broadcast(tensor, 0, async_op=True)

        def receive() -> list[bool]:
            transfer.wait()
            return [bool(flag) for flag in tensor.tolist()]

        return receive

    def broadcast(self, owned: list[tuple[Tensor, int]]) -> None:
        for owner in range(self.size):
            for bucket in _buckets([tensor for tensor, rank in owned if rank == owner]):
                self._broadcast_bucket(bucket, owner)

    def _broadcast_bucket(self, bucket: list[Tensor], owner: int) -> None:
        if len(bucket) == 1:
            distributed.broadcast(bucket[0], owner, self._gradients)
            return
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        distributed.broadcast(flat, owner, self._gradients)
        if owner != self.rank:
            parts = flat.split([tensor.numel() for tensor in bucket])
            received = [part.view_as(tensor) for part, tensor in zip(parts, bucket, strict=True)]
            compat.foreach_copy_(bucket, received)

    def collect(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """One at a time, so that nothing is held twice."""
        listed = self.gather([(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()])
        if not self.is_leader:
            for tensor in tensors.values():
                distributed.send(tensor.cpu(), 0)
            return {}
        collected = dict(tensors)
        for rank in range(1, self.size):
            for name, shape, dtype in listed[rank]:
                collected[name] = torch.empty(shape, dtype=dtype)
                distributed.recv(collected[name], rank)
        return collected


def _buckets(tensors: list[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        if not buckets or size + tensor.nbytes > BUCKET_BYTES:
            buckets.append([])
            size = 0
        buckets[-1].append(tensor)
        size += tensor.nbytes
    return buckets
