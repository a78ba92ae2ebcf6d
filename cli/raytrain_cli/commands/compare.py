"""`compare` and `fit`."""

from pathlib import Path
from typing import Annotated

import typer

from raytrain.errors import BadInput
from raytrain_cli.connect import client
from raytrain_cli.options import Json, Metric
from raytrain_cli.output import print_json, tell

commands = typer.Typer()
Runs = Annotated[
    list[str], typer.Argument(metavar="RUN...|SWEEP", help="Ids or names. A sweep stands for its members.")
]
Image = Annotated[Path | None, typer.Option(metavar="FILE", help="Save the plot as .png, .svg or .pdf.")]


@commands.command()
def compare(runs: Runs, metric: Metric = None, image: Image = None, as_json: Json = False) -> None:
    """Show how runs differ, and whether one is better by more than noise."""
    from raytrain_cli.views.comparisons import show_comparison

    kind = _kind_of(image)
    comparison = client().compare(*runs, metric=metric)
    (print_json if as_json else show_comparison)(comparison)
    if image:
        from raytrain.experiments.pictures import comparison_picture

        _save(image, comparison_picture(comparison, kind))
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
