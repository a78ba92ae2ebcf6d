"""Takes hold of the granted device, and gives its memory back."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raytrain.errors import BadInput

# Runs that share a process hold this while they launch work. Tracing, graph capture and the default
# random generator all belong to the process, and the GIL would make launches take turns anyway.
LAUNCH_LOCK = threading.RLock()

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_allowances: list[int] = []


def claim_device(gpu: int | None, threads: int, deterministic: bool) -> torch.device:
    torch.set_num_threads(max(1, threads))
    # Even on the CPU, compiled code would otherwise sum embedding gradients in a racy order.
    torch.use_deterministic_algorithms(deterministic or gpu is None)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if gpu is None:
        _keep_freed_memory()
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise BadInput(
            f"this node has GPU {gpu}, but torch {torch.__version__} cannot use it: install a CUDA "
            "build that suits the driver, or set resources.gpu to 0"
        )
    device = torch.device("cuda", gpu)
    torch.cuda.set_device(device)
    return device


def _keep_freed_memory() -> None:
    """Otherwise each step's tensors go back to the kernel, and every page is faulted in anew."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _glibc.mallopt(_M_TOP_PAD, 2**26)  # as large as a thread's heap, so that an empty one is kept


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    cpu = torch.cpu.get_capabilities()
    # Without AMX, Intel's bf16 instructions multiply at half the speed of fp32.
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]))


def use_own_stream(device: torch.device) -> None:
    """For this thread from now on. The default stream cannot be captured, and overlaps with no other."""
    if device.type == "cuda" and torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
        torch.cuda.set_stream(torch.cuda.Stream(device))


@contextmanager
def memory_cap(device: torch.device, allowed_bytes: int) -> Iterator[None]:
    """Past it, this process gets the out-of-memory error and no other. Runs that share one add theirs up."""
    with LAUNCH_LOCK:
        _allowances.append(allowed_bytes)
        _apply_cap(device)
    try:
        yield
    finally:
        with LAUNCH_LOCK:
            _allowances.remove(allowed_bytes)
            _apply_cap(device)


def _apply_cap(device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(2**28, sum(_allowances)) / total), device)


def release_memory() -> None:
    with LAUNCH_LOCK:
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if _glibc:
            _glibc.malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error) for sign in signs
    )
