"""Decides a run's `StepPlan` on its device, by the rules of `auto` and, where there is one, by a proof."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import torch

from raytrain.spec import Spec
from raytrain.spec.step_plans import automatic_paths, plan_of
from raytrain.training.auto import resolve_auto, why_impossible, why_not_automatic
from raytrain.training.fast.proof import ProofStore, prove
from raytrain.training.fast.trials import TrialInput
from raytrain.training.interfaces import Batches, Reporter
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice, StepPlan


def choose_plan(
    asked: Spec,
    batches: Batches,
    device: torch.device,
    reporter: Reporter,
    proofs: ProofStore | None,
    base_model: Callable[[], Path],
    own_obstacles: Mapping[str, str] = MappingProxyType({}),
    teacher: Path | None = None,
) -> StepPlan:
    """Reports the plan with its reasons, so that the run's later attempts keep it.

    `own_obstacles` says why the spec's own model rules some fast paths out.
    """
    spec = resolve_auto(asked, device, ruled_out=own_obstacles)
    automatic = automatic_paths(asked)
    obstacles = _obstacles(spec, automatic, device, batches.has_examples, proofs)
    for name, obstacle in own_obstacles.items():
        if name in obstacles or plan_of(spec).uses(name):
            obstacles[name] = obstacles.get(name) or obstacle
    ruled_out = [FastPath(name, False, obstacle) for name, obstacle in obstacles.items() if obstacle]
    candidates = tuple(name for name in FAST_PATHS if name in obstacles and not obstacles[name])
    plan = plan_of(spec).after(ruled_out)
    on_the_cpu = device.type == "cpu"
    if candidates and proofs:
        trial_input = TrialInput(
            spec=spec.to_json(),
            plan=plan.without(*automatic),
            batch=batches.batch(1),
            eos_id=batches.eos_id,
            packed=batches.has_examples,
            weights=base_model() if spec.model.base else None,
            teacher=teacher,
            gpu=None if on_the_cpu else device.index,
            threads=torch.get_num_threads(),
            room_bytes=proofs.room_bytes,
        )
        with reporter.timesheet.on("proving"):
            choice = prove(trial_input, candidates, proofs, reporter)
    elif on_the_cpu:
        choice = PathChoice([FastPath(name, True, "on the CPU it needs no proof") for name in candidates])
    else:
        reason = "it has no proof: `settings --proof` is off"
        choice = PathChoice([FastPath(name, False, reason) for name in candidates])
    plan = plan.after(choice.paths)
    reporter.chose(plan, replace(choice, paths=[*choice.paths, *ruled_out]))
    return plan


def _obstacles(
    spec: Spec, automatic: tuple[str, ...], device: torch.device, packed: bool, proofs: ProofStore | None
) -> dict[str, str | None]:
    """For each path that is still to be decided: why it cannot be taken, or None if it may be."""
    plan = plan_of(spec)
    obstacles = {name: why_not_automatic(name, spec, device, packed) for name in automatic}
    will_prove = "compile" in automatic or "cuda_graph" in automatic
    if will_prove and proofs and "fused_loss" in proofs.terms.automatic:
        # The service may have turned the fused loss on so that the run fits. It needs a proof all the same.
        obstacles.setdefault("fused_loss", None)
    if automatic == ("sparse_attention",) and not obstacles["sparse_attention"]:
        obstacles["sparse_attention"] = "it is proved only with another path that is auto"
    for name in plan.fast_paths:
        obstacle = why_impossible(name, spec, device, packed)
        if obstacle and name not in obstacles:
            obstacles[name] = obstacle
    if plan.uses("sparse_attention") and not plan.uses("compile"):
        obstacles["sparse_attention"] = obstacles.get("sparse_attention") or "it needs compiled code"
    return obstacles
