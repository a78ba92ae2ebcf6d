"""Fits a spec to the machines: resolves its resources, and refuses what can never be granted.

The answer depends on the spec and the kinds of machine, never on their load, so that the same
spec always computes the same numbers.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

from raytrain.errors import SpecError
from raytrain.scheduling.ledger import has_type
from raytrain.spec import Spec, cost
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.runs import Demand
from raytrain.types.status import ClusterView, MachineType
from raytrain.utils import formatting as fmt

MAX_PARAMETERS = 10**12
MAX_AUTO_CORES = 8  # small models gain little from more
ASSUMED_GPU_BYTES = 24 * cost.GIB  # for logical GPUs, and for machines that have not started yet
USABLE_GPU_MEMORY = 0.9


def fitted(spec: Spec, machines: Sequence[MachineType]) -> Spec:
    spec = spec.model_copy(deep=True)
    resources = spec.resources
    wants_gpu = resources.gpu != 0 and (
        resources.gpu != "auto" or bool(resources.gpu_type) or any(machine.gpus for machine in machines)
    )
    (_fit_to_gpus if wants_gpu else _fit_to_cores)(spec, machines)
    _fit_to_memory(spec, machines)
    return spec


def job_size(spec: Spec, machines: Sequence[MachineType], *, resolve: bool = True) -> JobSize:
    """Without `resolve` the stored spec keeps each `auto`, for when the vocabulary is still unknown."""
    if cost.parameters(spec) > MAX_PARAMETERS:
        raise SpecError.at(("model",), f"a model has {MAX_PARAMETERS:,} parameters at most")
    resolved = fitted(spec, machines)
    return JobSize(
        spec=(resolved if resolve else spec).to_json(),
        parameters=cost.parameters(spec),
        total_steps=spec.train.steps,
        tokens_per_step=spec.tokens_per_step,
        flops_per_step=cost.flops_per_step(spec),
        demand=_demand(resolved, machines),
        kept_bytes=cost.kept_bytes(spec),
        last_step=None if spec.is_endless else spec.last_step,
        max_seconds=spec.stop.time,
    )


def admitted_machines(store: Store, run_id: str) -> list[MachineType]:
    return store.runs.machines(run_id) or _current_machines(store)


def _current_machines(store: Store) -> list[MachineType]:
    return (store.cluster.view() or ClusterView()).machine_types


def refitted(store: Store, run_id: str, spec: Spec) -> JobSize:
    """For an admitted run. A node that is away now neither fails it nor changes its numbers."""
    try:
        return job_size(spec, admitted_machines(store, run_id))
    except SpecError:
        with suppress(SpecError):  # a larger node may have joined since
            return job_size(spec, _current_machines(store))
        raise


def _demand(spec: Spec, machines: Sequence[MachineType]) -> Demand:
    resources = spec.resources
    share, gpu_bytes = float(resources.gpu), 0
    if share:
        needed = cost.gpu_bytes(spec, cost.micro_batch_size(spec, 0))
        gpu_bytes = min(needed, int(min(share, USABLE_GPU_MEMORY) * _gpu_bytes(spec, machines)))
    return Demand(
        workers=resources.workers,
        cpus=int(resources.cpus),
        gpu=share,
        gpu_bytes=gpu_bytes,
        gpu_type=resources.gpu_type,
        memory_bytes=resources.memory or cost.host_bytes(spec),
    )


def host_room(spec: Spec, machines: Sequence[MachineType]) -> float:
    """The most memory that each worker can have at once, for a spec whose cores and GPU are resolved."""
    resources, shares = spec.resources, list[float]()
    for machine in _roomy(spec, machines) if resources.gpu else machines:
        by_cores = machine.cpus // int(resources.cpus) if resources.cpus else machine.gpus
        places = min(resources.workers, by_cores, machine.gpus if resources.gpu else by_cores)
        memory = math.inf if machine.memory_bytes is None else machine.memory_bytes
        shares += [memory / n for n in range(1, places + 1)] * min(machine.count, resources.workers)
    return sorted(shares)[-resources.workers] if len(shares) >= resources.workers else 0


def _fit_to_memory(spec: Spec, machines: Sequence[MachineType]) -> None:
    """A micro-batch of `auto` shrinks only where the run could not train otherwise."""
    train, room = spec.train, host_room(spec, machines)
    has = f"the cluster can give a worker {fmt.gibibytes(room)} at most"
    if (reserved := spec.resources.memory) is not None:
        if reserved > room:
            raise SpecError.at(("resources", "memory"), f"asks for {fmt.gibibytes(reserved)}, but {has}")
        return
    may_shrink = train.micro_batch_size == "auto"
    while (needed := cost.host_bytes(spec)) > room:
        micro_batch = cost.micro_batch_size(cost.as_on_the_cpu(spec), cost.CPU_ACTIVATION_BYTES)
        if not may_shrink or micro_batch == 1:
            is_batch = micro_batch > 1 and not spec.resources.gpu
            advice = "Lower it, or leave it out" if is_batch else "Choose a smaller model or train.seq_len"
            raise SpecError.at(
                ("train", "micro_batch_size") if is_batch else ("model",),
                f"a worker needs about {fmt.gibibytes(needed)} of memory, but {has}. {advice}",
            )
        train.micro_batch_size = (micro_batch + 1) // 2


def _fit_to_cores(spec: Spec, machines: Sequence[MachineType]) -> None:
    resources = spec.resources
    resources.gpu = 0.0

    def workers_with(cores: int) -> int:
        return sum(machine.count * (machine.cpus // cores) for machine in machines)

    if resources.cpus == "auto":
        fitting = (n for n in range(MAX_AUTO_CORES, 0, -1) if workers_with(n) >= resources.workers)
        resources.cpus = next(fitting, 1)
    if not resources.cpus:
        raise SpecError.at(("resources", "cpus"), "a run without a GPU needs at least 1 core")
    if not (room := workers_with(resources.cpus)):
        largest = max((machine.cpus for machine in machines), default=0)
        raise SpecError.at(
            ("resources", "cpus"), f"asks for {resources.cpus:,}, but the largest node has {largest:,} cores"
        )
    if room < resources.workers:
        raise SpecError.at(
            ("resources", "workers"),
            f"asks for {resources.workers:,}, but the cluster's cores can hold {room:,} at most",
        )


def _fit_to_gpus(spec: Spec, machines: Sequence[MachineType]) -> None:
    resources = spec.resources
    if resources.cpus == "auto":
        resources.cpus = 0
    _check_gpus_exist(spec, machines, resources.cpus)
    memory = _gpu_bytes(spec, machines)
    granted = memory * min(USABLE_GPU_MEMORY, 1 if resources.gpu == "auto" else resources.gpu)
    micro_batch = cost.micro_batch_size(spec, cost.gpu_activation_bytes(spec, granted))
    spec.train.micro_batch_size = micro_batch
    if resources.gpu == "auto":
        share = max(cost.gpu_load(spec), cost.gpu_bytes(spec, micro_batch) / memory)
        resources.gpu = min(1.0, math.ceil(share / cost.MIN_GPU_SHARE) * cost.MIN_GPU_SHARE)


def _suitable(spec: Spec, machines: Sequence[MachineType]) -> list[MachineType]:
    wanted = spec.resources.gpu_type
    return [machine for machine in machines if machine.gpus and has_type(machine.gpu_type or "", wanted)]


def _roomy(spec: Spec, machines: Sequence[MachineType]) -> list[MachineType]:
    needed = cost.state_bytes(spec)
    return [machine for machine in _suitable(spec, machines) if (machine.gpu_bytes or needed) >= needed]


def _gpu_bytes(spec: Spec, machines: Sequence[MachineType]) -> int:
    """Of the smallest GPU that the run may get."""
    return min(machine.gpu_bytes or ASSUMED_GPU_BYTES for machine in _roomy(spec, machines))


def _check_gpus_exist(spec: Spec, machines: Sequence[MachineType], cores: int) -> None:
    resources = spec.resources
    if not any(machine.gpus for machine in machines):
        key = "gpu_type" if resources.gpu == "auto" else "gpu"
        raise SpecError.at(("resources", key), "asks for a GPU, but the cluster has none and can get none")
    if not (suitable := _suitable(spec, machines)):
        kinds = ", ".join(sorted({machine.gpu_type or "unnamed" for machine in machines if machine.gpus}))
        raise SpecError.at(("resources", "gpu_type"), f"the cluster has no such GPU; it has: {kinds}")
    if not (roomy := _roomy(spec, machines)):
        largest = max(machine.gpu_bytes or 0 for machine in suitable)
        raise SpecError.at(
            ("model",),
            f"its weights and optimizer state need {cost.state_bytes(spec) / cost.GIB:,.1f} GiB, "
            f"but the largest GPU has {largest / cost.GIB:,.1f} GiB. `raytrain plan` says what would help",
        )
    if (gpus := sum(machine.count * machine.gpus for machine in roomy)) < resources.workers:
        raise SpecError.at(
            ("resources", "workers"),
            f"asks for {resources.workers:,} GPUs at once, but the cluster can have {gpus:,} at most",
        )
    if cores and sum(m.count * min(m.gpus, m.cpus // cores) for m in roomy) < resources.workers:
        raise SpecError.at(("resources", "cpus"), f"the GPU nodes cannot give each worker {cores:,} cores")
