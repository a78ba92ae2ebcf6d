"""`up`, `down` and `status`."""

from pathlib import Path
from typing import Annotated

import typer

from raytrain.client.destination import destination
from raytrain.errors import BadInput, ServiceUnreachable
from raytrain.home import Home
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import client, is_service_down
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say, tell
from raytrain_cli.views.status import MAX_WAITING, archive_line, archive_warnings, print_status

commands = typer.Typer()


def _own_home() -> Home:
    chosen = destination(Home.default())
    if chosen:
        raise BadInput(f"{chosen.origin} points at {chosen.url}, so you have no service of your own")
    return Home.default()


@commands.command()
def up(
    cpus: Annotated[int | None, typer.Option(min=0, max=4096, help="Cores to use. Default: all.")] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=0, max=64, help="GPUs to use. Default: all. Without any, they are logical."),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help='Join a Ray cluster that this machine is a node of: HOST:PORT or "auto".'),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The API's port. Default: a free one.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1, this machine alone.")
    ] = None,
    archive: Annotated[
        str | None,
        typer.Option(
            envvar="RAYTRAIN_ARCHIVE",
            help='A folder or s3:// URL that keeps every run, or "none". Default: as it last was.',
        ),
    ] = None,
    autoscaling_config: Annotated[
        Path | None,
        typer.Option(help="Ray's list of the nodes that it may add. Default: that of the autoscaler here."),
    ] = None,
    nodes_at: Annotated[
        str | None,
        typer.Option(metavar="IP[:PORT]", help="Let other machines join, at this one's private address."),
    ] = None,
    allow_http: Annotated[
        bool, typer.Option("--allow-http", help="Let --host take tokens from other machines without TLS.")
    ] = False,
    allow_public: Annotated[
        bool, typer.Option("--allow-public", help="Let --nodes-at open Ray's ports on a public address.")
    ] = False,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay until stopped, for containers and systemd.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Start the service, on its own Ray or on a cluster."""
    from raytrain.runtime.service import launcher

    home = _own_home()
    config = str(autoscaling_config.resolve()) if autoscaling_config else None
    if archive and archive != launcher.NO_ARCHIVE:
        from raytrain.archive.object_store import normalised

        archive = normalised(archive)
    nodes_at = f"{nodes_at}:6379" if nodes_at and ":" not in nodes_at else nodes_at
    options = launcher.Options(
        cpus,
        gpus,
        ray_address,
        port,
        config,
        host,
        archive,
        nodes_at,
        allow_http=allow_http,
        allow_public=allow_public,
    )
    service, is_new = launcher.start(home, options, tell)
    if not is_new:
        client().identity()  # The client says so if the running service is of another release.
    if service.options["archive"]:
        storage = client().status().storage
        for line in (archive_line(storage), *archive_warnings(storage)):
            tell(line)
    if as_json:
        print_json({"url": service.url, "pid": service.pid, "home": str(home.root), "started": is_new})
    else:
        say(
            f"The service is {'up' if is_new else 'running already'} at {service.url}, "
            f"with its state in {home.root}"
        )
    if foreground:
        launcher.run_in_foreground(home)


@commands.command()
def down(
    end_commands: Annotated[
        bool, typer.Option("--end-commands", help="End those too. Preemptible ones start again after `up`.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Stop the service. Specs checkpoint first, and go on after the next `up`. Commands keep running."""
    from raytrain.runtime.service import launcher

    home = _own_home()
    service = home.last_service()
    was_running = launcher.stop(home, end_commands=end_commands)
    storage = client().status().storage if service and service.options["archive"] else None
    left = storage.pending_runs if storage and storage.archive else 0
    if as_json:
        print_json({"url": service and service.url, "stopped": was_running, "pending_runs": left})
    else:
        say("The service is stopped." if was_running else "The service is not running.")
    if was_running and (going_on := launcher.count_commands(home)):
        tell(f"Still running: {fmt.plural(going_on, 'command')}. Their logs follow after the next `up`.")
    if storage and storage.archive and (left or storage.warning):
        what = f"the newest state of {fmt.plural(left, 'run')}" if left else "the newest accounts"
        tell(f"warning: the archive lacks {what}. Keep this disk: the next `up` sends it")
        for line in archive_warnings(storage):
            tell(line)


@commands.command()
def status(as_json: Json = False) -> None:
    """Show the workers, the queue, recent runs and the cache."""
    (print_json if as_json else print_status)(client().status(None if as_json else MAX_WAITING))
    if is_service_down():
        raise ServiceUnreachable("the service is not running; `raytrain up` starts it")
