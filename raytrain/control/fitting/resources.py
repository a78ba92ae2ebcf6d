"""Fits a spec to the machines: resolves its resources, and refuses what can never be granted.

The answer never depends on the machines' load. On the CPU it depends on the spec and the kinds of machine
alone, so that one spec always computes the same numbers.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from raytrain.control.fitting.gpus import fit_to_gpus, suitable
from raytrain.control.specs import submitted_spec_of
from raytrain.errors import ServiceUnreachable, SpecError
from raytrain.scheduling.estimates import Speeds, Work
from raytrain.spec import Spec, cost
from raytrain.spec.step_plans import shape_of
from raytrain.store import Store
from raytrain.store.proofs import Measure
from raytrain.store.runs import JobSize
from raytrain.types.fast_paths import FAST_PATHS
from raytrain.types.runs import Demand
from raytrain.types.status import ClusterView, MachineType
from raytrain.utils import formatting as fmt

MAX_PARAMETERS = 10**12
MAX_AUTO_CORES = 8  # small models gain little from more


def job_size(
    spec: Spec,
    machines: Sequence[MachineType],
    *,
    resolve: bool = True,
    measures: Sequence[Measure] = (),
    strict: bool = True,
    speeds: Speeds | None = None,
) -> JobSize:
    """Without `resolve` the stored spec keeps each `auto`, for when the vocabulary is still unknown.

    Without `strict` no estimate of a GPU's memory refuses it: it was admitted, and will show what it needs.
    `speeds` only serve to estimate the steps of a timed run.
    """
    if cost.parameters(spec) > MAX_PARAMETERS:
        raise SpecError.at(("model",), f"a model has {MAX_PARAMETERS:,} parameters at most")
    resolved = spec.model_copy(deep=True)
    resources = resolved.resources
    gpu_bytes = 0
    if _takes_a_gpu(resolved, machines):
        gpu_bytes = fit_to_gpus(resolved, machines, measures, strict)
    else:
        _fit_to_cores(resolved, machines)
    _fit_to_memory(resolved, machines)
    demand = Demand(
        workers=resources.least_workers,
        cpus=int(resources.cpus),
        gpu=float(resources.gpu),
        gpu_bytes=gpu_bytes,
        gpu_type=resources.gpu_type,
        memory_bytes=resources.memory or cost.host_bytes(resolved),
    )
    total_steps = spec.planned_steps
    last_step = spec.last_step if spec.has_a_last_step else None
    if spec.train.time and not total_steps:
        total_steps = steps_in_its_time(spec, demand, speeds or Speeds([]))
        last_step = last_step or total_steps
    return JobSize(
        spec=(resolved if resolve else spec).to_json(),
        parameters=cost.parameters(spec),
        total_steps=total_steps,
        tokens_per_step=spec.tokens_per_step,
        flops_per_step=cost.flops_per_step(spec),
        demand=demand,
        kept_bytes=cost.kept_bytes(spec),
        last_step=last_step,
        max_seconds=spec.stop.time,
        is_estimated=bool(spec.train.time) and not spec.has_a_last_step,
    )


def steps_in_its_time(spec: Spec, demand: Demand, speeds: Speeds) -> int:
    work = Work.of(cost.flops_per_step(spec), demand)
    return max(1, round((spec.train.time or 0) / speeds.step_seconds(work)))


def _takes_a_gpu(spec: Spec, machines: Sequence[MachineType]) -> bool:
    if spec.resources.gpu != "auto":
        return spec.resources.gpu != 0
    return bool(spec.resources.gpu_type) or any(machine.gpus for machine in machines)


def known_cluster(store: Store) -> ClusterView:
    view = store.cluster.view()
    if view is None:
        raise ServiceUnreachable("the service has not seen its cluster yet; try again in a moment")
    return view


def admitted_machines(store: Store, run_id: str) -> list[MachineType]:
    return store.runs.machines(run_id) or _current_machines(store)


def _current_machines(store: Store) -> list[MachineType]:
    return (store.cluster.view() or ClusterView()).machine_types


def memory_key_of(store: Store, run_id: str, spec: Spec) -> str:
    """Runs with one key come to the same plan, and need the same memory for one micro-batch on one card."""
    submitted = submitted_spec_of(store, run_id)
    asked = submitted.train.model_dump(include={"precision", "activation_checkpointing", *FAST_PATHS})
    return shape_of(spec, asked, spec.train.activation_checkpointing, spec.has_dropout)


def refitted(
    store: Store, run_id: str, spec: Spec, *, strict: bool = True, speeds: Speeds | None = None
) -> JobSize:
    """For an admitted run. A node that is away now neither fails it nor changes its numbers."""
    # A proof is made on one worker, so it does not measure the buffers that data parallelism adds.
    is_proved = (
        store.cluster.settings().proof != "off"
        and spec.resources.least_workers == 1
        and not spec.has_factories
    )
    measures = store.proofs.measures(memory_key_of(store, run_id, spec)) if is_proved else []
    size_on = partial(job_size, spec, measures=measures, strict=strict, speeds=speeds)
    try:
        return size_on(admitted_machines(store, run_id))
    except SpecError:
        with suppress(SpecError):  # A larger node may have joined since.
            return size_on(_current_machines(store))
        raise


def host_room(spec: Spec, machines: Sequence[MachineType]) -> float:
    """The most memory that each worker can have at once, for a spec whose cores and GPU are resolved."""
    resources = spec.resources
    usable = suitable(spec, machines) if resources.gpu else machines
    # A node's n-th worker leaves each of its workers an n-th of the memory. The best such places are taken.
    shares: list[float] = []
    for machine in usable:
        places = machine.cpus // int(resources.cpus) if resources.cpus else machine.gpus
        if resources.gpu:
            places = min(places, machine.gpus)
        memory = math.inf if machine.memory_bytes is None else machine.memory_bytes
        of_one_node = [memory / n for n in range(1, min(places, resources.least_workers) + 1)]
        shares += of_one_node * min(machine.count, resources.least_workers)
    return sorted(shares)[-resources.least_workers] if len(shares) >= resources.least_workers else 0


def _fit_to_memory(spec: Spec, machines: Sequence[MachineType]) -> None:
    """A micro-batch of `auto` shrinks only where the run could not train otherwise."""
    room = host_room(spec, machines)
    limit = f"the cluster can give a worker {fmt.gibibytes(room)} at most"
    reserved = spec.resources.memory
    if reserved is not None:
        if reserved > room:
            raise SpecError.at(("resources", "memory"), f"asks for {fmt.gibibytes(reserved)}, but {limit}")
        return
    may_shrink = spec.train.micro_batch_size == "auto"
    while (needed := cost.host_bytes(spec)) > room:
        micro_batch = cost.micro_batch_size(cost.as_on_the_cpu(spec), cost.CPU_ACTIVATION_BYTES)
        if may_shrink and micro_batch > 1:
            spec.train.micro_batch_size = (micro_batch + 1) // 2
            continue
        problem = f"a worker needs about {fmt.gibibytes(needed)} of memory, but {limit}"
        if micro_batch > 1 and not spec.resources.gpu:
            raise SpecError.at(("train", "micro_batch_size"), f"{problem}. Lower it, or leave it out")
        raise SpecError.at(("model",), f"{problem}. Choose a smaller model or train.seq_len")


def _fit_to_cores(spec: Spec, machines: Sequence[MachineType]) -> None:
    resources = spec.resources
    resources.gpu = 0.0

    def workers_with(cores: int) -> int:
        return sum(machine.count * (machine.cpus // cores) for machine in machines)

    if resources.cpus == "auto":
        fitting = (n for n in range(MAX_AUTO_CORES, 0, -1) if workers_with(n) >= resources.least_workers)
        resources.cpus = next(fitting, 1)
    if not resources.cpus:
        raise SpecError.at(("resources", "cpus"), "a run without a GPU needs at least 1 core")
    room = workers_with(resources.cpus)
    if not room:
        largest = max((machine.cpus for machine in machines), default=0)
        raise SpecError.at(
            ("resources", "cpus"), f"asks for {resources.cpus:,}, but the largest node has {largest:,} cores"
        )
    if room < resources.least_workers:
        raise SpecError.at(
            ("resources", "workers"),
            f"asks for {resources.least_workers:,}, but the cluster's cores can hold {room:,} at most",
        )
