"""`compare` and `fit`."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from raytrain.client import Client
from raytrain.errors import BadInput
from raytrain.types.comparisons import Comparison
from raytrain.utils.formatting import storable
from raytrain_cli.connect import client
from raytrain_cli.options import Json
from raytrain_cli.output import one_line, print_json, say, tell

commands = typer.Typer()
Runs = Annotated[
    list[str], typer.Argument(metavar="RUN...|SWEEP", help="Ids or names. A sweep stands for its members.")
]
Image = Annotated[Path | None, typer.Option(metavar="FILE", help="Save the plot as .png, .svg or .pdf.")]


@commands.command()
def compare(
    runs: Runs,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            help="A column: any logged metric, or a score such as arc_easy/acc. May be repeated. The first "
            "ranks, as max:NAME or min:NAME if its name does not tell. Default: the validation.",
        ),
    ] = None,
    form: Annotated[
        Literal["csv", "markdown", "latex"] | None,
        typer.Option("--format", help="Print only the table: csv, markdown or latex.", case_sensitive=False),
    ] = None,
    image: Image = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            "--label", help="RUN=TEXT names that run's row in the table and the plot. May be repeated."
        ),
    ] = None,
    title: Annotated[str | None, typer.Option(help="The plot's title.")] = None,
    axis: Annotated[
        Literal["tokens", "step", "flops", "seconds"] | None,
        typer.Option("--x", help="What the plot has along x: tokens, step, flops or seconds."),
    ] = None,
    log_x: Annotated[bool, typer.Option("--log-x", help="A logarithmic x axis.")] = False,
    log_y: Annotated[bool, typer.Option("--log-y", help="A logarithmic y axis.")] = False,
    y_range: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="The y axis's ends.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how runs differ, and whether one is better by more than noise."""
    from raytrain_cli.views.comparisons import show_comparison

    kind = _kind_of(image)
    service = client()
    if form and as_json:
        raise BadInput("give --format or --json, not both")
    if not image and (title or axis or log_x or log_y or y_range):
        raise BadInput("--title, --x, --log-x, --log-y and --y-range are for --image")
    if y_range and not (0 if log_y else -math.inf) < y_range[0] < y_range[1] < math.inf:
        raise BadInput(f"--y-range takes a number{' above 0' * log_y}, and then a higher one")
    comparison = service.compare(*runs, metric=metrics)
    names = _names(service, comparison, labels or [])
    if form:
        from raytrain_cli.views.papers import table_of

        say(table_of(comparison, form, names))
        for note in comparison.notes:
            tell(f"note: {one_line(note)}")
        if comparison.verdict.kind != "refused":
            tell(one_line(comparison.verdict.message))
    else:
        (print_json if as_json else show_comparison)(comparison)
    if image:
        from raytrain.experiments.pictures import Look, comparison_picture

        _save(image, comparison_picture(comparison, kind, Look(title, names, axis, log_x, log_y, y_range)))
    if comparison.verdict.kind == "refused":
        raise BadInput(comparison.verdict.message)


@commands.command()
def fit(
    runs: Runs,
    parameters: Annotated[
        str | None, typer.Option(metavar="N", help="With --tokens: predict a run of this size, as in 50M.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(metavar="D", help="The predicted run's budget.")] = None,
    compute: Annotated[
        float | None, typer.Option(metavar="FLOPS", help="Find the best size for this much, as in 1e18.")
    ] = None,
    image: Image = None,
    as_json: Json = False,
) -> None:
    """Fit the loss against parameters and tokens, and predict larger runs."""
    from raytrain_cli.views.comparisons import show_fit

    kind = _kind_of(image)
    fitted = client().fit(*runs, parameters=parameters, tokens=tokens, compute=compute)
    (print_json if as_json else show_fit)(fitted)
    if image:
        from raytrain.experiments.pictures import fit_picture

        _save(image, fit_picture(fitted, kind))
    if fitted.refusal:
        raise BadInput(f"these points cannot support a fit: {fitted.refusal}")


def _names(service: Client, comparison: Comparison, labels: list[str]) -> list[str]:
    """By run, since the rows come in the order of their scores."""
    rows = {run: number for number, row in enumerate(comparison.rows) for run in row.runs}
    names = [row.label for row in comparison.rows] if labels else []
    for run, equals, text in (label.partition("=") for label in labels):
        if not equals or (found := service.show(run).id) not in rows:
            raise BadInput(f'--label takes RUN=TEXT, with one of these runs, not "{run}{equals}{text}"')
        names[rows[found]] = storable(text)
    return names


def _kind_of(image: Path | None) -> str:
    kind = image.suffix[1:].lower() if image else ""
    if image and kind not in ("png", "svg", "pdf"):
        raise BadInput(f'--image takes a file that ends in .png, .svg or .pdf, not "{image}"')
    if image and not image.parent.is_dir():
        raise BadInput(f"--image: there is no folder {image.parent}")
    return kind


def _save(image: Path, content: bytes) -> None:
    image.write_bytes(content)
    tell(f"Saved the plot as {image}")
