"""What becomes of an attempt after each error, in the words of CUDA and torch."""

import pytest
import torch

from raytrain.runtime.worker.endings import ending_of
from raytrain.training import devices
from raytrain.training.cuda_errors import UnusableGpu

HINT = "\nCUDA kernel errors might be asynchronously reported at some other API call"


@pytest.mark.parametrize(
    ("text", "outcome", "is_step_fault"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory", False),
        ("CUDA error: out of memory", "out_of_memory", False),
        (
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "out_of_memory",
            False,
        ),
        ("CUDA error: device-side assert triggered", "failed", True),
        ("CUDA error: an illegal memory access was encountered", "failed", True),
        ("Triton Error [CUDA]: misaligned address", "failed", True),
        ("CUDA error: no kernel image is available for execution on the device", "failed", True),
        ("CUDA error: operation not permitted when stream is capturing", "failed", True),
        ("CUDA error: operation failed due to a previous error during capture", "failed", True),
        ("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`", "failed", True),
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu!", "failed", True),
        ("CUDA error: unspecified launch failure", "lost", True),
        ("CUDA error: the launch timed out and was terminated", "lost", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "lost", False),
        ("NCCL error in: ProcessGroupNCCL.cpp, unhandled system error", "lost", False),
    ],
)
def test_who_is_at_fault(text, outcome, is_step_fault):
    ending = ending_of(RuntimeError(text + HINT))
    assert (ending.outcome, ending.is_step_fault) == (outcome, is_step_fault)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12040). Please update",
            "needs driver 580 or later: update",
        ),
        (
            "CUDA error: no kernel image is available for execution on the device",
            "has no kernels for this card",
        ),
        ("Error 804: forward compatibility was attempted on non supported HW", "Error 804.*needs driver 580"),
        (
            "CUDA error: uncorrectable ECC error encountered",
            "^CUDA error: uncorrectable ECC error encountered$",
        ),
        ("CUDA error: out of memory", None),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", None),
    ],
)
def test_a_card_that_cannot_be_used_says_what_it_needs(text, advice, monkeypatch):
    def refuse(_):
        raise RuntimeError(text + HINT)

    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(UnusableGpu if advice else RuntimeError, match=advice):
        devices.claim_device(0, 1, deterministic=True)
