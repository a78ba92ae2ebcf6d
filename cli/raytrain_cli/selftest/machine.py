"""The checks that need no service: the driver, each card, and each family's step."""

import pkgutil
import platform
from importlib.metadata import version
from multiprocessing import get_context
from typing import Any

import pynvml

from raytrain import __version__
from raytrain.runtime.cluster.gpus import read_gpus
from raytrain_cli.selftest.report import Skipped, require

ANSWER_SECONDS = 180
NO_GPU = "it needs a GPU"


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "ray")}
    return {
        "raytrain": __version__,
        "python": platform.python_version(),
        **libraries,
        "system": platform.platform(),
    }


def _call(name: str, gpu: int | None) -> Any:
    return pkgutil.resolve_name(f"raytrain.training.selftest:{name}")(gpu)


def _with_torch(name: str, gpu: int | None) -> Any:
    """In another process, so that this one holds no GPU and outlives a crash."""
    with get_context("spawn").Pool(1) as pool:
        answer = pool.apply_async(_call, (name, gpu))
        answer.wait(ANSWER_SECONDS)
        require(answer.ready(), f"torch crashed or hung: no answer for {ANSWER_SECONDS} s")
        return answer.get()


def count_cards() -> int:
    return len(read_gpus(1))


def driver() -> str:
    readings = read_gpus(1)
    if not readings:
        raise Skipped("no NVIDIA driver is loaded, or it shows no GPU")
    troubles = [each for each in readings if isinstance(each, str)]
    require(not troubles, "; ".join(troubles))
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return f"{pynvml.nvmlSystemGetDriverVersion()}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}"


def card(index: int | None) -> str:
    if index is None:
        raise Skipped(NO_GPU)
    return str(_with_torch("describe_card", index))


def families(gpu: int | None) -> str:
    errors: dict[str, tuple[float, float]] = _with_torch("family_errors", gpu)
    wrong = [f"{name} by {error:.1e}" for name, (error, allowed) in errors.items() if not error <= allowed]
    require(not wrong, f"gradients differ from transformers' on the CPU: {', '.join(wrong)}")
    worst = max(error for error, _ in errors.values())
    return (
        f"the gradients of {len(errors)} families are within {worst:.1e} of transformers' on the CPU in fp32"
    )
