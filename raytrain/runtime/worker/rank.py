"""One process's part of a training attempt: joins the training loop to the service."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil

from raytrain.control.assignments import Assignment, Ending, Part
from raytrain.control.upkeep import health
from raytrain.data.loading.loader import DataLoader
from raytrain.data.loading.plans import DataPlan
from raytrain.data.loading.supply import CacheAccess, CopyingSupply, InPlaceSupply
from raytrain.errors import RaytrainError
from raytrain.metrics import Record
from raytrain.runtime import actors
from raytrain.runtime.recorder import Recorder, connect_to_recorder
from raytrain.runtime.service.environment import node_folder
from raytrain.runtime.worker.checkpointing import CopiedCheckpoints, InPlaceCheckpoints
from raytrain.runtime.worker.crashes import leave_a_trace
from raytrain.runtime.worker.custom_code import printing_to
from raytrain.runtime.worker.endings import ending_after
from raytrain.runtime.worker.introduction import introduction
from raytrain.runtime.worker.meter import Meter
from raytrain.runtime.worker.proofs import AttemptProofs, room_bytes_of
from raytrain.runtime.worker.reporting import FollowerReporter, LeaderReporter, NeedsOwnProcess, RankReporter
from raytrain.runtime.worker.scoring import OwnScores
from raytrain.spec import cost, parse_spec
from raytrain.spec.step_plans import plan_of
from raytrain.store.attempts import StaleAttempt
from raytrain.training import cuda_errors, devices
from raytrain.training.cuda_errors import UnusableGpu
from raytrain.training.loop import Result, train
from raytrain.training.process_group import DistributedGroup, ProcessGroup
from raytrain.types.runs import Outcome, Slot
from raytrain.utils.memory import oom_kills
from raytrain.utils.scratch import scratch_folder

# Their messages say all that there is to say, so the run's log gets no traceback of them.
_EXPECTED_ERRORS = (RaytrainError, StaleAttempt, NeedsOwnProcess, UnusableGpu)


def run_rank(assignment: Assignment, slot: Slot, rank: int) -> Ending:
    recorder = connect_to_recorder()
    reporter: RankReporter
    if rank == 0:
        needs_a_graph = assignment.shares_process and slot.gpu_bytes > 0
        reporter = LeaderReporter(recorder, assignment.attempt, needs_a_graph)
    else:
        reporter = FollowerReporter(recorder, assignment.attempt)
    try:
        with reporter:
            try:
                return Ending(Outcome(_train(assignment, slot, recorder, reporter)))
            except Exception as error:
                if not isinstance(error, _EXPECTED_ERRORS):
                    reporter.log(traceback.format_exc())
                raise
    except Exception as error:
        return ending_after(assignment, slot, error)


def _train(assignment: Assignment, slot: Slot, recorder: Recorder, reporter: RankReporter) -> Result:
    launch = assignment.launch
    spec = parse_spec(launch.spec)
    gpu = slot.device if slot.gpu_bytes else None
    device = devices.claim_device(gpu, slot.cpus, spec.train.deterministic)
    process_group = DistributedGroup(device) if len(assignment.slots) > 1 else ProcessGroup()
    reporter.introduce(process_group.gather(introduction(assignment.attempt.number, slot)))
    _log_surprises(slot, reporter)
    if assignment.shares_process:
        devices.use_own_stream(device)
    room_bytes = room_bytes_of(slot)
    proofs = None
    if launch.proof:
        leave_a_trace()
        proofs = AttemptProofs(recorder, assignment.attempt, launch.proof, slot)
    devices.forget_peak(device)
    noted_peak = 0

    def note_peak() -> None:
        nonlocal noted_peak
        peak = _peak_host_bytes() if gpu is None else devices.peak_gpu_bytes(device)
        if peak > noted_peak and not assignment.shares_process:  # Runs in one process have no peak apart.
            noted_peak = peak
            recorder.note_peak(assignment.attempt, peak)

    def send_readings(readings: Record) -> None:
        note_peak()
        reporter.note_readings(readings)
        recorder.note_readings(assignment.attempt, process_group.rank, readings | {"oom_kills": oom_kills()})

    with (
        Meter(gpu, send_readings),
        devices.memory_cap(device, room_bytes),
        _storage(assignment, slot, recorder, reporter) as (supply, checkpoints),
    ):
        data_plan = DataPlan.from_json(launch.data_plan)
        loader = DataLoader(spec, data_plan, supply, process_group.rank, process_group.size)
        scores = OwnScores(assignment, recorder, reporter, checkpoints, process_group) if spec.eval else None
        with printing_to(reporter.log) if launch.code else nullcontext():
            result = train(spec, loader, reporter, checkpoints, device, process_group, proofs, scores)
        note_peak()
        if result != "yielded":
            for warning in loader.later_warnings():
                reporter.log(f"warning: {warning}")
            for line in loader.later_counts():
                reporter.log(f"data: {line}")
        return result


def rehearse(part: Part) -> Ending:
    """Does alone what comes before the rank's first step, so that the run pauses only briefly for it later.

    That imports the model's code, compiles its step and fetches its first shards. It reports nothing.
    """
    assignment = part.assignment
    slot = assignment.slots[part.rank]
    spec = parse_spec(assignment.launch.spec)
    room_bytes = room_bytes_of(slot)
    if part.shares_its_gpu and slot.gpu_bytes:
        # The rank that trains there comes first, and its micro-batch may be that of the whole batch.
        alone = spec.model_copy(update={"resources": spec.resources.model_copy(update={"workers": 1})})
        room_bytes = cost.gpu_bytes(alone, plan_of(alone).micro_batch_size)
        if 2 * room_bytes > slot.gpu_bytes:
            return Ending(Outcome.YIELDED)
    reporter = _RehearsalReporter()
    try:
        device = devices.claim_device(
            slot.device if slot.gpu_bytes else None, slot.cpus, spec.train.deterministic
        )
        with (
            devices.memory_cap(device, room_bytes),
            _storage(assignment, slot, connect_to_recorder(), reporter) as (supply, checkpoints),
        ):
            data_plan = DataPlan.from_json(assignment.launch.data_plan)
            loader = DataLoader(spec, data_plan, supply, part.rank, len(assignment.slots))
            train(spec, loader, reporter, _WithoutCheckpoints(checkpoints), device)
    except Exception as error:
        if not (part.shares_its_gpu and cuda_errors.is_out_of_memory(error)):
            return ending_after(assignment, slot, error)
    return Ending(Outcome.YIELDED)


class _RehearsalReporter(RankReporter):
    def should_yield(self) -> bool:
        return True


class _WithoutCheckpoints:
    """A rehearsal needs no trained weights, and the attempt that trains may be replacing its checkpoints."""

    def __init__(self, storage: InPlaceCheckpoints) -> None:
        self._storage = storage

    def newest(self) -> None:
        return None

    def base_model(self) -> Path:
        return self._storage.base_model()

    def teacher(self) -> Path:
        return self._storage.teacher()

    def save(self, step: int, write: Callable[[Path], None], best_step: int | None) -> None:
        raise AssertionError("a rehearsal yields before its first step")


def _log_surprises(slot: Slot, reporter: RankReporter) -> None:
    if slot.device is not None and not slot.gpu_bytes:
        reporter.log(
            f"gpu:{slot.device} is a logical GPU with no hardware behind it, so the run trains on the CPU"
        )
    niceness = os.nice(0)
    if niceness:
        reporter.log(f"note: it runs at a niceness of {niceness}; start Ray with RAY_worker_niceness=0")


def _peak_host_bytes() -> int:
    """A CPU worker keeps the memory that it frees, so what it holds now is the run's peak so far."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


@contextmanager
def _storage(
    assignment: Assignment, slot: Slot, recorder: Recorder, reporter: RankReporter
) -> Iterator[tuple[InPlaceSupply, InPlaceCheckpoints]]:
    """Shards and checkpoints are read in place on the service's node, and copied on any other."""
    cache: CacheAccess = actors.proxy(health.TOKEN_CACHE)
    waiting = reporter.heartbeat  # The watchdog must not take waiting for tokens for a hang.
    if slot.node == assignment.home_node:
        in_place = InPlaceSupply(cache, assignment.home.cache, waiting)
        yield in_place, InPlaceCheckpoints(assignment, recorder, reporter)
        return
    copying = CopyingSupply(cache, node_folder() / "shards", waiting, assignment.cache_budget_bytes)
    with scratch_folder(node_folder() / "checkpoints") as scratch:
        yield copying, CopiedCheckpoints(assignment, recorder, reporter, scratch / "copy")
