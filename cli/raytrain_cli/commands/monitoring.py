"""`doctor`, `watch` and `open`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from raytrain.errors import BadInput, NotFound, ServiceUnreachable
from raytrain.types.findings import Severity
from raytrain.types.sweeps import Sweep
from raytrain_cli.connect import client, is_service_down, started_client
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say
from raytrain_cli.views import sweeps as sweep_views
from raytrain_cli.views.diagnosis import print_diagnosis

commands = typer.Typer()
_HELP = "A run's id or name, or another trainer's log."


def _file_or_run(given: str) -> Path | str:
    """A file comes before a run of the same name. A folder counts if Trainer left its state in it."""
    for path in (Path(given), Path(given, "trainer_state.json")):
        if len(given) < 250 and path.exists() and not path.is_dir():
            return path
    try:
        return client().show(given).id
    except NotFound:
        raise NotFound(f'there is no file "{given}", and no run has that id or name') from None
    except ServiceUnreachable:
        if is_service_down():
            raise NotFound(f'there is no file "{given}", and there are no runs yet') from None
        raise


def _sweep_named(name: str) -> Sweep | None:
    with suppress(ServiceUnreachable):
        return client().find_sweep(name)
    return None


@commands.command()
def doctor(
    subject: Annotated[str, typer.Argument(metavar="RUN|FILE", help=_HELP)],
    everything: Annotated[bool, typer.Option("--all", help="Show every metric.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if a finding is an error.")] = False,
    as_json: Json = False,
) -> None:
    """Say whether a run is healthy, and what to do if it is not."""
    from raytrain.diagnose.logs import read_log
    from raytrain.diagnose.report import diagnose

    found = _file_or_run(subject)
    diagnosis = diagnose(read_log(found)) if isinstance(found, Path) else client().diagnosis(found)
    if as_json:
        print_json(diagnosis)
    else:
        print_diagnosis(diagnosis, everything)
    if check and any(finding.severity is Severity.ERROR for finding in diagnosis.findings):
        raise typer.Exit(1)


@commands.command()
def watch(subject: Annotated[str | None, typer.Argument(metavar="[RUN|FILE]", help=_HELP)] = None) -> None:
    """A live dashboard of the queue, of one run, or of a log as it grows."""
    if subject and not Path(subject[:250]).exists() and (sweep := _sweep_named(subject)):
        sweep_views.wait_for(client(), sweep, as_json=False)
        return
    found = None if subject is None else _file_or_run(subject)
    if found is None:
        client().status()
    if not sys.stdout.isatty():
        raise BadInput("watch needs a terminal; `raytrain status` and `raytrain doctor` print text")
    from raytrain_cli.dashboard.app import Dashboard

    Dashboard(found).run()


@commands.command("open")
def open_page(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Go straight to this run.")] = None,
    browser: Annotated[bool, typer.Option(help="--no-browser only prints the link.")] = True,
    as_json: Json = False,
) -> None:
    """Open the web page in a browser, signed in. The service is started if none runs."""
    import webbrowser
    from urllib.parse import urlencode

    service = started_client()
    wanted = {"user": service.own_name()}
    if run is not None:
        wanted |= {"sweep": sweep.id} if (sweep := service.find_sweep(run)) else {"run": service.show(run).id}
    url = f"{service.sign_in_url()}&{urlencode(wanted)}"
    if as_json:
        print_json({"url": url})
        return
    say(f"This link signs one browser in, within five minutes:\n{url}")
    if browser:
        webbrowser.open(url)
