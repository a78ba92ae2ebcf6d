"""Resolves each `auto` that depends on the device. None uses a timing, so each is repeatable."""

import torch

from raytrain.spec import Spec, cost
from raytrain.spec.schema import LossScale
from raytrain.training import devices
from raytrain.training.fast.compiling import why_compiling_cannot_work
from raytrain.types.fast_paths import FAST_PATHS

# About where the gain passes the cost of a first compile.
COMPILE_ABOVE_CORE_FLOPS = {"bf16": 1e13, "fp16": 1e13, "fp32": 3e13}


def resolve_auto(spec: Spec, device: torch.device) -> Spec:
    """On a GPU it takes no fast path: that is for a proof to do."""
    spec = spec.model_copy(deep=True)
    train, on_cpu = spec.train, device.type == "cpu"
    if not on_cpu:
        train.precision = cost.gpu_precision(spec, devices.capability(device))
    elif train.precision == "auto":
        train.precision = "bf16" if devices.cpu_has_fast_bf16() else "fp32"
    if train.precision == "fp16":
        train.loss_scale = train.loss_scale or LossScale()
    for name in FAST_PATHS:
        if getattr(train, name) == "auto":
            setattr(train, name, on_cpu and not why_not(name, spec, device, packed=False))
    if train.micro_batch_size == "auto":
        train.micro_batch_size = cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES)
    return spec


def why_impossible(name: str, spec: Spec, device: torch.device, packed: bool) -> str | None:
    """What rules a fast path out even where the spec asks for it."""
    if name == "cuda_graph" and (device.type != "cuda" or spec.resources.workers > 1):
        return "it is for a single worker on a GPU"
    if name == "sparse_attention":
        if device.type != "cuda" or not packed:
            return "it is for packed examples on a GPU"
        if spec.has_dropout or (cost.attention_window(spec) or spec.train.seq_len) < spec.train.seq_len:
            return "it has neither dropout nor a sliding window"
    return None


def why_not(name: str, spec: Spec, device: torch.device, packed: bool) -> str | None:
    """What keeps `auto` from a fast path, before any proof."""
    if spec.factories:
        return "the spec has code of its own"
    if impossible := why_impossible(name, spec, device, packed):
        return impossible
    if name == "fused_loss" and device.type == "cpu" and spec.train.precision == "fp16":
        return "in fp16 it is for GPUs"
    if name != "compile":
        return None
    cores = spec.resources.workers * torch.get_num_threads()
    work = cost.flops_per_step(spec) * (spec.train.steps or spec.last_step) / cores
    if device.type == "cpu" and work <= COMPILE_ABOVE_CORE_FLOPS[spec.train.precision]:
        return "the run is too short to repay it"
    return why_compiling_cannot_work(device)
