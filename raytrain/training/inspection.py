"""Tries a spare copy of a spec's own model, to refuse a faulty one and to learn which fast paths suit it."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raytrain import custom_metrics
from raytrain.errors import LEAKS, BadInput
from raytrain.spec import Spec
from raytrain.spec.step_plans import plan_of
from raytrain.training import cuda_errors
from raytrain.training.auto import resolve_auto
from raytrain.training.building import build_own_model
from raytrain.training.devices import autocast_of
from raytrain.training.interfaces import Batches, Reporter
from raytrain.training.models.custom_code import CustomModel, import_functions
from raytrain.training.models.patching import libraries_restored
from raytrain.training.objectives.causality import MAX_ROWS, find_leak, leaving_no_trace
from raytrain.training.objectives.next_token import inputs_of
from raytrain.training.process_group import ProcessGroup
from raytrain.types.fast_paths import FAST_PATHS
from raytrain.utils.formatting import some_of

MAX_PASSES = 8  # in which each weight must be used once. An expert is not used in every pass.


@dataclass(frozen=True)
class Inspection:
    unpacks: bool = False  # Each example needs a row of its own.
    obstacles: dict[str, str] = field(default_factory=dict)  # by the fast path that each rules out


def inspect_own_model(
    spec: Spec,
    batches: Batches,
    device: torch.device,
    reporter: Reporter,
    process_group: ProcessGroup,
    weights: Path | None,
) -> Inspection:
    """Each worker checks its own rows, and all of them fail if one finds a fault."""
    plan = plan_of(resolve_auto(spec, device))
    autocast = partial(autocast_of, plan.precision, device)
    rows = torch.from_numpy(batches.batch(1)[: min(MAX_ROWS, plan.micro_batch_size)]).to(device)
    import_functions(spec)
    with leaving_no_trace(device), libraries_restored(spec.model.family):
        with _printing_only_on_failure():
            model = build_own_model(spec, batches.eos_id, weights).to(device)
        leak = partial(find_leak, model, rows, batches.has_examples, autocast, reporter.heartbeat)
        if batches.has_examples and model.takes_packed_rows and model.may_be_unpacked:
            model.takes_packed_rows = not process_group.any(_fails(leak))
            is_checked = model.takes_packed_rows
        else:
            is_checked = False
        for found in process_group.gather(None if is_checked else leak()):
            if found:
                raise BadInput(f"{LEAKS}: {found}")
        unpacks = batches.has_examples and not model.takes_packed_rows
        if unpacks:
            reporter.log("the model cannot keep packed examples apart, so each gets a row of its own")
        if spec.model.has_a_factory and not spec.model.patch:
            return Inspection(unpacks)
        if spec.model.patch and model.is_stock:
            reporter.log("note: the patch has left the architecture as it was")
        with autocast():
            obstacles = _obstacles(model, rows, unpacks)
            _refuse_unused_weights(model, rows, reporter.heartbeat)
        return Inspection(unpacks, obstacles)


@contextmanager
def _printing_only_on_failure() -> Iterator[None]:
    """Otherwise the run's own model is built next, and prints the same."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    except Exception:
        print(printed.getvalue(), end="")
        raise


def _fails(leak: Callable[[], str | None]) -> bool:
    """An error that has nothing to do with packing comes again without it."""
    try:
        return leak() is not None
    except Exception as error:
        if cuda_errors.is_out_of_memory(error) or cuda_errors.is_from_cuda(error):
            raise
        return True


def _obstacles(model: CustomModel, rows: Tensor, unpacks: bool) -> dict[str, str]:
    obstacles = {}
    if not model.has_a_stock_head:
        obstacles["fused_loss"] = "the patch changes the output layer, or what follows it"
    custom_metrics.take()
    before = _python_numbers(model)
    with torch.no_grad():
        model.train()(**inputs_of(rows, packed=False))
    if custom_metrics.take():
        obstacles["cuda_graph"] = "the model logs metrics, which a graph would not"
    changed = [name for name, number in _python_numbers(model).items() if before.get(name, number) != number]
    if changed:
        reason = f"{changed[0]} is a Python number that changes with each pass; a buffer would do"
        obstacles |= dict.fromkeys(("compile", "sparse_attention", "cuda_graph"), reason)
    if unpacks:
        obstacles |= dict.fromkeys(FAST_PATHS, "its examples take rows of varying shapes")
    return obstacles


def _python_numbers(model: CustomModel) -> dict[str, float]:
    return {
        f"{name}.{key}".lstrip("."): value
        for name, module in model.inner.named_modules()
        for key, value in vars(module).items()
        if type(value) in (int, float)
    }


def _refuse_unused_weights(model: CustomModel, rows: Tensor, heartbeat: Callable[[], None]) -> None:
    """They would be counted, saved and never trained, and data parallelism would fail on them."""
    unused = {name: weight for name, weight in model.inner.named_parameters() if weight.requires_grad}
    if not unused:
        raise BadInput("the patch leaves no weight to train")
    for _ in range(MAX_PASSES):
        heartbeat()
        ids = torch.randint_like(rows, model.config.vocab_size)
        outputs = vars(model(**inputs_of(ids, packed=False)))
        reached = _weights_behind([each for each in outputs.values() if isinstance(each, Tensor)])
        unused = {name: weight for name, weight in unused.items() if id(weight) not in reached}
        if not unused:
            return
        _add_noise(model)  # A router that starts at zero would always choose its first expert.
    raise BadInput(
        f"the patch leaves weights unused: {some_of(list(unused))}. "
        "Delete them, or freeze them with requires_grad_(False)"
    )


def _weights_behind(outputs: list[Tensor]) -> set[int]:
    """The ids of those that a backward pass would reach."""
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@torch.no_grad()
def _add_noise(model: nn.Module) -> None:
    for weight in model.parameters():
        if weight.ndim == 2 and weight.is_floating_point():
            weight.add_(torch.randn_like(weight) * weight.shape[1] ** -0.5)
