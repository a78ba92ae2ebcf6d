"""torch.compile, one part at a time. A model's blocks are alike, so they share one piece of code."""

import hashlib
import os
import shutil
import sysconfig
from collections.abc import Callable, Hashable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raytrain.training import compat
from raytrain.training.compat import GradientCheckpointingLayer
from raytrain.training.models.custom_code import CustomModel
from raytrain.training.objectives.fused_loss import ChunkLoss

MAX_SHAPES = 8  # that a process keeps compiled code for
_shapes: set[Hashable] = set()


def why_compiling_cannot_work(device: torch.device) -> str | None:
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        return "no C++ compiler was found (install g++)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers were not found (install python3-dev)"
    if device.type == "cuda" and not find_spec("triton"):
        return "Triton is not installed"
    return None


def warm_up_once(shape: Hashable, warmup_pass: Callable[[], None]) -> None:
    """A shape whose code is kept needs no warm-up pass, which would take as long as a step."""
    if shape in _shapes:
        return
    compat.lift_recompile_limit()
    if len(_shapes) >= MAX_SHAPES:
        torch.compiler.reset()
        _shapes.clear()
    warmup_pass()
    _shapes.add(shape)


def keep_code_by_processor() -> None:
    """torch's cache ignores the processor, and loops that were made for AVX-512 give garbage with AVX2."""
    processor = (sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability())
    name = f"cpu-{hashlib.sha256(repr(processor).encode()).hexdigest()[:12]}"
    folder = Path(compat.compile_cache_folder())
    if folder.name != name:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / name)


def compile_parts(root: nn.Module) -> None:
    keep_code_by_processor()
    for part in _parts(root):
        part.forward = _compiled_for_training(part)


def undo(root: nn.Module) -> None:
    for part in _parts(root):
        vars(part).pop("forward", None)


def _parts(root: nn.Module) -> list[nn.Module]:
    """A model's blocks and the fused loss. A model from a factory, or without blocks, is one part."""
    blocks = [part for part in root.modules() if isinstance(part, GradientCheckpointingLayer)]
    whole = [
        part.inner
        for part in root.modules()
        if isinstance(part, CustomModel) and (part.has_a_factory or not blocks)
    ]
    return [*(whole or blocks), *(part for part in root.modules() if isinstance(part, ChunkLoss))]


def _compiled_for_training(part: nn.Module) -> Callable[..., Any]:
    """Samples and scores stay uncompiled, since each of their passes has a shape of its own."""
    plain = part.forward
    compiled = torch.compile(plain, dynamic=False)

    def forward(*arguments: Any, **named: Any) -> Any:
        return compiled(*arguments, **named) if part.training else plain(*arguments, **named)

    return forward
