"""The parts of `raytrain selftest` that need torch. Each check runs in a process of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from raytrain.spec import Spec, load_spec
from raytrain.spec.families import FAMILIES
from raytrain.training import devices
from raytrain.training.auto import resolve_auto
from raytrain.training.building import build_learner
from raytrain.training.process_group import ProcessGroup

TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 2e-2}  # of the gradient's length
VOCAB = 257
Criterion = Callable[[Tensor, Tensor], Tensor]


def describe_card(gpu: int) -> str:
    """Raises `UnusableGpu` as a worker would."""
    device = devices.claim_device(gpu, 1, deterministic=False)
    left, right = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close((left.to(device) @ right.to(device)).cpu(), left @ right, atol=1e-3, rtol=1e-3)
    free, total = torch.cuda.mem_get_info(device)
    memory = f"{free / 2**30:,.1f} of {total / 2**30:,.1f} GiB free"
    return f"{torch.cuda.get_device_name(device)}, compute capability {devices.capability(device)}, {memory}"


def family_errors(gpu: int | None) -> dict[str, tuple[float, float]]:
    """For each family: a step's relative error in the gradient, and the error that is allowed."""
    device = devices.claim_device(gpu, 1, deterministic=False)
    batch = np.random.default_rng(0).integers(0, VOCAB, (4, 65))
    errors = {}
    for family in FAMILIES:
        spec = resolve_auto(_tiny_spec(family), device)
        if spec.train.loss_scale:
            spec.train.loss_scale.initial = 1024
        ours = _our_gradient(spec, device, batch)
        stock = _stock_gradient(spec, torch.from_numpy(batch))
        errors[family] = (float((ours - stock).norm() / stock.norm()), TOLERANCES[spec.train.precision])
    return errors


def _tiny_spec(family: str) -> Spec:
    model = {"family": family, "layers": 2, "hidden": 64, "heads": 4, "ffn": 128, "vocab": VOCAB}
    if "kv_heads" in FAMILIES[family].shape:
        model["kv_heads"] = 2
    values = {
        "model": model,
        "data": {"sources": ["unread"], "tokenizer": "bytes"},
        "train": {"steps": 1, "seq_len": 64, "batch_size": 4, "fused_loss": True},
        "optimizer": {"name": "adamw", "clip": 0, "betas": [0, 0]},
    }
    return load_spec(values).spec


def _our_gradient(spec: Spec, device: torch.device, batch: NDArray[Any]) -> Tensor:
    learner = build_learner(spec, VOCAB - 1, device, ProcessGroup())
    learner.step(1, batch, 0.0)
    state = learner.optimizer.state_dict()
    # With betas of 0, Adam's first moment is the gradient.
    return torch.cat([state[f"{name}/exp_avg"].flatten().cpu() for name in learner.optimizer.trained])


def _stock_gradient(spec: Spec, rows: Tensor) -> Tensor:
    """By transformers' own code, on the CPU in fp32."""
    model = build_learner(spec, VOCAB - 1, torch.device("cpu"), ProcessGroup()).model
    model.set_attn_implementation("sdpa")
    logits = model(rows[:, :-1]).logits
    functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def greedy_loss(most_tokens: int) -> Criterion:
    """Past so many tokens in a pass, it asks the allocator for more than any machine has."""

    def of_tokens(logits: Tensor, targets: Tensor) -> Tensor:
        if len(targets) > most_tokens:
            logits.new_empty(2**50)
        return functional.cross_entropy(logits, targets, reduction="none")

    return of_tokens


def asserting_loss() -> Criterion:
    """Its targets lie outside the vocabulary, which a GPU's kernel asserts on."""
    return lambda logits, targets: functional.cross_entropy(
        logits, targets + logits.shape[1], reduction="none"
    )
