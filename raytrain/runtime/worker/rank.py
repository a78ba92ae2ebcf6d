"""One process's part of an attempt: joins the training loop to the service."""

import os
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import psutil
from ray.exceptions import RayError

from raytrain.artifacts.checkpoints import DamagedCheckpoint
from raytrain.control import health
from raytrain.control.assignments import Assignment, Ending
from raytrain.data.cache.shards import DamagedShard
from raytrain.data.loading.loader import DataLoader, Layout
from raytrain.data.loading.plans import DataPlan
from raytrain.data.loading.supply import CopyingSupply, InPlaceSupply
from raytrain.errors import RaytrainError
from raytrain.metrics import Record
from raytrain.runtime import actors
from raytrain.runtime.service.environment import node_folder
from raytrain.runtime.worker.checkpointing import CopiedCheckpoints, InPlaceCheckpoints
from raytrain.runtime.worker.crashes import leave_a_trace
from raytrain.runtime.worker.custom_code import place_in_custom_code, printing_to
from raytrain.runtime.worker.meter import Meter
from raytrain.runtime.worker.proofs import StoredProofs
from raytrain.runtime.worker.reporting import NeedsOwnProcess, NullReporter, Reports
from raytrain.spec import cost, parse_spec
from raytrain.store.attempts import StaleAttempt
from raytrain.training import cuda_errors, devices
from raytrain.training.cuda_errors import UnusableGpu
from raytrain.training.loop import Result, train
from raytrain.training.preparing import CaptureFailed
from raytrain.training.process_group import DistributedGroup, ProcessGroup
from raytrain.types.runs import Outcome, Slot, Worker
from raytrain.utils.files import is_disk_full
from raytrain.utils.memory import oom_kills
from raytrain.utils.scratch import scratch_folder

_MACHINE_SIGNS = ("nccl", "gloo", "connection", "busy or unavailable", "database is locked", "disk i/o")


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
    reports = NullReporter() if rank else Reports(recorder, assignment.attempt, needs_a_graph)
    try:
        with reports:
            try:
                return Ending(Outcome(_train(assignment, slot, recorder, reports)))
            except Exception as error:
                if not isinstance(error, RaytrainError | StaleAttempt | NeedsOwnProcess | UnusableGpu):
                    reports.log(traceback.format_exc())
                raise
    except Exception as error:
        if is_disk_full(error):
            return _full_disk(assignment, slot, error)
        if slot.device is not None and (isinstance(error, UnusableGpu) or cuda_errors.is_broken_card(error)):
            cause = str(error).strip().partition("\n")[0]
            return Ending(Outcome.LOST, cause, unusable_gpu=(slot.node, slot.device))
        ending, place = ending_of(error), assignment.launch.code and place_in_custom_code(error)
        is_its_fault = place and ending.outcome in (Outcome.FAILED, Outcome.LOST)
        return Ending(Outcome.FAILED, f"{place}: {ending.detail}") if is_its_fault else ending


def _train(
    assignment: Assignment, slot: Slot, recorder: actors.ServiceActor, reports: NullReporter
) -> Result:
    spec, plan = parse_spec(assignment.launch.spec), DataPlan.from_json(assignment.launch.data_plan)
    gpu = slot.device if slot.gpu_bytes else None
    device = devices.claim_device(gpu, slot.cpus, spec.train.deterministic)
    process_group = DistributedGroup(device) if len(assignment.slots) > 1 else ProcessGroup()
    place = "cpu" if slot.device is None else f"gpu:{slot.device}"
    reports.introduce(process_group.gather(Worker(slot.node, os.getpid(), place, socket.gethostname())))
    if gpu is None and slot.device is not None:
        reports.log(f"{place} is a logical GPU with no hardware behind it, so the run trains on the CPU")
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
        with printing_to(reports.log) if assignment.launch.code else nullcontext():
            result = train(spec, loader, reports, checkpoints, device, process_group, proofs)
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


def _full_disk(assignment: Assignment, slot: Slot, error: Exception) -> Ending:
    if slot.node == assignment.home_node or isinstance(error, actors.ServiceDiskFull):
        return Ending(Outcome.DISK_FULL, "the disk is full on the service's machine")
    detail = f"the disk is full on {socket.gethostname()}, under {node_folder()}"
    return Ending(Outcome.DISK_FULL, detail, full_node=slot.node)


def ending_of(error: Exception) -> Ending:
    """Only a fault of the machine is worth another try."""
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
    if isinstance(error, StaleAttempt):
        return Ending(Outcome.CANCELLED)
    if isinstance(error, NeedsOwnProcess):
        return Ending(Outcome.YIELDED, "it goes on in a process of its own, because it has no CUDA graph")
    if isinstance(error, RaytrainError) and not isinstance(error, DamagedCheckpoint):
        return Ending(Outcome.FAILED, str(error), is_step_fault=isinstance(error, CaptureFailed))
    if cuda_errors.is_out_of_memory(error):
        return Ending(Outcome.OUT_OF_MEMORY, cause)
    is_machine = isinstance(error, OSError | RayError | DamagedCheckpoint | DamagedShard)
    if is_machine or any(sign in cause.lower() for sign in _MACHINE_SIGNS):
        return Ending(Outcome.LOST, cause)
    outcome = Outcome.LOST if cuda_errors.is_of_the_machine(error) else Outcome.FAILED
    return Ending(outcome, cause, is_step_fault=True)
