"""What a spec would take on some machines, and how long a run has left, going by measured speeds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from raytrain.control.fitting.gpus import ASSUMED_GPU_BYTES, USABLE_GPU_MEMORY, with_remedies
from raytrain.control.fitting.resources import job_size, steps_in_its_time
from raytrain.errors import SpecError
from raytrain.scheduling.estimates import START_SECONDS, Speeds, Work
from raytrain.spec import Spec, cost, parse_spec
from raytrain.spec.budgets import require_room_for_warmup, with_expected_tokens
from raytrain.spec.overrides import parse_override, with_override
from raytrain.store import Store
from raytrain.store.queue import Scheduled
from raytrain.types.runs import KEPT, Demand
from raytrain.types.status import MachineType, Outlook


class Timing:
    def __init__(self, store: Store) -> None:
        self.on_workers = {run.id: run for run in store.queue.on_workers()}
        measured = (*store.queue.recently_measured(), *self.on_workers.values())
        self.speeds = Speeds(
            (Work.of(run.flops_per_step, _demand_as_measured(run)), run.step_seconds)
            for run in measured
            if run.step_seconds
        )

    def step_seconds(self, run: Scheduled) -> float:
        if not run.step_seconds:
            return self.speeds.step_seconds(Work.of(run.flops_per_step, run.demand))
        if run.id in self.on_workers or not run.speed_workers:
            return run.step_seconds
        return run.step_seconds * run.speed_workers / run.demand.workers  # It starts again at its least size.

    def seconds_left(self, run: Scheduled) -> float:
        if run.kind in KEPT:  # Of a command or a lease, only the time limit is certain.
            return run.time_left or 0.0
        by_steps = run.steps_left * self.step_seconds(run)
        return by_steps if run.time_left is None else min(by_steps, run.time_left)


def _demand_as_measured(run: Scheduled) -> Demand:
    return structs.replace(run.demand, workers=run.speed_workers) if run.speed_workers else run.demand


_MORE_WORKERS = (2, 4, 8, 16)
_UNLIMITED_BYTES = 2**50
# How many times faster than its estimate a run may be.
DOUBT_OF_MEASURED_SPEED = 3
DOUBT_OF_ASSUMED_SPEED = 10


def outlook_without_a_cluster(spec: Spec, gpu_bytes: int | None) -> Outlook:
    """On as many GPUs of that size as the spec asks for."""
    machine = MachineType(
        cpus=1024, gpus=1, gpu_type=spec.resources.gpu_type, gpu_bytes=gpu_bytes, count=10**6
    )
    return outlook(spec, [machine], Speeds([]))


def outlook(spec: Spec, machines: Sequence[MachineType], speeds: Speeds) -> Outlook:
    """A card whose size is not known yet counts as one of the assumed size."""
    machines = [replace(each, gpu_bytes=each.gpu_bytes or ASSUMED_GPU_BYTES) for each in machines]
    gpus = [each.gpu_bytes for each in machines if each.gpus and each.gpu_bytes]
    memory = max(gpus) if gpus and spec.resources.gpu != 0 else None
    troubles = list(_memory_troubles(spec, memory)) if memory else []
    if troubles:  # The rest is then worked out as if it fitted.
        machines = [replace(each, gpu_bytes=_UNLIMITED_BYTES) for each in machines]
    try:
        spec = with_its_time_settled(spec, machines)
        size = job_size(spec, machines)
    except SpecError as error:
        on_the_cpu = spec.model_copy(update={"resources": spec.resources.model_copy(update={"gpu": 0.0})})
        needed = _least_bytes(spec) if memory else cost.host_bytes(on_the_cpu)
        return Outlook(needed, memory, None, None, False, [*troubles, str(error)])
    resolved = parse_spec(size.spec)
    if troubles:
        worker_bytes = _least_bytes(spec)
    elif memory:
        worker_bytes = cost.gpu_bytes(resolved, cost.micro_batch_size(resolved, cost.CPU_ACTIVATION_BYTES))
    else:
        worker_bytes = size.demand.memory_bytes
    work = Work.of(size.flops_per_step, size.demand)
    step_seconds = speeds.step_seconds(work)
    by_steps = START_SECONDS + spec.last_step * step_seconds if spec.has_a_last_step else None
    by_time = spec.train.time and START_SECONDS + spec.train.time
    seconds = min(filter(None, (by_steps, by_time, spec.stop.time)), default=None)
    turned_on = [
        f"train.{name}"
        for name in ("fused_loss", "activation_checkpointing")
        if getattr(resolved.train, name) != getattr(spec.train, name)
    ]
    is_measured = bool(speeds.measured_like(work))
    speed = spec.tokens_per_step / step_seconds
    return Outlook(worker_bytes, memory, str(size.demand), seconds, is_measured, troubles, turned_on, speed)


def with_its_time_settled(spec: Spec, machines: Sequence[MachineType]) -> Spec:
    """It goes by the speed that is assumed for such machines, so that one spec always gets the same batch."""
    if not (spec.train.time and spec.is_budget_open):
        return spec
    demand = job_size(spec, machines, strict=False).demand
    return with_expected_tokens(spec, steps_in_its_time(spec, demand, Speeds([])) * spec.tokens_per_step)


def refuse_too_short_a_time(spec: Spec, machines: Sequence[MachineType], speeds: Speeds) -> None:
    """Only where that is beyond doubt. Otherwise the run finds out in its first steps."""
    if not (spec.train.time and spec.model.is_known) or spec.train.pace:
        return
    settled = with_its_time_settled(spec, machines)
    demand = job_size(settled, machines, strict=False).demand
    is_measured = speeds.measured_like(Work.of(cost.flops_per_step(settled), demand))
    doubt = DOUBT_OF_MEASURED_SPEED if is_measured else DOUBT_OF_ASSUMED_SPEED
    steps = steps_in_its_time(settled, demand, speeds)
    if doubt * steps < settled.schedule.warmup:
        require_room_for_warmup(
            settled, steps, "going by earlier runs" if is_measured else "at a usual speed"
        )


def _least_bytes(spec: Spec) -> int:
    return cost.gpu_bytes(spec, cost.micro_batch_size(spec, 0))


def _memory_troubles(spec: Spec, memory: int) -> Iterator[str]:
    share = 1.0 if spec.resources.gpu == "auto" else spec.resources.gpu
    room = memory * min(share, USABLE_GPU_MEMORY)
    if any(_least_bytes(each) <= room for each in with_remedies(spec)):
        return
    needed = _least_bytes(spec)
    yield f"it cannot fit: a worker needs {needed / cost.GIB:,.1f} GiB, and has {room / cost.GIB:,.1f} GiB"
    changes: list[str] = []
    for remedy in _remedies(spec):
        with_remedy = _least_bytes(_changed(spec, [*changes, *remedy]))
        if with_remedy < needed:
            changes = [*(each for each in changes if each not in remedy), *remedy]
            needed = with_remedy
        if needed <= room:
            last_values = dict(change.split("=") for change in changes)
            overrides = " ".join(f"{key}={value}" for key, value in last_values.items())
            yield f"{overrides} would bring that to {needed / cost.GIB:,.1f} GiB"
            return
    lora = ", model.lora" if spec.model.base and not spec.model.lora else ""
    yield f"no setting makes it fit: it takes a larger GPU{lora}, a lower train.seq_len or a smaller model"


def _remedies(spec: Spec) -> Iterator[list[str]]:
    """Those that cost least come first. None changes what is learnt."""
    yield ["train.micro_batch_size=auto"]
    yield ["train.fused_loss=true"]
    yield ["train.activation_checkpointing=true"]
    yield ["optimizer.shard=true"]
    for workers in _MORE_WORKERS:
        if spec.resources.least_workers < workers <= spec.train.batch_size:
            yield ["optimizer.shard=true", f"resources.workers={workers}"]


def _changed(spec: Spec, overrides: Sequence[str]) -> Spec:
    values = spec.to_json()
    for override in overrides:
        values = with_override(values, *parse_override(override))
    return parse_spec(values)
