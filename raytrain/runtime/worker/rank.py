"""One process's part of an attempt: joins the training loop to the service."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import psutil

from raytrain.control.assignments import Assignment, Ending
from raytrain.control.upkeep import health
from raytrain.data.loading.loader import DataLoader, Layout
from raytrain.data.loading.plans import DataPlan
from raytrain.data.loading.supply import CopyingSupply, InPlaceSupply
from raytrain.errors import RaytrainError
from raytrain.metrics import Record
from raytrain.runtime import actors
from raytrain.runtime.service.environment import node_folder
from raytrain.runtime.worker.checkpointing import CopiedCheckpoints, InPlaceCheckpoints
from raytrain.runtime.worker.crashes import leave_a_trace
from raytrain.runtime.worker.custom_code import printing_to
from raytrain.runtime.worker.endings import ending_after
from raytrain.runtime.worker.introduction import introduction
from raytrain.runtime.worker.meter import Meter
from raytrain.runtime.worker.proofs import StoredProofs
from raytrain.runtime.worker.reporting import Follower, NeedsOwnProcess, NullReporter, Reports
from raytrain.runtime.worker.scoring import OwnScores
from raytrain.spec import cost, parse_spec
from raytrain.store.attempts import StaleAttempt
from raytrain.training import devices
from raytrain.training.cuda_errors import UnusableGpu
from raytrain.training.loop import Result, train
from raytrain.training.process_group import DistributedGroup, ProcessGroup
from raytrain.types.runs import Outcome, Slot
from raytrain.utils.memory import oom_kills
from raytrain.utils.scratch import scratch_folder


class _CacheAccess:
    def __init__(self) -> None:
        self._cache = actors.ServiceActor(health.TOKEN_CACHE)

    def layout(self, key: str, tokens: int, shards: int) -> Layout:
        layout: Layout = self._cache.call("layout", key, tokens, shards)
        return layout

    def repair(self, key: str, number: int) -> None:
        self._cache.call("repair", key, number)

    def fetch(self, key: str, number: int) -> bytes:
        return bytes(self._cache.call("fetch", key, number))


def run_rank(assignment: Assignment, slot: Slot, rank: int) -> Ending:
    recorder = actors.ServiceActor(health.RECORDER)
    needs_a_graph = assignment.shares_process and slot.gpu_bytes > 0
    reports = (
        Follower(recorder, assignment.attempt)
        if rank
        else Reports(recorder, assignment.attempt, needs_a_graph)
    )
    try:
        with reports:
            try:
                return Ending(Outcome(_train(assignment, slot, recorder, reports)))
            except Exception as error:
                if not isinstance(error, RaytrainError | StaleAttempt | NeedsOwnProcess | UnusableGpu):
                    reports.log(traceback.format_exc())
                raise
    except Exception as error:
        return ending_after(assignment, slot, error)


def _train(
    assignment: Assignment, slot: Slot, recorder: actors.ServiceActor, reports: NullReporter
) -> Result:
    spec, plan = parse_spec(assignment.launch.spec), DataPlan.from_json(assignment.launch.data_plan)
    gpu = slot.device if slot.gpu_bytes else None
    device = devices.claim_device(gpu, slot.cpus, spec.train.deterministic)
    process_group = DistributedGroup(device) if len(assignment.slots) > 1 else ProcessGroup()
    reports.introduce(process_group.gather(introduction(assignment.attempt.number, slot)))
    if gpu is None and slot.device is not None:
        reports.log(
            f"gpu:{slot.device} is a logical GPU with no hardware behind it, so the run trains on the CPU"
        )
    if niceness := os.nice(0):
        reports.log(f"note: it runs at a niceness of {niceness}; start Ray with RAY_worker_niceness=0")
    if assignment.shares_process:
        devices.use_own_stream(device)
    room_bytes, proofs = max(2**28, slot.gpu_bytes - cost.CUDA_CONTEXT_BYTES) if slot.gpu_bytes else 0, None
    if terms := assignment.launch.proof:
        leave_a_trace()
        proofs = StoredProofs(recorder, assignment.attempt, terms, gpu, room_bytes)
    devices.forget_peak(device)
    noted_peak = 0

    def note_peak() -> None:
        """Runs that share a process cannot tell their memory apart."""
        nonlocal noted_peak
        held = psutil.Process().memory_info()  # freed memory is kept, so this is the run's peak so far
        peak = held.rss - getattr(held, "shared", 0) if gpu is None else devices.peak_gpu_bytes(device)
        if peak > noted_peak and not assignment.shares_process:
            recorder.call("note_peak", assignment.attempt, noted_peak := peak)

    def tell(readings: Record) -> None:
        note_peak()
        reports.note_readings(readings)
        recorder.call(
            "note_readings", assignment.attempt, process_group.rank, readings | {"oom_kills": oom_kills()}
        )

    with (
        Meter(gpu, tell),
        devices.memory_cap(device, room_bytes),
        _storage(assignment, slot, recorder, reports) as (supply, checkpoints),
    ):
        loader = DataLoader(spec, plan, supply, process_group.rank, process_group.size)
        scores = OwnScores(assignment, recorder, reports, checkpoints, process_group) if spec.eval else None
        with printing_to(reports.log) if assignment.launch.code else nullcontext():
            result = train(spec, loader, reports, checkpoints, device, process_group, proofs, scores)
        note_peak()
        for warning in loader.later_warnings() if result != "yielded" else ():
            reports.log(f"warning: {warning}")
        return result


@contextmanager
def _storage(
    assignment: Assignment, slot: Slot, recorder: actors.ServiceActor, reports: NullReporter
) -> Iterator[tuple[InPlaceSupply, InPlaceCheckpoints]]:
    waiting: Callable[[], None] = reports.heartbeat  # waiting for tokens is no hang
    if slot.node == assignment.home_node:
        yield (
            InPlaceSupply(_CacheAccess(), assignment.home.cache, waiting),
            InPlaceCheckpoints(assignment, recorder, reports),
        )
        return
    supply = CopyingSupply(_CacheAccess(), node_folder() / "shards", waiting, assignment.cache_budget_bytes)
    with scratch_folder(node_folder() / "checkpoints") as scratch:
        yield supply, CopiedCheckpoints(assignment, recorder, reports, scratch / "copy")
