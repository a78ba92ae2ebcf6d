"""Takes hold of the granted device, and settles each `auto` that depends on it."""

import gc
import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from raytrain.errors import BadInput
from raytrain.spec import Spec, cost

# Compiling takes about a minute and saves about a third of each step, so it pays after a few
# minutes of training. The choice uses no timing, so the same spec always makes the same one.
COMPILE_ABOVE_CORE_FLOPS = 1e13
COMPILE_ABOVE_GPU_FLOPS = 1e16
COMPILE_ABOVE_GPU_STEPS = 10_000  # a small model's steps are bound by launches, not arithmetic


def claim_device(gpu: int | None, gpu_bytes: int, threads: int, deterministic: bool) -> torch.device:
    torch.set_num_threads(max(1, threads))
    # Even on the CPU, compiled code would otherwise sum embedding gradients in a racy order.
    torch.use_deterministic_algorithms(deterministic or gpu is None)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if gpu is None:
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise BadInput(
            f"this node has GPU {gpu}, but torch {torch.__version__} cannot use it: install a CUDA "
            "build that suits the driver, or set resources.gpu to 0"
        )
    device = torch.device("cuda", gpu)
    torch.cuda.set_device(device)
    total = torch.cuda.get_device_properties(device).total_memory
    # Past this cap the run itself gets the out-of-memory error, not a neighbour.
    torch.cuda.set_per_process_memory_fraction(
        min(1.0, max(2**28, gpu_bytes - cost.CUDA_CONTEXT_BYTES) / total), device
    )
    return device


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error) for sign in signs
    )


def settle(spec: Spec, device: torch.device) -> Spec:
    spec = spec.model_copy(deep=True)
    train = spec.train
    if train.precision == "auto":
        train.precision = "bf16" if _has_fast_bf16(device) else "fp32"
    if train.micro_batch_size == "auto":
        train.micro_batch_size = cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES)
    if train.compile == "auto":
        flops = cost.flops_per_step(spec) * train.steps / spec.resources.workers
        if device.type == "cuda":
            train.compile = flops > COMPILE_ABOVE_GPU_FLOPS or train.steps > COMPILE_ABOVE_GPU_STEPS
        else:
            train.compile = flops / torch.get_num_threads() > COMPILE_ABOVE_CORE_FLOPS
    return spec


def why_compiling_cannot_work(device: torch.device) -> str | None:
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        return "no C++ compiler was found (install g++)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers were not found (install python3-dev)"
    if device.type == "cuda" and not find_spec("triton"):
        return "Triton is not installed"
    return None


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
