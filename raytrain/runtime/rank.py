"""One process's part of an attempt: joins the training loop to the service."""

import os
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray.exceptions import RayError

from raytrain import heartbeats
from raytrain.artifacts.checkpoints import DamagedCheckpoint
from raytrain.data.feed import Feed, Layout
from raytrain.data.plans import DataPlan
from raytrain.data.shards import DamagedShard
from raytrain.data.supply import CopyingSupply, InPlaceSupply
from raytrain.errors import RaytrainError
from raytrain.files import is_disk_full
from raytrain.memory import oom_kills
from raytrain.metrics import Record
from raytrain.runs import Outcome, Slot, Worker
from raytrain.runtime import actors
from raytrain.runtime.checkpointing import CopiedCheckpoints, InPlaceCheckpoints
from raytrain.runtime.environment import node_folder
from raytrain.runtime.job import Ending, Job
from raytrain.runtime.meter import Meter
from raytrain.runtime.own_workers import place_in_own_code
from raytrain.runtime.reporting import Reports, Silence
from raytrain.scratch import scratch_folder
from raytrain.spec import cost, parse_spec
from raytrain.store.attempts import StaleAttempt
from raytrain.training import devices
from raytrain.training.loop import Result, train
from raytrain.training.team import DistributedTeam, Team

_MACHINE_SIGNS = ("cuda", "cublas", "cudnn", "nccl", "gloo", "connection", "database is locked", "disk i/o")


class _CacheAccess:
    def __init__(self) -> None:
        self._cache = actors.ServiceActor(heartbeats.TOKEN_CACHE)

    def layout(self, key: str, tokens: int, shards: int) -> Layout:
        layout: Layout = self._cache.call("layout", key, tokens, shards)
        return layout

    def repair(self, key: str, number: int) -> None:
        self._cache.call("repair", key, number)

    def fetch(self, key: str, number: int) -> bytes:
        return bytes(self._cache.call("fetch", key, number))


def run_rank(job: Job, slot: Slot, rank: int) -> Ending:
    recorder = actors.ServiceActor(heartbeats.RECORDER)
    reports = Silence() if rank else Reports(recorder, job.attempt)
    try:
        with reports:
            try:
                return Ending(Outcome(_train(job, slot, recorder, reports)))
            except Exception as error:
                if not isinstance(error, RaytrainError | StaleAttempt):
                    reports.log(traceback.format_exc())
                raise
    except Exception as error:
        if is_disk_full(error):
            return _full_disk(job, slot, error)
        ending, place = ending_of(error), "code" in job.spec and place_in_own_code(error)
        is_its_fault = place and ending.outcome in (Outcome.FAILED, Outcome.LOST)
        return Ending(Outcome.FAILED, f"{place}: {ending.detail}") if is_its_fault else ending


def _train(job: Job, slot: Slot, recorder: actors.ServiceActor, reports: Silence) -> Result:
    spec, plan = parse_spec(job.spec), DataPlan.from_json(job.data_plan)
    gpu = slot.device if slot.gpu_bytes else None
    device = devices.claim_device(gpu, slot.cpus, spec.train.deterministic)
    team = DistributedTeam(device) if len(job.slots) > 1 else Team()
    place = "cpu" if slot.device is None else f"gpu:{slot.device}"
    reports.introduce(team.gather(Worker(slot.node, os.getpid(), place, socket.gethostname())))
    if gpu is None and slot.device is not None:
        reports.log(f"{place} is a logical GPU with no hardware behind it, so the run trains on the CPU")
    if job.shares_process:
        devices.use_own_stream(device)

    def tell(readings: Record) -> None:
        reports.note_readings(readings)
        recorder.call("note_readings", job.attempt, team.rank, readings | {"oom_kills": oom_kills()})

    with (
        Meter(gpu, tell),
        devices.memory_cap(device, slot.gpu_bytes - cost.CUDA_CONTEXT_BYTES),
        _storage(job, slot, recorder, reports) as (supply, checkpoints),
    ):
        feed = Feed(spec, plan, supply, team.rank, team.size)
        return train(spec, feed, reports, checkpoints, device, team)


@contextmanager
def _storage(
    job: Job, slot: Slot, recorder: actors.ServiceActor, reports: Silence
) -> Iterator[tuple[InPlaceSupply, InPlaceCheckpoints]]:
    waiting: Callable[[], None] = reports.advance  # waiting for tokens is no hang
    if slot.node == job.home_node:
        yield (
            InPlaceSupply(_CacheAccess(), job.home.cache, waiting),
            InPlaceCheckpoints(job, recorder, reports),
        )
        return
    supply = CopyingSupply(_CacheAccess(), node_folder() / "shards", waiting, job.cache_budget_bytes)
    with scratch_folder(node_folder() / "checkpoints") as scratch:
        yield supply, CopiedCheckpoints(job, recorder, reports, scratch / "copy")


def _full_disk(job: Job, slot: Slot, error: Exception) -> Ending:
    if slot.node == job.home_node or isinstance(error, actors.ServiceDiskFull):
        return Ending(Outcome.DISK_FULL, "the disk is full on the service's machine")
    detail = f"the disk is full on {socket.gethostname()}, under {node_folder()}"
    return Ending(Outcome.DISK_FULL, detail, full_node=slot.node)


def ending_of(error: Exception) -> Ending:
    """Only a fault of the machine is worth another try."""
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
    if isinstance(error, StaleAttempt):
        return Ending(Outcome.CANCELLED)
    if isinstance(error, RaytrainError) and not isinstance(error, DamagedCheckpoint):
        return Ending(Outcome.FAILED, str(error))
    if devices.is_out_of_memory(error):
        return Ending(Outcome.OUT_OF_MEMORY, cause)
    is_machine = isinstance(error, OSError | RayError | DamagedCheckpoint | DamagedShard)
    if is_machine or any(sign in cause.lower() for sign in _MACHINE_SIGNS):
        return Ending(Outcome.LOST, cause)
    return Ending(Outcome.FAILED, cause)
