"""A run's model: as a folder, and as text."""

import math
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from raytrain.errors import BadInput
from raytrain_cli.connect import client
from raytrain_cli.options import Json, RunName
from raytrain_cli.output import print_json, say, tell

commands = typer.Typer()


@commands.command()
def export(
    run: RunName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if it is not there.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is in DIR.")] = False,
    as_json: Json = False,
) -> None:
    """Write a run's model as a folder that transformers loads."""
    service = client()
    found = service.show(run)
    step = service.export(found.id, folder, overwrite=overwrite)
    _note_if_unfinished(step, found.total_steps)
    if as_json:
        print_json({"id": found.id, "step": step, "path": str(folder.resolve())})
    else:
        say(f"Exported step {step:,} of run {found.id} to {folder}")


@commands.command()
def sample(
    run: RunName,
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", help="The text to go on from.")] = "",
    tokens: Annotated[int, typer.Option(min=1, max=100_000, help="The most to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="For a repeatable text.")] = None,
    as_json: Json = False,
) -> None:
    """Go on from a prompt with a run's model, on this machine's CPU."""
    if math.isnan(temperature):
        raise BadInput("--temperature must be a number")
    service, prompt = client(), prompt.encode(errors="replace").decode()
    found = service.show(run)
    with tempfile.TemporaryDirectory(prefix="raytrain-sample-") as folder:
        step = service.export(found.id, folder)
        from raytrain.training import sampling

        completion = sampling.sample(Path(folder), prompt, tokens=tokens, temperature=temperature, seed=seed)
    _note_if_unfinished(step, found.total_steps)
    if as_json:
        print_json(
            {
                "id": found.id,
                "step": step,
                "prompt": prompt,
                "completion": completion,
                "text": prompt + completion,
            }
        )
    else:
        say(prompt + completion)


def _note_if_unfinished(step: int, total_steps: int) -> None:
    if step < total_steps:
        tell(f"note: this is the checkpoint of step {step:,} of {total_steps:,}")
