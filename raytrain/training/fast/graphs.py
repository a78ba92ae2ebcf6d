"""A whole optimizer step as one CUDA graph, which leaves the host one launch to make."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from raytrain.training.devices import sent_to

Update = Callable[[Tensor], Tensor]  # from a batch to the step's numbers
WARM_UP_STEPS = 2  # They create the optimizer's state, and let cuBLAS and Triton choose their kernels.


def record(work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """Captures the work. Returns a function that replays it, and the tensor that each replay fills."""
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # Freeing an earlier run's graph in this thread would spoil the capture.
    try:
        # cuBLAS keeps a workspace for each stream, so graphs that run side by side must be captured apart.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            result = work()
    finally:
        gc.enable()
    return graph.replay, result


class GraphedUpdate:
    """`update` must keep all that changes between steps in tensors, and never wait for the device."""

    def __init__(self, update: Update, batch: Tensor) -> None:
        self._batch = batch
        for _ in range(WARM_UP_STEPS):
            update(batch)
        self._replay, self._numbers = record(lambda: update(batch))

    def __call__(self, batch: Tensor) -> Tensor:
        self._batch.copy_(sent_to(self._batch.device, batch))
        self._replay()
        return self._numbers
