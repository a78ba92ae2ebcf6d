"""CUDA graphs. A whole step, or a whole pass of a validation, leaves the host one launch to make."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raytrain.training.devices import sent_to

WARM_UP_CALLS = 2  # They create the optimizer's state, and let cuBLAS and Triton choose their kernels.


def record(work: Callable[[], Tensor], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Captures the work. Returns its graph, and the tensor that each replay fills."""
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # Freeing an earlier run's graph in this thread would spoil the capture.
    try:
        # cuBLAS keeps a workspace for each stream, so graphs that run side by side must be captured apart.
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = work()
    finally:
        gc.enable()
    return graph, result


class GraphedCall:
    """A function of tensors with fixed shapes, which each call replays.

    The function must keep all that changes between calls in tensors, and never wait for the device.
    """

    def __init__(
        self, function: Callable[..., Tensor], *inputs: Tensor, beside: "GraphedCall | None" = None
    ) -> None:
        """It reuses the working memory of `beside`, so its result lasts only until either is called again."""
        self._inputs = inputs
        for _ in range(WARM_UP_CALLS):
            function(*inputs)
        pool = beside._graph.pool() if beside else None
        graph, self.result = record(lambda: function(*inputs), pool)
        self._graph: torch.cuda.CUDAGraph = graph

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The inputs are on the host."""
        for place, values in zip(self._inputs, inputs, strict=True):
            place.copy_(sent_to(place.device, values))
        self._graph.replay()
        return self.result
