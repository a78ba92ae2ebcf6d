"""`cache ls`, `cache build` and `cache rm`."""

import time
from typing import Annotated

import typer

from raytrain.client import Client
from raytrain.client.base import POLL_SECONDS
from raytrain.errors import BadInput, RaytrainError
from raytrain.types.status import CacheBuild, CacheEntry
from raytrain.utils import formatting as fmt
from raytrain_cli.commands.specs import checked_spec
from raytrain_cli.connect import client, started_client, upload_progress
from raytrain_cli.options import Json, Overrides, SpecPath
from raytrain_cli.output import INTERRUPTED, print_json, say, tell
from raytrain_cli.views.status import print_cache

commands = typer.Typer(help="The token cache.", no_args_is_help=True)


@commands.command()
def ls(as_json: Json = False) -> None:
    """List the entries, most recently used first."""
    _print(client().cache(), as_json)


def _print(entries: list[CacheEntry], as_json: bool) -> None:
    if as_json:
        print_json(entries)
    elif entries:
        print_cache(entries)
    else:
        say("The cache is empty.")


@commands.command()
def build(
    spec: SpecPath,
    overrides: Overrides = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="The sources to their ends, not only what it trains on.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Tokenize a spec's data without training."""
    loaded = checked_spec(spec, overrides)
    service = started_client()
    with upload_progress() as progress:
        begun = service.build_cache(loaded, whole=whole, progress=progress)
    try:
        ended = _follow(service, begun)
    except KeyboardInterrupt:
        tell("\nDetached; the build goes on. `raytrain cache ls` shows it, and `raytrain cache rm` ends it.")
        raise typer.Exit(INTERRUPTED) from None
    if ended.state == "failed":
        raise RaytrainError(ended.reason)
    _print(_entries_of(service, ended), as_json)


def _entries_of(service: Client, build: CacheBuild) -> list[CacheEntry]:
    return [entry for entry in service.cache() if entry.key in build.keys]


def _follow(service: Client, build: CacheBuild) -> CacheBuild:
    from raytrain_cli.views.progress import Moment, showing

    with showing() as show:
        while build.state == "building":
            entries = _entries_of(service, build)
            text = build.reason or "waiting for the token cache"
            target = sum(entry.target or 0 for entry in entries) if all(e.target for e in entries) else 0
            done = sum(entry.tokens for entry in entries) / target if target else None
            show(Moment(text.split(":")[0], text if done is None else f"{text} ({done:.0%})", done))
            time.sleep(POLL_SECONDS)
            build = service.show_cache_build(build.id)
    return build


@commands.command()
def rm(
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY]...", help="Keys, or their starts.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every entry that nothing needs.")] = False,
    as_json: Json = False,
) -> None:
    """Remove entries. One that an unfinished run needs is refused."""
    if bool(keys) == everything:
        raise BadInput("either name the entries, or give --all")
    service = client()
    removed = [
        service.remove_cache_entry(key) for key in keys or [e.key for e in service.cache() if not e.in_use]
    ]
    if as_json:
        print_json(removed)
    else:
        freed = fmt.size(sum(entry.bytes for entry in removed))
        say(f"Removed {len(removed):,} {'entry' if len(removed) == 1 else 'entries'}, which held {freed}.")
