"""What `auto` comes to on a device without a proof. No timing counts, so the answers are repeatable."""

from collections.abc import Collection

import torch

from raytrain.spec import Spec, cost
from raytrain.spec.step_plans import automatic_paths, plan_of, with_plan
from raytrain.training import devices
from raytrain.training.fast.compiling import why_compiling_cannot_work
from raytrain.types.fast_paths import Precision

# A run's arithmetic for each core, at about which the gain passes the cost of a first compile.
COMPILE_ABOVE_CORE_FLOPS = {"bf16": 1e13, "fp16": 1e13, "fp32": 3e13}
USUAL_CORE_FLOPS = 3e10  # in a second
_OTHER_OBJECTIVE = "the run has another objective than the plain loss"


def resolve_auto(spec: Spec, device: torch.device, ruled_out: Collection[str] = ()) -> Spec:
    """A copy with a whole step plan. On a GPU, `auto` takes no fast path here: that is for a proof to do."""
    spec = spec.model_copy(deep=True)
    spec.train.precision = _precision(spec, device)
    # The micro-batch is chosen last, because the precision and the fused loss decide how much fits.
    for name in automatic_paths(spec):
        is_taken = device.type == "cpu" and not why_not_automatic(name, spec, device, packed=False)
        setattr(spec.train, name, is_taken and name not in ruled_out)
    return with_plan(spec, plan_of(spec))


def _precision(spec: Spec, device: torch.device) -> Precision:
    if device.type != "cpu":
        return cost.gpu_precision(spec, devices.capability(device))
    if spec.train.precision != "auto":
        return spec.train.precision
    return "bf16" if devices.cpu_has_fast_bf16() else "fp32"


def why_impossible(name: str, spec: Spec, device: torch.device, packed: bool) -> str | None:
    """What rules a fast path out even where the spec asks for it."""
    if name == "cuda_graph" and (device.type != "cuda" or spec.resources.least_workers > 1):
        return "it is for a single worker on a GPU"
    if name == "sparse_attention":
        if device.type != "cuda" or not packed:
            return "it is for packed examples on a GPU"
        window = cost.attention_window(spec) or spec.train.seq_len
        if spec.has_dropout or window < spec.train.seq_len:
            return "it is not supported with dropout or a sliding window"
    return None


def why_not_automatic(name: str, spec: Spec, device: torch.device, packed: bool) -> str | None:
    """What keeps `auto` from a fast path, before any proof. The spec's precision must be resolved."""
    if spec.has_factories:
        return "the spec has a factory of its own"
    if name == "compile":
        return _why_not_compile(spec, device)
    if name == "fused_loss" and not spec.may_fuse_loss:
        takes_chunks = spec.distill or spec.dpo
        return "its objective always takes the logits in chunks" if takes_chunks else _OTHER_OBJECTIVE
    if name == "fused_loss" and device.type == "cpu" and spec.train.precision == "fp16":
        return "in fp16 it is for GPUs"
    return why_impossible(name, spec, device, packed)


def _why_not_compile(spec: Spec, device: torch.device) -> str | None:
    cores = spec.resources.least_workers * torch.get_num_threads()
    flops_per_core = cost.flops_per_step(spec) * (spec.planned_steps or spec.last_step) / cores
    if spec.train.time:  # Its steps must not count, or its rerun could be compiled where it was not.
        flops_per_core = spec.train.time * USUAL_CORE_FLOPS
    if device.type == "cpu" and flops_per_core <= COMPILE_ABOVE_CORE_FLOPS[spec.train.precision]:
        return "the run is too short to repay it"
    return why_compiling_cannot_work(device)
