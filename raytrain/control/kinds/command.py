"""The kind of job for commands and leases. Each is run by a keeper, not by a worker."""

from collections import defaultdict
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from raytrain.control.accounts.quotas import may_run_code
from raytrain.control.kinds.base import Kind
from raytrain.errors import BadInput, Forbidden
from raytrain.spec.cost import MIN_GPU_SHARE
from raytrain.spec.values import Duration, Name, Size, Tags, Text
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.lifecycle import State, Trigger, WrongState
from raytrain.types.runs import LEASE, Demand, Priority
from raytrain.types.status import ClusterView, MachineType, WorkerStatus
from raytrain.types.users import Caller
from raytrain.utils import formatting as fmt

# A command starts once this much of its share of a GPU's memory is free. If it needed all of it, a desktop
# on that GPU would hold it up for ever.
FREE_TO_START = 0.75


class CommandSpec(BaseModel):
    """All that the service knows of a command. Its environment stays with its keeper."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: Name
    priority: Priority = Priority.NORMAL
    command: Annotated[list[Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]], Field(min_length=1)]
    folder: Text
    host: Name | None = None  # where its submitter's keeper is
    snapshot: Text | None = None  # or the upload of its folder, which the service unpacks on any node
    gpus: Annotated[float, Field(ge=0, le=1024)] = 0
    cpus: Annotated[int, Field(ge=0, le=4096)] | None = None
    memory: Size | None = None
    time: Duration | None = None
    preemptible: bool = False
    tags: Tags = Field(default_factory=list)
    project: Name | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.host is None) == (self.snapshot is None):
            raise ValueError("it takes either a host or a snapshot")
        if 0 < self.gpus < MIN_GPU_SHARE or (self.gpus > 1 and self.gpus % 1):
            raise ValueError(
                f"gpus is a whole number, or a share from {MIN_GPU_SHARE} to 1, not {self.gpus:g}"
            )
        if self.cpus == 0 and not self.gpus:
            raise ValueError("a command without a GPU needs at least 1 core")
        return self


def command_of(store: Store, run_id: str) -> CommandSpec:
    return CommandSpec.model_validate(store.runs.spec(run_id))


class Command(Kind):
    def needs_preparing(self, store: Store, run_id: str) -> bool:
        """Its snapshot may have to come back from the archive."""
        return bool(command_of(store, run_id).snapshot)

    def check_trust(self, store: Store, run_id: str, caller: Caller) -> None:
        require_trust(store, command_of(store, run_id), caller)

    def check_trigger(self, store: Store, run_id: str, trigger: Trigger) -> None:
        kind = store.runs.kind(run_id)
        state = store.runs.state(run_id)
        if trigger is Trigger.STOP and not state.is_final:
            raise WrongState(
                f"run {run_id} is a {kind}, which raytrain cannot save: `raytrain cancel` ends it"
            )
        if trigger is Trigger.RETRY and kind == LEASE:
            raise WrongState(f"run {run_id} is a lease: `raytrain lease` asks for another")
        is_interrupted = trigger in (Trigger.PAUSE, Trigger.RESTART) and state is State.RUNNING
        if is_interrupted and not command_of(store, run_id).preemptible:
            raise WrongState(f"run {run_id} is a {kind} that is not --preemptible, so it cannot be {trigger}")


def require_trust(store: Store, spec: CommandSpec, caller: Caller) -> None:
    if spec.snapshot and not may_run_code(store, caller):
        raise Forbidden(
            "--anywhere runs it as the service, which is only for those whom the admin trusts: "
            "`user set --may-run-code`"
        )


def size_of(spec: CommandSpec, view: ClusterView) -> JobSize:
    """Returns the command's demand, or refuses one that no machine open to it could ever grant."""
    cards = max(1, int(spec.gpus))
    cpus = spec.cpus
    if cpus is None:
        cpus = 0 if spec.gpus else 1
    machines = _machines_of(spec.host, view) if spec.host else view.machine_types
    where = spec.host or "the largest node"
    if spec.gpus:
        most_gpus = max((machine.gpus for machine in machines), default=0)
        if cards > most_gpus:
            raise BadInput(
                f"it asks for {fmt.plural(spec.gpus, 'GPU')}, but {where} has {most_gpus or 'none'}"
            )
        machines = [machine for machine in machines if machine.gpus >= cards]
    _check_cores_and_memory(machines, where, cpus, spec.memory)

    share = min(1.0, spec.gpus)
    card_bytes = min(machine.gpu_bytes or 0 for machine in machines)
    demand = Demand(
        workers=1,
        cpus=cpus,
        gpu=share,
        gpu_bytes=int(FREE_TO_START * share * card_bytes),
        memory_bytes=spec.memory or 0,
        cards=cards,
        host=spec.host,
    )
    return JobSize(
        spec=spec.model_dump(mode="json") | {"cpus": cpus},
        parameters=0,
        total_steps=None,
        tokens_per_step=0,
        flops_per_step=0,
        demand=demand,
        max_seconds=spec.time,
        is_preemptible=spec.preemptible,
    )


def _check_cores_and_memory(machines: list[MachineType], where: str, cpus: int, memory: int | None) -> None:
    most_cpus = max((machine.cpus for machine in machines), default=0)
    if cpus > most_cpus:
        raise BadInput(f"it asks for {fmt.plural(cpus, 'core')}, but {where} has {most_cpus or 'none'}")
    capacities = [machine.memory_bytes for machine in machines if machine.cpus >= cpus]
    if not memory or None in capacities:  # A machine whose memory is unknown may have enough.
        return
    most_memory = max(capacity or 0 for capacity in capacities)
    if memory > most_memory:
        most = fmt.gibibytes(most_memory)
        raise BadInput(f"it asks for {fmt.gibibytes(memory)} of memory, but {where} can give {most}")


def _machines_of(host: str, view: ClusterView) -> list[MachineType]:
    """Describes each Ray node on that host, without its faulty devices."""
    workers_by_node = defaultdict[str, list[WorkerStatus]](list)
    for worker in view.workers:
        if worker.host == host and not worker.fault:
            workers_by_node[worker.node].append(worker)
    if not workers_by_node:
        raise not_a_node(host)
    return [_machine_of(workers) for workers in workers_by_node.values()]


def _machine_of(workers: list[WorkerStatus]) -> MachineType:
    gpu_bytes = [worker.memory_bytes or 0 for worker in workers if worker.device != "cpu"]
    cpu = next((worker for worker in workers if worker.device == "cpu"), None)
    return MachineType(
        cpus=int(cpu.capacity) if cpu else 0,
        gpus=len(gpu_bytes),
        gpu_type=None,
        gpu_bytes=min(gpu_bytes, default=0),
        count=1,
        memory_bytes=cpu.memory_bytes if cpu else None,
    )


def not_a_node(host: str) -> BadInput:
    return BadInput(
        f"{host} is none of the cluster's machines that have cores or GPUs. Run it on one that "
        "`raytrain status` lists, or send a command there with --anywhere"
    )
