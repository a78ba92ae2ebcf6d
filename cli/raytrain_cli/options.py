"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from raytrain.errors import BadInput
from raytrain.types.lifecycle import State

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="An id, the start of one, or a name.")]
SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML spec.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the spec, as in train.steps=50."),
]
Wait = Annotated[bool, typer.Option("--wait", "-w", help="Show its progress until it is over.")]
After = Annotated[
    list[str] | None,
    typer.Option("--after", help="Start only once this run or sweep has ended well. May be repeated."),
]
Owner = Annotated[
    str | None, typer.Option("--user", help="Its owner. Default: your account, RAYTRAIN_USER or your login.")
]
Step = Annotated[
    int | None, typer.Option(min=0, max=2**62, help="The checkpoint of this step. Default: the newest.")
]
Best = Annotated[bool, typer.Option("--best", help="The checkpoint with the lowest validation loss.")]
ByUser = Annotated[str | None, typer.Option("--user", help="Only this user's runs.")]
ByState = Annotated[
    list[State] | None, typer.Option("--state", help="Only runs in this state. May be repeated.")
]
ByName = Annotated[
    str | None, typer.Option("--name", help="Only runs with this name; * and ? are wildcards.")
]


def checkpoint_of(step: int | None, best: bool) -> int | Literal["best"] | None:
    if best and step is not None:
        raise BadInput("give --step or --best, not both")
    return "best" if best else step


def byte_count(text: str, option: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        raise BadInput(f'{option} takes a size such as 50GB or 500MiB, not "{text}"') from None
