"""Sweeps of a command: checking and queueing all members at once. They are ranked as any sweep is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from raytrain.control.experiments.sweeps import check_direction
from raytrain.control.kinds.command import CommandSpec
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.keepers import CommandActions
from raytrain.errors import BadInput
from raytrain.experiments.command_lines import SEED
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.runs import JobSize, RequestKey
from raytrain.types.commands import CodeRecord, Keeper
from raytrain.types.runs import COMMAND
from raytrain.types.sweeps import SweepCost
from raytrain.types.users import Caller


class CommandMember(NamedTuple):
    overrides: dict[str, Any]
    spec: CommandSpec
    keeper: Keeper | None


class CommandSweep(NamedTuple):
    name: str
    owner: str
    command: list[str]  # with `{name}` in it
    members: Sequence[CommandMember]
    metric: str | None
    after: Sequence[str]
    code: CodeRecord | None  # of the folder that was sent, if the members run anywhere
    at: float | None = None


class CommandSweepActions:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._commands = CommandActions(home, store)

    def cost_of(self, sweep: CommandSweep, caller: Caller) -> SweepCost:
        """Checks every member, against the owner's quotas too."""
        sizes = self._sizes(sweep, caller)
        admission = Admission(self._home, self._store, sweep.owner, caller)
        admission.check_new(sizes, [member.spec.priority for member in sweep.members])
        dependencies.resolve(self._store, sweep.after, caller)
        limits = sum(size.max_seconds or 0 for size in sizes)
        return SweepCost(
            len(sizes), steps=0, steps_alone=0, tokens=0, flops=0, flops_alone=0, max_seconds=limits
        )

    def submit(self, sweep: CommandSweep, caller: Caller, request: RequestKey | None) -> str:
        store = self._store
        sizes = self._sizes(sweep, caller)
        admission = Admission.measured(self._home, store, sweep.owner, caller)
        with store.transaction():
            existing = store.sweeps.made_by(request)
            if existing:
                return existing
            admission.check_new(sizes, [member.spec.priority for member in sweep.members])
            earlier_runs = dependencies.resolve(store, sweep.after, caller)
            sweep_id = store.sweeps.create(sweep.name, sweep.owner, False, request, sweep.metric)
            for member, size in zip(sweep.members, sizes, strict=True):
                written = size.spec | {"command": sweep.command}
                run_id = store.runs.create(size.spec, size, sweep.owner, None, COMMAND, written)
                store.runs.set_start_time([run_id], sweep.at)
                store.sweeps.add_member(sweep_id, run_id, member.overrides)
                self._commands.line_up(run_id, member.keeper, sweep.code, earlier_runs)
        return sweep_id

    def _sizes(self, sweep: CommandSweep, caller: Caller) -> list[JobSize]:
        check_direction(sweep.metric)
        if any(type(member.overrides.get(SEED, 0)) is not int for member in sweep.members):
            raise BadInput("a member's seed is a whole number")
        return [
            self._commands.checked_size(COMMAND, member.spec, member.keeper, sweep.owner, caller)
            for member in sweep.members
        ]
