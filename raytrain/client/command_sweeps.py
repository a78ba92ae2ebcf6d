"""Sweeps of any command."""

import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from raytrain.client.commands import CommandMethods, CommandRequest
from raytrain.types.commands import Keeper
from raytrain.types.sweeps import Sweep, SweepCost
from raytrain.utils.formatting import shortened, storable
from raytrain.utils.processes import identify, own_pid_space
from raytrain.utils.start_times import start_time

Members = list[tuple[dict[str, Any], CommandRequest]]  # each with what tells it from the others


class CommandSweepMethods(CommandMethods):
    def sweep_command(
        self,
        command: Sequence[str],
        vary: Mapping[str, Any] | Sequence[str] = (),
        *,
        seeds: int = 1,
        budget: int | None = None,
        search_seed: int = 0,
        metric: str | None = None,
        approve: Callable[[SweepCost], bool] = lambda _: True,
        **options: Any,
    ) -> Sweep | None:
        """As `sweep`, for a command with `{name}` and `{seed}` in it. `options` are those of `run`."""
        request = CommandRequest(command, **options)
        members = command_members(request, vary, seeds, budget, search_seed)
        body: dict[str, Any] = {
            "name": _sweep_name(request, members),
            "owner": request.owner or self.own_name(),
            "command": [storable(each) for each in command],
            "metric": metric,
            "after": request.after,
        }
        if request.at is not None:
            body["at"] = start_time(request.at)
        place = {"host": socket.gethostname()}
        stand_in: Keeper | None = None
        if request.anywhere:
            arguments = dict.fromkeys(each for _, member in members for each in member.command)
            snapshot, body["code"] = self._send_folder(request, [*command, *arguments])
            place = {"snapshot": snapshot}
        else:  # The check needs to know only on which machine the keepers will be.
            stand_in = Keeper("", own_pid_space(), identify(os.getpid()))
        body["members"] = [
            {"overrides": overrides, "spec": member.spec() | place, "keeper": stand_in}
            for overrides, member in members
        ]
        if not approve(self._call(SweepCost, "POST", "/sweeps/commands/plan", body)):
            return None
        return self._queue_sweep(body) if request.anywhere else self._queue_with_keepers(body, members)

    def _queue_sweep(self, body: dict[str, Any]) -> Sweep:
        return self._call(Sweep, "POST", "/sweeps/commands", body, {"Idempotency-Key": secrets.token_hex(16)})

    def _queue_with_keepers(self, body: dict[str, Any], members: Members) -> Sweep:
        from raytrain.handover import KeeperProcess, save_handovers

        with ExitStack() as stack:
            processes = [stack.enter_context(each) for each in KeeperProcess.in_line(len(members))]
            for entry, process in zip(body["members"], processes, strict=True):
                entry["keeper"] = process.keeper
            sweep = self._queue_sweep(body)
            run_ids = {_key_of(run.overrides): run.id for run in sweep.runs}
            handovers = [self._handover_for(run_ids[_key_of(own)], member) for own, member in members]
            for process, handover in zip(processes, handovers, strict=True):
                process.send_handover(handover)
        with suppress(OSError):  # `retry` then says that it cannot.
            save_handovers(handovers)
        return sweep


def command_members(
    request: CommandRequest,
    vary: Mapping[str, Any] | Sequence[str],
    seeds: int,
    budget: int | None,
    search_seed: int,
) -> Members:
    """Refuses what it can without a service."""
    from raytrain.experiments.command_lines import command_lines
    from raytrain.experiments.searching import label_of

    members = []
    for arguments, overrides in command_lines(request.command, vary, seeds, budget, search_seed):
        member = replace(request, command=arguments)
        member.check()
        name = f"{member.spec()['name'][:80]}-{label_of(overrides) or 1}"
        members.append((overrides, replace(member, name=shortened(name, 200))))
    return members


def _sweep_name(request: CommandRequest, members: Members) -> str:
    """By default it goes by its axes, since all members see the name, and a script's is private."""
    if request.name is not None:
        return storable(request.name)
    return shortened("-".join(members[0][0]), 100) or "command"


def _key_of(overrides: dict[str, Any]) -> str:
    return repr(sorted(overrides.items()))
