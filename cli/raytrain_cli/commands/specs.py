"""`init`, and the checks that a spec gets before a service sees it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain_cli.connect import is_remote, is_service_down
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say

if TYPE_CHECKING:
    from raytrain.spec import Spec, SpecFile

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


def check_files(loaded: "SpecFile") -> None:
    from raytrain.data.sources.held_out_files import check_something_is_left
    from raytrain.data.sources.listing import check_local_files

    with loaded.origins.tracing():
        check_local_files(loaded.spec)
        check_something_is_left(loaded.spec)


def may_name_a_run(spec: "Spec") -> bool:
    has_runs = is_remote() or Home.default().store_file.exists()
    models = filter(None, (spec.model.base, spec.distill and spec.distill.teacher))
    return has_runs and bool(spec.checkpoint.start or any("/" not in name for name in models))


def checked_spec(path: Path, overrides: list[str] | None, *, has_files: bool = True) -> "SpecFile":
    """A bad spec is refused before a service is started for it."""
    from raytrain.spec import load_spec

    if path.suffix in (".py", ".sh"):
        program = "python" if path.suffix == ".py" else "sh"
        raise BadInput(
            f"{path} is a script, not a spec. Queue it with: raytrain run --gpus 1 -- {program} {path}"
        )
    loaded = load_spec(path, overrides or ())
    if has_files and is_service_down():
        check_files(loaded)
    return loaded
