"""How the cluster is shared: drains and settings."""

import re
from typing import Annotated, Literal

import typer

from raytrain.errors import BadInput
from raytrain.types.status import Settings
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import client
from raytrain_cli.options import Json, byte_count
from raytrain_cli.output import print_fields, print_json, say

commands = typer.Typer()


def _given(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


@commands.command()
def drain(
    node: Annotated[
        str, typer.Argument(metavar="NODE", help="A host name or node id, as `status` shows them.")
    ],
    gpu: Annotated[int | None, typer.Option(min=0, help="Only this GPU of the node.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Use it again.")] = False,
    as_json: Json = False,
) -> None:
    """Move runs off a node or a GPU, and start none there."""
    (print_json if as_json else _print_drained)(client().drain(node, gpu, drained=not undo))


def _print_drained(current: Settings) -> None:
    say(f"Drained: {', '.join(current.drained) or 'nothing'}")


@commands.command()
def settings(
    devices: Annotated[
        str | None, typer.Option(help='The GPUs of the service\'s machine to use: "0,2", "all" or "none".')
    ] = None,
    cache_budget: Annotated[
        str | None,
        typer.Option(
            help=f"The token cache's disk on each node. At first: {fmt.size(Settings.cache_budget_bytes)}."
        ),
    ] = None,
    min_run_seconds: Annotated[
        float | None,
        typer.Option(help=f"No run is preempted sooner. At first: {Settings.min_run_seconds:g}."),
    ] = None,
    hang_seconds: Annotated[
        float | None,
        typer.Option(help=f"A run without progress this long restarts. At first: {Settings.hang_seconds:g}."),
    ] = None,
    warm_seconds: Annotated[
        float | None,
        typer.Option(help=f"An idle worker is kept this long. At first: {Settings.warm_seconds:g}."),
    ] = None,
    share_processes: Annotated[
        bool | None,
        typer.Option(
            help="Runs of one shape that replay CUDA graphs share a process. At first: on.",
            show_default=False,
        ),
    ] = None,
    proof: Annotated[
        Literal["gpu", "always", "off"] | None,
        typer.Option(help="Where fast paths are proved; `off` keeps GPUs on the plain one. At first: gpu."),
    ] = None,
    default_time: Annotated[
        str | None, typer.Option(help="The time of a command or a lease that gives none. At first: 1d.")
    ] = None,
    max_time: Annotated[str | None, typer.Option(help="The most that one may ask for. At first: 7d.")] = None,
    grace_seconds: Annotated[
        float | None,
        typer.Option(
            help=f"Between a command's SIGTERM and its SIGKILL. At first: {Settings.grace_seconds:g}."
        ),
    ] = None,
    idle_lease: Annotated[
        str | None,
        typer.Option(
            help='A lease whose GPU idles this long is warned and ended, or "never". At first: 30m.'
        ),
    ] = None,
    webhook: Annotated[
        str | None, typer.Option(help='A URL that is told when a run ends, or "none".')
    ] = None,
    allow_http: Annotated[
        bool, typer.Option("--allow-http", help="Let --webhook be plain HTTP to another host.")
    ] = False,
    public_queue: Annotated[
        bool | None, typer.Option(help="Let anyone see the queue, without a token.", show_default=False)
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(help="Let members use a folder, s3://…, hub:ORG/NAME, hub:ORG/*, wandb or lm-eval."),
    ] = None,
    disallow: Annotated[list[str] | None, typer.Option(help="Take one of those back.")] = None,
    keep_days: Annotated[
        float | None, typer.Option(help=f"`gc` leaves what is younger. At first: {Settings.keep_days:g}.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show or change the service's settings. They outlive a restart."""
    changes: dict[str, object] = {
        **_given(
            min_run_seconds=min_run_seconds,
            hang_seconds=hang_seconds,
            warm_seconds=warm_seconds,
            keep_days=keep_days,
            public_queue=public_queue,
            default_time_seconds=default_time,
            max_time_seconds=max_time,
            grace_seconds=grace_seconds,
            idle_lease_seconds=0 if idle_lease in ("never", "0") else idle_lease,
        )
    }
    if allow or disallow:
        allowed = client().settings().allowed
        gone = [each.rstrip("/") or "/" for each in disallow or ()]
        unknown = [each for each in gone if each not in allowed]
        if unknown:
            raise BadInput(f'"{unknown[0]}" is not among what is allowed: {", ".join(allowed) or "nothing"}')
        changes["allowed"] = [each for each in allowed if each not in gone] + (allow or [])
    if share_processes is not None:
        changes["share_processes"] = share_processes
    if proof:
        changes["proof"] = proof
    if webhook is not None:
        changes["webhook"] = None if webhook in ("none", "") else webhook
        changes["webhook_allows_http"] = allow_http
    elif allow_http:
        raise BadInput("--allow-http goes with --webhook URL")
    if devices is not None:
        changes["devices"] = _device_list(devices)
    if cache_budget is not None:
        changes["cache_budget_bytes"] = byte_count(cache_budget, "--cache-budget")
    current = client().change_settings(**changes) if changes else client().settings()
    if as_json:
        print_json(current)
        return
    print_fields(
        [
            ("devices", "all" if current.devices is None else ",".join(map(str, current.devices)) or "none"),
            ("cache-budget", fmt.size(current.cache_budget_bytes)),
            ("min-run-seconds", f"{current.min_run_seconds:g}"),
            ("hang-seconds", f"{current.hang_seconds:g}"),
            ("warm-seconds", f"{current.warm_seconds:g}"),
            ("share-processes", "yes" if current.share_processes else "no"),
            ("proof", current.proof),
            ("default-time", fmt.duration(current.default_time_seconds)),
            ("max-time", fmt.duration(current.max_time_seconds)),
            ("grace-seconds", f"{current.grace_seconds:g}"),
            (
                "idle-lease",
                fmt.duration(current.idle_lease_seconds) if current.idle_lease_seconds else "never",
            ),
            ("webhook", current.webhook or "none"),
            ("public-queue", "yes" if current.public_queue else "no"),
            ("allowed", ", ".join(current.allowed) or "nothing but members' own uploads"),
            ("keep-days", f"{current.keep_days:g}"),
            ("drained", ", ".join(current.drained)),
        ]
    )


def _device_list(text: str) -> list[int] | None:
    if text in ("all", "none"):
        return None if text == "all" else []
    if not re.fullmatch(r"\d{1,4}(, ?\d{1,4})*", text):
        raise BadInput(f'--devices takes "all", "none" or numbers such as "0,2", not "{text}"')
    return sorted(set(map(int, text.split(","))))
