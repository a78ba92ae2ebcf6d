"""Submitting runs and looking at them."""

import csv
import sys
import time
from typing import Annotated

import typer

from raytrain.client import Client
from raytrain.errors import BadInput, ServiceUnreachable
from raytrain.metrics import in_catalogue_order
from raytrain.types.findings import Diagnosis
from raytrain.types.lifecycle import FINISHED_WELL
from raytrain.types.provenance import Provenance
from raytrain.types.runs import TRAINING, Checkpoints, RunDetail
from raytrain.types.scores import Scores
from raytrain.utils import formatting as fmt
from raytrain.utils.backoff import pauses
from raytrain_cli.commands.specs import checked_spec
from raytrain_cli.commands.stages import has_stages, submit_stages
from raytrain_cli.connect import client, is_service_down, started_client, upload_progress
from raytrain_cli.options import (
    After,
    At,
    Json,
    Overrides,
    Owner,
    RunName,
    SpecPath,
    Wait,
)
from raytrain_cli.output import INTERRUPTED, one_line, print_fields, print_json, say, spreadsheet_text, tell
from raytrain_cli.views import runs as run_views
from raytrain_cli.views import sweeps as sweep_views
from raytrain_cli.views.diagnosis import print_findings, print_warnings
from raytrain_cli.views.scores import print_scores
from raytrain_cli.views.status import totals_line

commands = typer.Typer()


