"""`init` and `plan`. Neither needs a service."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raytrain import words
from raytrain.errors import BadInput
from raytrain_cli.connect import is_service_down
from raytrain_cli.options import Json, Overrides, SpecPath
from raytrain_cli.output import print_fields, print_json, print_table, say, tell

if TYPE_CHECKING:
    from raytrain.spec import SpecFile

commands = typer.Typer()
SCHEMA_FILE = "raytrain.schema.json"


@commands.command()
def init(
    path: Annotated[Path, typer.Argument(metavar="[FILE]", help="Where to write it.")] = Path("spec.yaml"),
    as_json: Json = False,
) -> None:
    """Write a commented starter spec, and a JSON Schema for editors."""
    from importlib.resources import files

    from raytrain.spec import Spec

    path = path / "spec.yaml" if path.is_dir() else path
    if path.exists():
        raise BadInput(f"{path} exists already; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(files("raytrain.spec").joinpath("starter.yaml").read_bytes())
    schema = path.with_name(SCHEMA_FILE)
    schema.write_text(json.dumps(Spec.model_json_schema(), indent=2) + "\n")
    if as_json:
        print_json({"spec": str(path), "schema": str(schema)})
    else:
        say(f"Wrote {path} and {schema}. Train it with: raytrain submit {path} --wait")


@commands.command()
def plan(spec: SpecPath, overrides: Overrides = None, as_json: Json = False) -> None:
    """Show what a spec would cost, and all of its defaults."""
    from raytrain.data.estimate import estimate
    from raytrain.spec import cost, load_spec
    from raytrain.spec.yaml_text import write_yaml

    loaded = load_spec(spec, overrides or ())
    if not (loaded.written.get("model") or {}).get("vocab"):
        _check_files(loaded)
    with loaded.origins.tracing():
        data = estimate(loaded.spec)
    resolved, parameters = data.spec, cost.parameters(data.spec)
    steps, tokens = resolved.train.steps, resolved.total_tokens
    flops = cost.flops_per_step(resolved) * steps
    if as_json:
        numbers = {"parameters": parameters, "steps": steps, "tokens": tokens, "flops": flops}
        print_json(numbers | {"sources": data.sources, "warnings": data.warnings, "spec": resolved.to_json()})
        return
    say(write_yaml(resolved.to_json()))
    print_fields(
        [
            ("parameters", f"{parameters:,}"),
            ("steps", f"{steps:,}, each of {resolved.tokens_per_step:,} tokens"),
            ("tokens", f"{tokens:,} ({tokens / parameters:,.2f} for each parameter)"),
            ("arithmetic", f"{flops:.2e} FLOPs"),
        ]
    )
    say()
    print_table(
        ["~source", ">tokens drawn", ">it has about", ">epochs"],
        [
            [each.name, words.count(each.tokens), words.count(each.available_tokens), _epochs(each.epochs)]
            for each in data.sources
        ],
    )
    for warning in data.warnings:
        tell(f"warning: {warning}")


def _epochs(epochs: float | None) -> str:
    return "-" if epochs is None else f"{epochs:,.2f}"


def _check_files(loaded: "SpecFile") -> None:
    from raytrain.data.listing import check_local_files

    with loaded.origins.tracing():
        check_local_files(loaded.spec.data)


def checked_spec(path: Path, overrides: list[str] | None) -> "SpecFile":
    """A bad spec is refused before a service is started for it."""
    from raytrain.spec import load_spec

    loaded = load_spec(path, overrides or ())
    if is_service_down():
        _check_files(loaded)
    return loaded
