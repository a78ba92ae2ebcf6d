"""Resolves each `auto` that depends on the device. No choice uses a timing, so each is repeatable."""

import torch

from raytrain.spec import Spec, cost
from raytrain.training.devices import has_fast_bf16

# About where the gain passes the cost of a first compile.
COMPILE_ABOVE_CORE_FLOPS = {"bf16": 1e13, "fp16": 1e13, "fp32": 3e13}


def resolve_auto(spec: Spec, device: torch.device) -> Spec:
    """On a GPU, `auto` takes no fast path, because none has run on one yet."""
    spec = spec.model_copy(deep=True)
    train, on_cpu = spec.train, device.type == "cpu"
    if train.precision == "auto":
        train.precision = "bf16" if has_fast_bf16(device) else "fp32"
    if spec.factories:  # nobody knows whether the fast paths suit it
        train.fused_loss, train.compile = train.fused_loss is True, train.compile is True
    if train.fused_loss == "auto":
        train.fused_loss = on_cpu and train.precision != "fp16"  # the loss scale does not reach inside it
    if train.micro_batch_size == "auto":
        train.micro_batch_size = cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES)
    if train.compile == "auto":
        cores = spec.resources.workers * torch.get_num_threads()
        work = cost.flops_per_step(spec) * (train.steps or spec.last_step) / cores
        train.compile = on_cpu and work > COMPILE_ABOVE_CORE_FLOPS[train.precision]
    if train.cuda_graph == "auto":
        train.cuda_graph = False
    return spec