@commands.command()
def submit(
    spec: SpecPath,
    overrides: Overrides = None,
    wait: Wait = False,
    after: After = None,
    at: At = None,
    user: Owner = None,
    request_key: Annotated[
        str | None,
        typer.Option(help="Submits with the same key make one run, for scripts that may start again."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Queue a run, or the stages of a file with several. The service is started if none runs."""
    if has_stages(spec):
        if request_key:
            raise BadInput("stages need no --request-key: a second submit reuses those that are unchanged")
        submit_stages(spec, overrides or (), user, after or (), at, wait, as_json)
        return
    loaded = checked_spec(spec, overrides, has_files=not after)
    service = started_client()
    with upload_progress() as progress:
        run = service.submit(
            loaded, owner=user, request_key=request_key, progress=progress, after=after or (), at=at
        )
    announce(service, run, wait, as_json)


def announce(service: Client, run: RunDetail, wait: bool, as_json: bool) -> None:
    if wait:
        tell(f"Submitted {run.id} ({one_line(run.name)}). Ctrl-C leaves it running.")
        _wait_for(service, run, as_json)
    elif as_json:
        print_json(run)
    else:
        say(f"Submitted {run.id} ({one_line(run.name)}). Follow it with: raytrain wait {run.id}")


@commands.command()
def wait(
    run: Annotated[
        str | None, typer.Argument(metavar="RUN", help="An id, the start of one, or a name.")
    ] = None,
    everything: Annotated[
        bool,
        typer.Option(
            "--all", help="Instead, wait until no run is running or waiting. Paused ones do not count."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a run's progress until it is over. Exits with 0 only if it succeeded, or stopped at a limit."""
    if everything == (run is not None):
        raise BadInput("either name a run, or give --all")
    service = client()
    if run is None:
        _wait_for_all(service, as_json)
        return
    sweep = service.find_sweep(run)
    if sweep:
        sweep_views.wait_for(service, sweep, as_json)
        return
    current = service.show(run)
    _require_progress(current)
    _wait_for(service, current, as_json)


def _wait_for_all(service: Client, as_json: bool) -> None:
    for pause in pauses(0.1):
        status = service.status(1000)
        paused = {each.id for each in status.paused}
        for each in status.queued:  # what follows a paused run is held with it
            paused |= {each.id} if paused.intersection(each.after) else set()
        if not status.running and status.totals.waiting <= len(paused) - len(status.paused):
            break
        if is_service_down():
            raise ServiceUnreachable("the service is not running; its runs go on after `raytrain up`")
        time.sleep(2 * pause)
    if as_json:
        print_json(status.totals)
    else:
        say(totals_line(status.totals))


def _require_progress(run: RunDetail) -> None:
    if not run.state.is_final and is_service_down():
        raise ServiceUnreachable(f"the service is not running; run {run.id} goes on after `raytrain up`")


def _wait_for(service: Client, run: RunDetail, as_json: bool) -> None:
    from raytrain_cli.views.progress import follow_run

    try:
        run = follow_run(service.watch(run.id))
    except KeyboardInterrupt:
        tell(f"\nDetached; the run goes on. Come back with: raytrain wait {run.id}")
        raise typer.Exit(INTERRUPTED) from None
    except ServiceUnreachable:
        _require_progress(run)
        raise
    diagnosis = service.diagnosis(run.id)
    scores = service.scores(run.id)
    made_by = service.provenance(run.id)
    if as_json:
        print_json(_described(run, diagnosis, service.checkpoints(run.id), scores, made_by))
    elif run.state in FINISHED_WELL:
        say(run_views.outcome(run))
        print_warnings(diagnosis.findings)
        if made_by.reproduction:
            say(f"{made_by.reproduction.message[0].upper()}{made_by.reproduction.message[1:]}.")
        print_scores(scores, is_one_run=run.kind == TRAINING)
        if run.kind == TRAINING:
            say(f'Next: raytrain sample {run.id} "a prompt", or raytrain export {run.id} FOLDER')
    if run.state not in FINISHED_WELL:
        tell(run_views.outcome(run))
        raise typer.Exit(1)


@commands.command()
def show(run: RunName, as_json: Json = False) -> None:
    """Show one run, with its history and its findings, or one sweep."""
    service = client()
    sweep = service.find_sweep(run)
    if sweep:
        (print_json if as_json else sweep_views.print_sweep)(sweep)
        return
    found = service.show(run)
    diagnosis = service.diagnosis(found.id)
    checkpoints = service.checkpoints(found.id)
    scores = service.scores(found.id)
    made_by = service.provenance(found.id)
    if as_json:
        print_json(_described(found, diagnosis, checkpoints, scores, made_by))
    else:
        run_views.print_run(found, checkpoints)
        if made_by.lineage:
            say("\nLineage")
            print_fields((one_line(each.relation), str(each)) for each in made_by.lineage)
        facts = made_by.facts()
        if facts:
            say("\nProvenance")
            print_fields(facts)
        print_scores(scores, is_one_run=found.kind == TRAINING)
        print_findings(diagnosis.findings)


def _described(
    run: RunDetail, diagnosis: Diagnosis, checkpoints: Checkpoints, scores: Scores, made_by: Provenance
) -> dict[str, object]:
    return (
        vars(run)
        | vars(scores)
        | {"checkpoints": checkpoints, "findings": diagnosis.findings, "provenance": made_by}
    )


@commands.command()
def metrics(run: RunName, as_json: Json = False) -> None:
    """Print a run's curve as CSV: every logged step. Of a sweep, every member's, with a column `run`."""
    service = client()
    sweep = service.find_sweep(run)
    curves = (
        {each.id: service.metrics(each.id) for each in sweep.runs} if sweep else {"": service.metrics(run)}
    )
    records = [({"run": own} if sweep else {}) | record for own, curve in curves.items() for record in curve]
    if as_json:
        print_json(records)
        return
    found = {"step", "loss"}.union(*records)
    leading = ["run"] * bool(sweep) + ["stage"] * ("stage" in found)
    names = leading + in_catalogue_order(found - {"run", "stage"})
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(spreadsheet_text, names))
    for record in records:
        writer.writerow("nan" if record.get(name, "") is None else record.get(name, "") for name in names)


@commands.command()
def logs(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run is over.")] = False,
    as_json: Json = False,
) -> None:
    """Print a run's log."""
    lines = client().logs(run, follow=follow and not is_service_down())
    if as_json:
        print_json(list(lines))
        return
    for line in lines:
        say(f"{fmt.moment(line.at)}  {line.text}")
