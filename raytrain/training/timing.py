"""Where the time goes between two records."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from raytrain.metrics import Record, rounded
from raytrain.spec import Spec, cost
from raytrain.types.fast_paths import StepPlan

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
    def __init__(self, spec: Spec, plan: StepPlan, device: torch.device, step: int) -> None:
        self._spec = spec
        self._flops = cost.flops_per_step(spec)
        has_peak = device.type == "cuda" and plan.precision != "fp32"
        self._peak_tflops = peak_tflops(torch.cuda.get_device_name(device)) if has_peak else None
        self.restart(step)

    def restart(self, step: int) -> None:
        self._step = step
        self._since = time.perf_counter()
        self._parts = defaultdict[str, float](float)

    @contextmanager
    def timing(self, part: Literal["data", "checkpoint", "sample"]) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._parts[part] += time.perf_counter() - began

    def record(self, step: int, optimizer_seconds: float | None) -> Record:
        """Call it once the device has caught up. A graph does not tell its optimizer's time."""
        spec = self._spec
        steps = step - self._step
        step_seconds = (time.perf_counter() - self._since - self._parts["sample"]) / steps
        data_seconds = self._parts["data"] / steps
        checkpoint_seconds = self._parts["checkpoint"] / steps
        training_seconds = step_seconds - checkpoint_seconds
        tflops = self._flops / training_seconds / 1e12
        values = {
            "tokens_per_second": spec.tokens_per_step / training_seconds,
            "step_ms": 1000 * step_seconds,
            "data_ms": 1000 * data_seconds,
            "compute_ms": 1000 * max(0, training_seconds - data_seconds - (optimizer_seconds or 0)),
            "checkpoint_ms": 1000 * checkpoint_seconds,
            "tflops": tflops,
        }
        if optimizer_seconds is not None:
            values["optimizer_ms"] = 1000 * optimizer_seconds
        if self._peak_tflops:
            values["mfu"] = tflops / self._peak_tflops / spec.resources.workers
        if not spec.is_endless:
            values["seconds_left"] = (spec.last_step - step) * training_seconds
        return {name: rounded(value) for name, value in values.items()}
