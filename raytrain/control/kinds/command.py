"""Commands and leases, as the queue meets them. A keeper runs each, and no worker."""

from collections import defaultdict
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from raytrain.control.kinds.base import Kind
from raytrain.errors import BadInput, Forbidden
from raytrain.spec.cost import MIN_GPU_SHARE
from raytrain.spec.values import Duration, Name, Size, Text
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.lifecycle import State, Trigger, WrongState
from raytrain.types.runs import LEASE, Demand, Priority
from raytrain.types.status import ClusterView, MachineType, WorkerStatus
from raytrain.types.users import Caller
from raytrain.utils import formatting as fmt

FREE_TO_START = 0.75  # of its share of a card's memory, so that a desktop does not hold it up for ever


class CommandSpec(BaseModel):
    """All that the service knows of a command. Its environment is not among that."""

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
        kind, state = store.runs.kind(run_id), store.runs.state(run_id)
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
    if spec.snapshot and not (caller.is_admin or store.users.account(caller.name or "").policy.may_run_code):
        raise Forbidden(
            "--anywhere runs it as the service, which is only for those whom the admin trusts: "
            "`user set --may-run-code`"
        )


def size_of(spec: CommandSpec, view: ClusterView) -> JobSize:
    """Refuses what no machine that it may have could ever grant."""
    machines = _nodes_of(spec.host, view) if spec.host else view.machine_types
    where, cards = spec.host or "the largest node", max(1, int(spec.gpus))
    cpus = int(not spec.gpus) if spec.cpus is None else spec.cpus
    if spec.gpus and cards > (most := max((each.gpus for each in machines), default=0)):
        raise BadInput(f"it asks for {fmt.plural(spec.gpus, 'GPU')}, but {where} has {most or 'none'}")
    machines = [each for each in machines if not spec.gpus or each.gpus >= cards]
    if cpus > (most := max((each.cpus for each in machines), default=0)):
        raise BadInput(f"it asks for {fmt.plural(cpus, 'core')}, but {where} has {most or 'none'}")
    rooms = [each.memory_bytes for each in machines if each.cpus >= cpus]
    if spec.memory and None not in rooms and spec.memory > (most := max(room or 0 for room in rooms)):
        raise BadInput(
            f"it asks for {fmt.gibibytes(spec.memory)} of memory, but {where} can give {fmt.gibibytes(most)}"
        )
    share, card_bytes = min(1.0, spec.gpus), min(each.gpu_bytes or 0 for each in machines)
    demand = Demand(
        1, cpus, share, int(FREE_TO_START * share * card_bytes), None, spec.memory or 0, cards, spec.host
    )
    values = spec.model_dump(mode="json") | {"cpus": cpus}
    return JobSize(values, 0, None, 0, 0, demand, max_seconds=spec.time, is_preemptible=spec.preemptible)


def _nodes_of(host: str, view: ClusterView) -> list[MachineType]:
    places = defaultdict[str, list[WorkerStatus]](list)
    for worker in (each for each in view.workers if each.host == host and not each.fault):
        places[worker.node].append(worker)
    if not places:
        raise not_a_node(host)
    machines = []
    for workers in places.values():
        gpus = [each.memory_bytes or 0 for each in workers if each.device != "cpu"]
        cores = next(
            ((int(each.capacity), each.memory_bytes) for each in workers if each.device == "cpu"), (0, None)
        )
        machines.append(MachineType(cores[0], len(gpus), None, min(gpus, default=0), 1, cores[1]))
    return machines


def not_a_node(host: str) -> BadInput:
    return BadInput(
        f"{host} is none of the cluster's machines that have cores or GPUs. Run it on one that "
        "`raytrain status` lists, or send a command there with --anywhere"
    )
