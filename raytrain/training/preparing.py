"""All that comes before an attempt's first step: the plan, the learner, its checkpoint and its fast paths."""

import io
from contextlib import redirect_stdout
from functools import cache
from typing import NamedTuple

import torch

from raytrain.data.cache.shards import Ids
from raytrain.errors import LEAKS, BadInput
from raytrain.spec import Spec
from raytrain.spec.configs import config_of
from raytrain.training import compat, cuda_errors
from raytrain.training.building import build_learner
from raytrain.training.checkpoints import BestCheckpoint, load_state
from raytrain.training.devices import peak_tflops, use_own_stream
from raytrain.training.fast.compiling import why_compiling_cannot_work
from raytrain.training.fast.proof import ProofStore
from raytrain.training.interfaces import Batches, CheckpointStorage, Reporter
from raytrain.training.models.custom_code import CustomModel
from raytrain.training.objectives.causality import find_leak
from raytrain.training.plan import choose_plan
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner
from raytrain.types.fast_paths import FastPath, PathChoice
from raytrain.utils.formatting import first_words


class CaptureFailed(BadInput):
    pass


class StartingPoint(NamedTuple):
    learner: Learner
    step: int  # the steps that are done
    is_resumed: bool  # It has loaded a checkpoint, which may be that of step 0.
    best: BestCheckpoint | None
    is_stopped: bool  # The run is to end at this step.
    peak_flops: float | None  # of all its GPUs, in a second


def prepare(
    spec: Spec,
    batches: Batches,
    reporter: Reporter,
    checkpoints: CheckpointStorage,
    device: torch.device,
    process_group: ProcessGroup,
    proofs: ProofStore | None,
) -> StartingPoint:
    base_model = cache(checkpoints.base_model)  # On another node, each call would copy it.
    own_plan = None
    if process_group.is_leader:
        own_plan = choose_plan(spec, batches, device, reporter, proofs, base_model)
    plan = process_group.gather(own_plan)[0]
    assert plan
    if plan.uses("cuda_graph"):
        use_own_stream(device)

    checkpoint = checkpoints.newest()
    weights = None
    if spec.model.base:
        # LoRA's adapter goes on top of the base, and a checkpoint's weights have it merged in.
        weights = checkpoint if checkpoint and not spec.model.lora else base_model()
    learner = build_learner(
        spec, batches.eos_id, device, process_group, weights, batches.has_examples, batches.stop_ids, plan
    )
    step, best = load_state(learner, checkpoint) if checkpoint else (0, None)
    if (spec.checkpoint.start or "").endswith(f"@{step}"):
        best = None  # A fork does not have its parent's best checkpoint.

    has_steps_left = step < spec.last_step
    is_stopped = has_steps_left and process_group.any(reporter.should_stop(step))
    if has_steps_left and not is_stopped:
        batch = batches.batch(step + 1)
        if spec.model.factory:
            _refuse_leaks(spec, learner, batches, batch, reporter, process_group)
        _start_fast_paths(learner, batch, reporter, process_group)
    parameters = sum(weight.numel() for weight in learner.model.parameters())
    peak_flops = _peak_flops(learner, process_group.size)
    reporter.begin(step, spec, learner.plan, parameters, peak_flops)
    return StartingPoint(learner, step, checkpoint is not None, best, is_stopped, peak_flops)


def _refuse_leaks(
    spec: Spec,
    learner: Learner,
    batches: Batches,
    batch: Ids,
    reporter: Reporter,
    process_group: ProcessGroup,
) -> None:
    """Each worker checks its own rows, and all of them fail if one finds a leak."""

    def build() -> CustomModel:
        model = spec.model
        assert model.factory
        with redirect_stdout(io.StringIO()):  # The log has what the factory prints already.
            return CustomModel(model.family, config_of(spec, batches.eos_id), model.factory, model.options)

    if batches.has_examples and not learner.model.takes_packed_rows:
        reporter.log(
            "the model does not take position_ids and attention_mask, so each example gets a row of its own"
        )
    rows = torch.from_numpy(batch[: learner.plan.micro_batch_size]).to(learner.device)
    own_leak = find_leak(build, rows, batches.has_examples, learner.autocast, reporter.heartbeat)
    for leak in process_group.gather(own_leak):
        if leak:
            raise BadInput(f"{LEAKS}: {leak}")


def _peak_flops(learner: Learner, workers: int) -> float | None:
    if learner.device.type != "cuda" or learner.plan.precision == "fp32":
        return None
    tflops = peak_tflops(torch.cuda.get_device_name(learner.device))
    return tflops * 1e12 * workers if tflops else None


def _start_fast_paths(learner: Learner, batch: Ids, reporter: Reporter, process_group: ProcessGroup) -> None:
    if learner.plan.uses("compile"):
        reporter.doing("compiling")
        # If one worker cannot compile, none does, so that all compute the same numbers.
        with reporter.timesheet.on("compiling"):
            obstacles = [each for each in process_group.gather(_try_compiling(learner, batch)) if each]
        if obstacles:
            _go_on_uncompiled(learner, obstacles[0], reporter)
    learner.join_group(batch)
    if learner.plan.uses("cuda_graph"):
        with reporter.timesheet.on("compiling"):
            _capture(learner, batch)
    elif learner.plan.uses("compile"):
        learner.validate_compiled(batch)


def _try_compiling(learner: Learner, batch: Ids) -> str | None:
    """Returns why it could not."""
    obstacle = why_compiling_cannot_work(learner.device)
    if obstacle:
        return obstacle
    try:
        learner.compile(batch)
    except compat.compile_error() as error:
        if cuda_errors.is_out_of_memory(error) or cuda_errors.is_from_cuda(error):
            raise
        return f"torch.compile failed: {first_words(error, 300)}"
    return None


def _go_on_uncompiled(learner: Learner, obstacle: str, reporter: Reporter) -> None:
    reporter.log(f"training uncompiled, because {obstacle}")
    before = learner.plan
    learner.stay_uncompiled()
    given_up = [name for name in before.fast_paths if not learner.plan.uses(name)]
    reporter.chose(learner.plan, PathChoice([FastPath(name, False, obstacle) for name in given_up]))


def _capture(learner: Learner, batch: Ids) -> None:
    """A failed capture can leave the stream unusable, so the attempt cannot go on without the graph."""
    try:
        learner.capture(batch)
    except RuntimeError as error:
        if cuda_errors.is_out_of_memory(error):
            raise
        raise CaptureFailed(
            f"its step cannot be captured, so set train.cuda_graph to false: {first_words(error, 300)}"
        ) from error
