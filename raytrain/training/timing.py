"""Where the time goes between two records."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from raytrain.metrics import Record, rounded
from raytrain.spec import Spec, cost

# Dense bf16 with fp32 sums, in TFLOP/s. The first name that fits counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_tflops(gpu_name: str) -> int | None:
    words = f" {gpu_name.replace('-', ' ')} "
    return next((peak for name, peak in PEAK_TFLOPS.items() if f" {name} " in words), None)


class StepTimer:
    def __init__(self, spec: Spec, device: torch.device, step: int) -> None:
        self._spec, self._flops = spec, cost.flops_per_step(spec)
        has_peak = device.type == "cuda" and spec.train.precision != "fp32"
        self._peak = peak_tflops(torch.cuda.get_device_name(device)) if has_peak else None
        self.restart(step)

    def restart(self, step: int) -> None:
        self._step, self._since = step, time.perf_counter()
        self._parts = defaultdict[str, float](float)

    @contextmanager
    def timing(self, part: Literal["data", "checkpoint", "sample"]) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._parts[part] += time.perf_counter() - began

    def record(self, step: int, optimizer_seconds: float | None) -> Record:
        """Call it once the device has caught up. A graph does not tell its optimizer's time."""
        steps, spec, parts = step - self._step, self._spec, self._parts
        whole = (time.perf_counter() - self._since - parts["sample"]) / steps
        data, checkpoint = parts["data"] / steps, parts["checkpoint"] / steps
        training = whole - checkpoint
        tflops = self._flops / training / 1e12
        values = {
            "tokens_per_second": spec.tokens_per_step / training,
            "step_ms": 1000 * whole,
            "data_ms": 1000 * data,
            "compute_ms": 1000 * max(0, training - data - (optimizer_seconds or 0)),
            "optimizer_ms": optimizer_seconds and 1000 * optimizer_seconds,
            "checkpoint_ms": 1000 * checkpoint,
            "tflops": tflops,
            "mfu": self._peak and tflops / self._peak / spec.resources.workers,
            "seconds_left": None if spec.is_endless else (spec.last_step - step) * training,
        }
        return {name: rounded(value) for name, value in values.items() if value is not None}
