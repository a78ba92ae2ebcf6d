"""`train`: from files and a time to a model, with no spec to write."""

import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raytrain.client import Client
from raytrain.errors import BadInput, RaytrainError
from raytrain.types.lifecycle import FINISHED_WELL
from raytrain.utils import formatting as fmt
from raytrain_cli.commands.runs import announce
from raytrain_cli.commands.specs import check_files
from raytrain_cli.connect import started_client, upload_progress
from raytrain_cli.options import Json, Owner
from raytrain_cli.output import say, tell
from raytrain_cli.views import runs as run_views

if TYPE_CHECKING:
    from raytrain.experiments.sizing import Choice
    from raytrain.spec import Spec

commands = typer.Typer()
PROBE_STEPS = 12
SAMPLE_TOKENS = 100


@commands.command()
def train(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Text files, or folders of them.")],
    time: Annotated[str, typer.Option(help="The most time to train, such as 90s, 5m or 1h.")],
    prompt: Annotated[str, typer.Option(help="The start of the text that is sampled at the end.")] = "",
    spec: Annotated[
        Path | None, typer.Option(help="Where to write the spec. Default: a new file, named after the text.")
    ] = None,
    user: Owner = None,
    as_json: Json = False,
) -> None:
    """Train a model on text. Its size follows from the text, the time and the machine's speed."""
    from raytrain.data.estimate import estimate
    from raytrain.experiments import sizing
    from raytrain.spec import load_spec

    if spec and spec.exists():
        raise BadInput(f"{spec} exists already; name another file")
    sources = [os.path.normpath(file.absolute()) for file in files]
    first_guess = load_spec(sizing.values_for(sources, 2, 64, seconds=1), [f"train.time={time}"])
    check_files(first_guess)
    seconds = first_guess.spec.train.time or 0
    text_tokens = sum(source.available_tokens or 0 for source in estimate(first_guess.spec).sources)
    if not text_tokens:
        raise BadInput("these files hold no text")

    service = started_client()
    _measure_the_speed(service, sources, seconds, text_tokens, user)
    choice = _choose(service, sources, seconds, text_tokens)
    path = spec or _new_path(files[0])
    _write_spec(path, _values_of(choice, sources, path.absolute().parent, prompt))
    tell(_reasons(choice, seconds, text_tokens))
    tell(f"Wrote {path}. `raytrain submit {path}` trains it again, with any changes that you make.")
    with upload_progress() as progress:
        run = service.submit(path, owner=user, progress=progress)
    announce(service, run, wait=True, as_json=as_json)
    samples = service.insight(run.id).samples
    if samples and not as_json:
        say(f"\n{max(samples, key=lambda sample: sample.step).text}")


def _choose(service: Client, sources: list[str], seconds: float, text_tokens: int) -> "Choice":
    from raytrain.experiments import sizing

    troubles: list[str] = []

    def speed_of(spec: "Spec") -> float | None:
        outlook = service.outlook(spec.to_json())
        troubles.extend(outlook.troubles)
        return None if outlook.troubles else outlook.tokens_per_second

    sizes = sizing.sizes_of(sources, seconds, speed_of)
    if not sizes:
        raise BadInput(f"not even the smallest model fits: {troubles[0]}")
    return sizing.choose(sizes, seconds, text_tokens)


def _measure_the_speed(
    service: Client, sources: list[str], seconds: float, text_tokens: int, owner: str | None
) -> None:
    """With a short run of the size that an assumed speed suggests, unless the service has measured one."""
    from raytrain.experiments.sizing import values_for
    from raytrain.spec import parse_spec

    size = _choose(service, sources, seconds, text_tokens).size
    values = values_for(sources, size.layers, size.hidden, seconds)
    if service.outlook(parse_spec(values).to_json()).is_measured:
        return
    tell("Measuring the machine's speed with a short run.")
    values["name"] = "speed-probe"
    # It has the batch of the whole time, on which the speed depends, and stops early.
    values["stop"] = {"steps": PROBE_STEPS}
    values["train"] |= {"log_every": 4, "compile": False, "eval_batches": 1, "sample_tokens": 0}
    with upload_progress() as progress:
        probe = service.submit(values, owner=owner, progress=progress)
    ended = service.wait(probe.id)
    if ended.state not in FINISHED_WELL:
        raise RaytrainError(run_views.outcome(ended))


def _values_of(choice: "Choice", sources: list[str], folder: Path, prompt: str) -> dict[str, Any]:
    from raytrain.experiments.sizing import values_for

    paths = [
        str(Path(each).relative_to(folder)) if Path(each).is_relative_to(folder) else each for each in sources
    ]
    values = values_for(paths, choice.size.layers, choice.size.hidden, choice.seconds)
    minutes, rest = divmod(choice.seconds, 60)
    values["train"] = {
        "time": f"{choice.seconds:g}s" if rest else f"{minutes:g}m",
        "sample_tokens": SAMPLE_TOKENS,
    }
    if prompt:
        values["train"]["sample_prompt"] = prompt
    return values


def _new_path(text: Path) -> Path:
    stem = text.absolute().name.partition(".")[0] or "model"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(Path(f"{name}.yaml") for name in names if not Path(f"{name}.yaml").exists())


def _write_spec(path: Path, values: dict[str, Any]) -> None:
    from raytrain.spec.yaml_text import write_yaml

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(write_yaml(values), encoding="utf-8")


def _reasons(choice: "Choice", offered_seconds: float, text_tokens: int) -> str:
    size = choice.size
    reasons = (
        f"The text has about {fmt.count(text_tokens)} tokens. A model of {fmt.plural(size.layers, 'layer')} "
        f"of width {size.hidden} gets through about {fmt.count(choice.tokens)} "
        f"in {fmt.duration(choice.seconds)}."
    )
    if choice.seconds < offered_seconds:
        reasons += " More time would only repeat the text, and the model would memorise it."
    return reasons
