"""Readies a process to train, be it a warm worker or a rank that Ray Train has started."""

import gc
import importlib
import os
import pkgutil

from raytrain.control.assignments import Assignment, Ending
from raytrain.runtime.service.environment import drop_secrets, node_folder, restore_user_home
from raytrain.types.runs import Slot


def prepare_for_torch() -> None:
    restore_user_home()
    drop_secrets()
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # This is NVML's order, which the scheduler goes by.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic kernels need it.
    # torch's own place for compiled code is under /tmp, and would not outlive a reboot.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(node_folder() / "compiled"))


def load_torch() -> None:
    """What the imports create is there to stay. Collecting garbage among it would slow each run's end."""
    gc.disable()
    try:
        importlib.import_module("raytrain.runtime.worker.rank")
        importlib.import_module("transformers.models.llama.modeling_llama")
        gc.freeze()
    finally:
        gc.enable()


def run_part(assignment: Assignment, slot: Slot, rank: int) -> Ending:
    """One worker's part of an attempt, as the job's kind does it."""
    runner = pkgutil.resolve_name(assignment.launch.runner)
    ending: Ending = runner(assignment, slot, rank)
    return ending
