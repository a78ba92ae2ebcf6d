"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from raytrain.errors import BadInput
from raytrain.types.lifecycle import State
from raytrain.types.runs import Priority
from raytrain.utils.start_times import start_time

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A run, a model's folder or a Hub id.")]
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


def _checked_start_time(given: str | None) -> str | None:
    """A bad one is refused before a service is started for it."""
    start_time(given)
    return given


At = Annotated[
    str | None,
    typer.Option(
        "--at",
        metavar="TIME",
        callback=_checked_start_time,
        help='Start no earlier than this: 22:00, "2031-05-17 22:00" or +2h.',
    ),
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

# What a command, a lease and a sweep of a command ask for.
Gpus = Annotated[float, typer.Option(help="Whole GPUs, or a share of one such as 0.25.")]
Cpus = Annotated[
    int | None, typer.Option(help="Cores. Default: 1 without a GPU, and none reserved with one.")
]
Memory = Annotated[str | None, typer.Option(help="Host memory to reserve, such as 16GB.")]
Time = Annotated[
    str | None, typer.Option("--time", help="Its limit, such as 90m or 2h. Default: the admin's.")
]
Name = Annotated[str | None, typer.Option(help="Default: its script's or its program's.")]
Level = Annotated[Priority, typer.Option("--priority", help="low, normal or high.", case_sensitive=False)]
Preemptible = Annotated[
    bool, typer.Option("--preemptible", help="It may be ended for another run, and started again later.")
]
Anywhere = Annotated[
    bool,
    typer.Option("--anywhere", help="Send a copy of this folder to any node, and run it as the service."),
]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="With --anywhere, send this too, although it would be left out."),
]
Tags = Annotated[list[str] | None, typer.Option("--tag", help="A tag to find it by. May be repeated.")]
Project = Annotated[str | None, typer.Option(help="The project that it belongs to.")]
NoCode = Annotated[
    bool, typer.Option("--no-code", help="Record neither its commit, its diff nor its source files.")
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
