"""Sweeps as text."""

from collections.abc import Sequence

import typer

from raytrain.client import Client
from raytrain.errors import ServiceUnreachable
from raytrain.types.lifecycle import State
from raytrain.types.sweeps import Best, Member, Sweep, SweepCost, SweepSummary
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import is_service_down
from raytrain_cli.output import INTERRUPTED, one_line, print_json, print_table, say, tell
from raytrain_cli.views.runs import steps


def _settings(overrides: dict[str, object]) -> str:
    return " ".join(f"{key}={fmt.as_written(value)}" for key, value in overrides.items())


def _score(sweep: Sweep, scored: Member | Best) -> str:
    return fmt.loss(scored.score if sweep.metric else scored.val_loss)


def _counts(sweep: SweepSummary) -> str:
    return ", ".join(f"{sweep.counts[state]:,} {state}" for state in State if state in sweep.counts)


def cost_ahead(cost: SweepCost, halving: bool) -> str:
    if cost.max_seconds is not None:
        each = fmt.duration(cost.max_seconds / cost.runs)
        return f"{fmt.plural(cost.runs, 'command')}, each for at most {each}."
    time = f", about {fmt.duration(cost.seconds)} on workers" if cost.seconds else ""
    arithmetic = f", {cost.flops:.2e} FLOPs" if cost.flops else ""
    size = f"{cost.steps:,} steps, {fmt.count(cost.tokens)} tokens"
    text = f"{fmt.plural(cost.runs, 'run')}: {size}{arithmetic}"
    if halving:
        return f"{text} at most. Halving stops most of them early{time}."
    text = f"{text}{time}."
    return f"{text} Shared trunks save {cost.saved:.0%}." if cost.steps < cost.steps_alone else text


def print_sweeps(sweeps: Sequence[SweepSummary], title: str | None = None) -> None:
    rows = [[s.id, s.name, s.owner, s.state, _counts(s), fmt.ago(s.created_at)] for s in sweeps]
    print_table(["id", "~name", "user", "state", "~members", ">submitted"], rows, title)


def print_sweep(sweep: Sweep) -> None:
    say(f"Sweep {sweep.id} ({one_line(sweep.name)}): {_counts(sweep)}\n")
    rows = [
        [run.id, _settings(run.overrides), run.state, steps(run), _score(sweep, run), run.reason or ""]
        for run in sweep.runs
    ]
    has_notes = any(row[-1] for row in rows)
    headers = ["id", "~settings", "state", ">step", f">{one_line(sweep.metric or 'val loss')}", "~note"][
        : 5 + has_notes
    ]
    print_table(headers, [row[: len(headers)] for row in rows])
    say()
    best = sweep.best
    if best:
        title = "Best" if sweep.state.is_final else "Best so far"
        settings = one_line(_settings(best.overrides)) or best.id
        measure = one_line(sweep.metric or "a validation loss")
        say(f"{title}: {settings}, with {measure} of {_score(sweep, best)}")
        if best.caution:
            say(one_line(best.caution))
    elif sweep.state.is_final:
        say(f"There is no best: {one_line(sweep.note or '')}")
    if sweep.state is State.SUCCEEDED and (cost := sweep.cost).steps < cost.steps_alone:
        say(f"It took {cost.steps:,} of {cost.steps_alone:,} steps, saving {cost.saved:.0%} of the compute.")
    if best:
        say(f"Whether that is more than noise: raytrain compare {sweep.id}")


def wait_for(service: Client, sweep: Sweep, as_json: bool) -> None:
    from raytrain_cli.views.progress import Moment, showing

    if not sweep.state.is_final and is_service_down():
        raise ServiceUnreachable(f"the service is not running; sweep {sweep.id} goes on after `raytrain up`")
    try:
        with showing() as show:
            for current in service.watch_sweep(sweep.id):
                done = sum(
                    1 if run.state.is_final else run.step / (run.last_step or 2**62) for run in current.runs
                )
                best = f"; best so far {_score(current, current.best)}" if current.best else ""
                show(Moment("sweep", _counts(current) + best, done / len(current.runs)))
    except KeyboardInterrupt:
        tell(f"\nDetached; the sweep goes on. Come back with: raytrain wait {sweep.id}")
        raise typer.Exit(INTERRUPTED) from None
    (print_json if as_json else print_sweep)(current)
    if current.state is not State.SUCCEEDED:
        raise typer.Exit(1)
