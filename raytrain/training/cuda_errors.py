"""What the text of an error from CUDA, or from an allocator, says about who is at fault."""

# The least driver for each major version of CUDA, on Linux.
DRIVERS = {"11": 450, "12": 525, "13": 580}

_MEMORY = ("can't allocate memory", "out of memory", "bad_alloc", "_status_alloc_failed")
_OLD_DRIVER = ("driver on your system is too old", "driver version is insufficient")
_BAD_DRIVER = (
    "found no nvidia driver",
    "forward compatibility was attempted",
    "unsupported display driver",
    "system not yet initialized",
    "cuda unknown error",
    "no cuda gpus are available",
    "invalid device ordinal",
)
_NO_KERNELS = "no kernel image is available"
_BROKEN = ("uncorrectable ecc error", "uncorrectable nvlink error", "fallen off the bus")
# These are the program's fault: the same kernels on the same data would fail again, on any machine.
_OF_THE_PROGRAM = (
    "device-side assert triggered",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "invalid configuration argument",
    "invalid argument",
    "too many resources requested",
    "when stream is capturing",
    "previous error during capture",
    "_status_not_supported",
    "_status_invalid_value",
    "unsupported toolchain",
    "deterministic implementation",
    "same device",
    _NO_KERNELS,
)
_LIBRARIES = ("cuda", "cublas", "cudnn", "triton error", "nccl")


class UnusableGpu(Exception):
    """No run can train on it until its driver, its torch or the card itself is mended."""


def _says(error: BaseException, *signs: str) -> bool:
    """Only torch's and Triton's kinds of error count, since a user's may have any words in it."""
    is_of_torch = isinstance(error, RuntimeError | AssertionError)
    if not is_of_torch and not type(error).__module__.startswith(("torch", "triton")):
        return False
    text = str(error).lower()
    return any(sign in text for sign in signs)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, *_MEMORY)


def is_from_cuda(error: BaseException) -> bool:
    """It may have spoilt the process's context for good."""
    return _says(error, "cuda error", "cuda driver error", "triton error", "cublas_status", "cudnn_status")


def is_of_the_machine(error: BaseException) -> bool:
    return _says(error, *_LIBRARIES) and not _says(error, *_OF_THE_PROGRAM)


def is_broken_card(error: BaseException) -> bool:
    return _says(error, *_BROKEN)


def is_unusable(error: BaseException) -> bool:
    """For an error from the first use of a card."""
    return _says(error, *_OLD_DRIVER, *_BAD_DRIVER, *_BROKEN, _NO_KERNELS)


def why_unusable(error: BaseException, torch_version: str, cuda_version: str | None) -> str:
    torch = f"torch {torch_version}"
    first_line = str(error).strip().partition("\n")[0]
    cause = first_line.partition(". ")[0]
    if not cuda_version:
        return f"{torch} is built without CUDA: install a CUDA build"
    if is_broken_card(error):
        return cause
    if _says(error, _NO_KERNELS):
        return (
            f"{torch} has no kernels for this card: install a build that has, such as CUDA 12.6's for a V100"
        )
    message = f"{cause}. {torch} is built for CUDA {cuda_version}"
    least_driver = DRIVERS.get(cuda_version.partition(".")[0])
    if least_driver:
        message += f", which needs driver {least_driver} or later"
    if _says(error, *_OLD_DRIVER):
        message += ": update the driver, or install a torch for an older CUDA"
    return message
