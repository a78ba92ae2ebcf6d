"""Commands that change runs. Each takes several runs, or a filter."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from raytrain.client import Client
from raytrain.errors import BadInput, RaytrainError, ServiceUnreachable
from raytrain.types.lifecycle import UNFINISHED, State
from raytrain.types.runs import Priority, Run
from raytrain.types.users import Role
from raytrain_cli.connect import SERVICE_IS_DOWN, client, is_service_down
from raytrain_cli.options import ByName, ByState, ByUser, Json
from raytrain_cli.output import one_line, print_json, refuse, say, tell

commands = typer.Typer()
PAUSE_WAIT_SECONDS = 60

RunNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN]...", help="Ids, starts of ids, or names, of runs or sweeps."),
]
All = Annotated[bool, typer.Option("--all", help="Every run that this can be done to.")]


@dataclass(frozen=True)
class RunFilter:
    runs: list[str] | None
    user: str | None
    states: list[State] | None
    name: str | None
    everything: bool

    def check(self) -> None:
        is_filter = self.everything or bool(self.states) or self.user is not None or self.name is not None
        if bool(self.runs) == is_filter:
            raise BadInput("either name the runs, or choose them with --user, --state, --name or --all")

    def ids(self, service: Client, usual_states: Sequence[State]) -> list[str]:
        self.check()
        if self.runs:  # all are found first, so that a typing error changes nothing
            ids = []
            for name in self.runs:
                sweep = service.find_sweep(name)
                ids += (
                    [run.id for run in sweep.runs if run.state in usual_states]
                    if sweep
                    else [service.show(name).id]
                )
            return list(dict.fromkeys(ids))
        me = service.identity()
        owner = me.name if self.user is None and me.role is Role.MEMBER else self.user
        found = service.runs(self.states or usual_states, owner=owner, name=self.name)
        return [run.id for run in reversed(found)]


def _state_and_next(run: Run) -> str:
    detail = run.what_next or run.reason
    if run.state is State.STOPPED:
        return f"stopped at step {run.step:,}, because {run.reason}"
    return f"{run.state}; {detail}" if detail else run.state


def _apply(
    choice: RunFilter,
    usual_states: Sequence[State],
    change: Callable[[Client, str], Run],
    as_json: bool,
    settle: Callable[[Client, list[Run]], list[Run]] = lambda _, runs: runs,
    describe: Callable[[Run], str] = _state_and_next,
) -> None:
    service = client()
    changed = []
    exit_code = 0
    refusals = []
    for run_id in (ids := choice.ids(service, usual_states)):
        try:
            changed.append(change(service, run_id))
        except ServiceUnreachable:
            raise
        except RaytrainError as error:
            tell(f"error: {error}")
            refusals.append(error)
            exit_code = max(exit_code, 2 if isinstance(error, BadInput) else 1)
    changed = settle(service, changed)
    if as_json and refusals and not changed:
        refuse(refusals[0])
    elif as_json:
        print_json(changed)
    else:
        for run in changed:
            say(f"{run.id} ({one_line(run.name)}): {describe(run)}")
    if not ids:
        tell("No run matches.")
    if is_service_down() and any(run.state is State.PREPARING or run.request for run in changed):
        tell(SERVICE_IS_DOWN)
    raise typer.Exit(exit_code)


@commands.command()
def cancel(
    runs: RunNames = None,
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    as_json: Json = False,
) -> None:
    """End runs, and free their workers. Their checkpoints stay."""
    _apply(RunFilter(runs, user, state, name, everything), UNFINISHED, Client.cancel, as_json)


@commands.command()
def pause(
    runs: RunNames = None,
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    as_json: Json = False,
) -> None:
    """Checkpoint runs, and hold them until `resume`."""
    active = (State.PREPARING, State.QUEUED, State.RUNNING)
    _apply(RunFilter(runs, user, state, name, everything), active, Client.pause, as_json, _once_checkpointed)


@commands.command()
def stop(
    runs: RunNames = None,
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    as_json: Json = False,
) -> None:
    """End runs early, with their models: each is scored, saved and `stopped`."""
    _apply(
        RunFilter(runs, user, state, name, everything), UNFINISHED, Client.stop, as_json, _once_checkpointed
    )


def _once_checkpointed(service: Client, runs: list[Run]) -> list[Run]:
    deadline = time.monotonic() + (0 if is_service_down() else PAUSE_WAIT_SECONDS)
    while any(map(_is_under_way, runs)) and time.monotonic() < deadline:
        time.sleep(0.1)
        runs = [service.show(run.id) if _is_under_way(run) else run for run in runs]
    return runs


def _is_under_way(run: Run) -> bool:
    """A run with a place in the queue may wait for hours, so the command does not wait with it."""
    return run.request is not None and run.state is not State.PAUSED and not run.place


@commands.command()
def resume(
    runs: RunNames = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Go on with this many workers.")] = None,
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    as_json: Json = False,
) -> None:
    """Queue paused runs again."""
    choice = RunFilter(runs, user, state, name, everything)
    _apply(choice, [State.PAUSED], lambda service, run: service.resume(run, workers), as_json)


@commands.command()
def retry(
    runs: RunNames = None,
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    as_json: Json = False,
) -> None:
    """Queue failed, cancelled or stopped runs again, from their checkpoints."""
    _apply(RunFilter(runs, user, state, name, everything), [State.FAILED], Client.retry, as_json)


@commands.command()
def priority(
    *,
    runs: RunNames = None,
    level: Annotated[
        Priority, typer.Argument(metavar="LEVEL", help="low, normal or high.", case_sensitive=False)
    ],
    user: ByUser = None,
    state: ByState = None,
    name: ByName = None,
    everything: All = False,
    as_json: Json = False,
) -> None:
    """Change the priority of runs."""
    _apply(
        RunFilter(runs, user, state, name, everything),
        UNFINISHED,
        lambda service, run: service.set_priority(run, level),
        as_json,
        describe=lambda run: f"{run.priority} priority",
    )
