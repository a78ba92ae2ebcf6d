"""Takes hold of the granted device, and gives its memory back."""

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from raytrain.training import compat, cuda_errors
from raytrain.training.cuda_errors import UnusableGpu

# Runs may share a process. A step holds this lock while it launches its work, because the default random
# generator belongs to the process.
STEP_LOCK = threading.RLock()
# Validation, samples and scores hold this one instead, so that they keep no neighbour from its steps.
INFERENCE_LOCK = threading.RLock()

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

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

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_allowances: list[int] = []  # the GPU memory of each run in this process


@contextmanager
def exclusively() -> Iterator[None]:
    """No other run launches anything meanwhile. Tracing and graph capture change the whole process."""
    with INFERENCE_LOCK, STEP_LOCK:
        yield


class Marker:
    """A point in the work that this thread has queued on a device. The CPU is always past it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._made_at = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            # With `blocking`, a thread that waits sleeps instead of taking a core.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            with torch.cuda.device(self._device):  # Another thread would make a context on the first GPU.
                self._event.synchronize()

    def seconds_since(self, earlier: "Marker") -> float:
        """By the device's own clock. It waits until the device is past this marker."""
        if self._event is None:
            return self._made_at - earlier._made_at
        self.wait()
        return float(earlier._event.elapsed_time(self._event)) / 1000


def claim_device(gpu: int | None, threads: int, deterministic: bool) -> torch.device:
    torch.set_num_threads(max(1, threads))
    compat.limit_compile_workers(max(1, threads))
    # Even on the CPU, compiled code would otherwise sum embedding gradients in a racy order.
    torch.use_deterministic_algorithms(deterministic or gpu is None)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if gpu is None:
        _keep_freed_memory()
        return torch.device("cpu")
    device = torch.device("cuda", gpu)
    try:
        torch.cuda.set_device(device)
        # torch counts cards through NVML, so only a kernel shows that it can use one.
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError, AttributeError) as error:
        if torch.version.cuda and not cuda_errors.is_unusable(error):
            raise
        raise UnusableGpu(cuda_errors.why_unusable(error, torch.__version__, torch.version.cuda)) from error
    return device


def _keep_freed_memory() -> None:
    """Otherwise each step's tensors go back to the kernel, and every page is faulted in anew."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _glibc.mallopt(_M_TOP_PAD, 2**26)  # as large as a thread's heap, so that an empty one is kept


def cpu_has_fast_bf16() -> bool:
    cpu = torch.cpu.get_capabilities()
    # Without AMX, Intel's bf16 instructions multiply at half the speed of fp32.
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]))


def processor_name() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def capability(device: torch.device) -> float:
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


def peak_tflops(gpu_name: str) -> int | None:
    words = f" {gpu_name.replace('-', ' ')} "
    return next((peak for name, peak in PEAK_TFLOPS.items() if f" {name} " in words), None)


def autocast_of(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    is_mixed = precision != "fp32"
    dtype = DTYPES[precision] if is_mixed else None
    # Casts that were cached before a capture would be stale in every replay.
    return torch.autocast(device.type, dtype, enabled=is_mixed, cache_enabled=False)


@contextmanager
def tf32(is_on: bool) -> Iterator[None]:
    """For fp32 matrix products. It is the process's setting, so hold `STEP_LOCK`."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if is_on else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """From pinned memory the copy only joins the queue, so the host runs steps ahead of the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def use_own_stream(device: torch.device) -> None:
    """For this thread from now on. The default stream cannot be captured, and overlaps with no other."""
    if device.type == "cuda" and torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
        torch.cuda.set_stream(torch.cuda.Stream(device))


@contextmanager
def memory_cap(device: torch.device, allowed_bytes: int) -> Iterator[None]:
    """A run that passes its cap runs out of memory itself, and spares its neighbours on the GPU.

    torch has one cap for a process, so runs that share one add theirs up.
    """
    with exclusively():
        _allowances.append(allowed_bytes)
        _apply_cap(device)
    try:
        yield
    finally:
        with exclusively():
            _allowances.remove(allowed_bytes)
            _apply_cap(device)


def _apply_cap(device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        allowed = max(2**28, sum(_allowances))
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), device)


def forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_gpu_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0


def release_memory() -> None:
    with exclusively():
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if _glibc:
            _glibc.malloc_trim(0)
