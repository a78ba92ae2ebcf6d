"""All that comes before an attempt's first step: the plan, the learner, its checkpoint and its fast paths."""

from functools import cache
from typing import NamedTuple

import torch

from raytrain.data.cache.shards import Ids
from raytrain.errors import BadInput
from raytrain.spec import Spec
from raytrain.training import compat, cuda_errors
from raytrain.training.building import build_learner
from raytrain.training.checkpoints import BestCheckpoint, load_state, saved_clock
from raytrain.training.course import Course, TimedCourse
from raytrain.training.devices import peak_tflops, use_own_stream
from raytrain.training.fast.compiling import why_compiling_cannot_work
from raytrain.training.fast.proof import ProofStore
from raytrain.training.inspection import Inspection, inspect_own_model
from raytrain.training.interfaces import Batches, CheckpointStorage, Reporter
from raytrain.training.plan import choose_plan
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner
from raytrain.types.fast_paths import FastPath, PathChoice
from raytrain.utils.formatting import first_words


class CaptureFailed(BadInput):
    pass


class StartingPoint(NamedTuple):
    learner: Learner
    course: Course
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
    teacher = checkpoints.teacher() if spec.distill else None
    inspection = Inspection()
    if spec.model.is_own:
        reporter.doing("checking the model")
        base = base_model() if spec.model.base else None
        inspection = inspect_own_model(spec, batches, device, reporter, process_group, base)
    own_plan = None
    if process_group.is_leader:
        own_plan = choose_plan(
            spec, batches, device, reporter, proofs, base_model, inspection.obstacles, teacher
        )
    plan = process_group.gather(own_plan)[0]
    assert plan
    if plan.uses("cuda_graph"):
        use_own_stream(device)

    checkpoint = checkpoints.newest()
    weights = None
    if spec.model.base:
        weights = checkpoint if checkpoint and not spec.always_needs_its_base else base_model()
    learner = build_learner(
        spec,
        batches.eos_id,
        device,
        process_group,
        weights,
        batches.has_examples,
        batches.stop_ids,
        plan,
        teacher,
    )
    if inspection.unpacks:
        learner.model.takes_packed_rows = False
    step, best = load_state(learner, checkpoint) if checkpoint else (0, None)
    if (spec.checkpoint.start or "").endswith(f"@{step}"):
        best = None  # A fork does not have its parent's best checkpoint.

    course = Course(spec)
    if spec.train.time:
        clock = saved_clock(checkpoint) if checkpoint else None
        course = TimedCourse(spec, step, clock, reporter, process_group, device)

    has_steps_left = step < course.last_step
    is_stopped = has_steps_left and process_group.any(reporter.should_stop(step))
    if has_steps_left and not is_stopped:
        _start_fast_paths(learner, batches.batch(step + 1), reporter, process_group)
    parameters = sum(weight.numel() for weight in learner.model.parameters())
    peak_flops = _peak_flops(learner, process_group.size)
    reporter.begin(step, spec, learner.plan, parameters, peak_flops)
    return StartingPoint(learner, course, step, checkpoint is not None, best, is_stopped, peak_flops)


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
