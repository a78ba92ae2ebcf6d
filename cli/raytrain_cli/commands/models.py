"""A run's model: as a folder, as text, and on the Hub."""

import math
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from raytrain.client.models import run_or_origin
from raytrain.errors import BadInput
from raytrain.types.runs import Quantization, Run, RunDetail, gguf_name
from raytrain.utils.formatting import storable
from raytrain.utils.scratch import scratch_folder
from raytrain_cli.connect import client
from raytrain_cli.options import Best, Json, ModelName, RunName, Step, checkpoint_of
from raytrain_cli.output import print_json, say, tell
from raytrain_cli.views.runs import hub_line

commands = typer.Typer()
GGUF_HEADER_BYTES = 2**25  # The largest vocabularies take a third of this.
Quant = Annotated[
    Quantization | None, typer.Option(help="Of the GGUF file. Default: f16.", case_sensitive=False)
]
Format = Literal["transformers", "gguf"]


@commands.command()
def export(
    run: RunName,
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="It is made if it is not there. FILE.gguf is a GGUF file."),
    ],
    step: Step = None,
    best: Best = False,
    form: Annotated[
        Format | None,
        typer.Option(
            "--format",
            help="gguf writes one file, for llama.cpp. Default: by DIR's name.",
            case_sensitive=False,
        ),
    ] = None,
    quant: Quant = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Only LoRA's adapter, for peft.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is in DIR.")] = False,
    as_json: Json = False,
) -> None:
    """Write a run's model as a folder that transformers loads, or as a GGUF file."""
    service = client()
    found = service.show(run)
    at = checkpoint_of(step, best)
    is_named_gguf = folder.suffix.lower() == ".gguf"
    if is_named_gguf and form == "transformers":
        raise BadInput(f"{folder} is the name of a GGUF file, and --format transformers writes a folder")
    gguf = _gguf("gguf" if is_named_gguf else form, quant)
    if gguf and is_named_gguf and not folder.is_dir():
        if folder.exists() and not overwrite:
            raise BadInput(f"{folder} exists: choose another name, or --overwrite")
        with scratch_folder(folder.resolve().parent) as scratch:
            step = service.export(found.id, scratch, step=at, adapter=adapter, gguf=gguf)
            (scratch / gguf_name(gguf)).replace(folder)
    else:
        step = service.export(found.id, folder, step=at, adapter=adapter, overwrite=overwrite, gguf=gguf)
        folder = folder / gguf_name(gguf) if gguf else folder
    _note_if_unfinished(step, found, at)
    if as_json:
        print_json({"id": found.id, "step": step, "path": str(folder.resolve())})
    else:
        say(f"Exported step {step:,} of run {found.id} to {folder}")
        if gguf:
            say(f"Run it with: {shlex.join(_llama_cpp_command(folder))}")


@commands.command()
def sample(
    run: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", help="The text to go on from.")] = "",
    tokens: Annotated[int, typer.Option(min=1, max=100_000, help="The most to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="For a repeatable text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Ask the prompt through the chat template.")] = False,
    step: Step = None,
    best: Best = False,
    as_json: Json = False,
) -> None:
    """Go on from a prompt with a model, on this machine's CPU."""
    if math.isnan(temperature):
        raise BadInput("--temperature must be a number")
    prompt = storable(prompt)
    at = checkpoint_of(step, best)
    found = run_or_origin(run, lambda name: client().show(name), has_a_step=at is not None)
    with scratch_folder() as folder:
        step = _put_model(found, at, folder)
        from raytrain.training.inference import sampling

        with redirect_stdout(sys.stderr):  # what the model's own code prints is not its text
            completion = sampling.sample(
                folder, prompt, tokens=tokens, temperature=temperature, seed=seed, chat=chat
            )
    text = completion if chat else prompt + completion
    if as_json:
        print_json(
            {
                "id": found if isinstance(found, str) else found.id,
                "step": step,
                "prompt": prompt,
                "completion": completion,
                "text": text,
            }
        )
    else:
        say(text)


@commands.command()
def publish(
    run: RunName,
    repo: Annotated[
        str, typer.Argument(metavar="REPO", help="Such as user/my-model. It is made if need be.")
    ],
    private: Annotated[
        bool, typer.Option("--private/--public", help="Whether only you can see it, or anybody.")
    ] = True,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Add a file of the run's own code that its functions do not import."
        ),
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", help="gguf adds a file for llama.cpp.", case_sensitive=False)
    ] = "transformers",
    quant: Quant = None,
    as_json: Json = False,
) -> None:
    """Put a run's model on the Hugging Face Hub, with a card: in private, unless you say --public."""
    published = client().publish(run, repo, private=private, gguf=_gguf(form, quant), include=include or ())
    if as_json:
        print_json(vars(published) | {"url": published.hub_url})
    else:
        visibility = "private" if published.hub_private else "public"
        say(f"Published run {published.id}, in {visibility}, at {published.hub_url}")
    for other in published.hub_others:
        tell(f"note: this run is also at {hub_line(other, published)}")


@commands.command()
def files(
    run: RunName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if it is not there.")],
    as_json: Json = False,
) -> None:
    """Fetch a run's TensorBoard events and profiler traces, or what an --anywhere command wrote."""
    paths = [str(path) for path in client().fetch_files(run, folder)]
    if as_json:
        print_json({"paths": paths})
    else:
        say("\n".join(paths))


def _put_model(found: RunDetail | str, at: int | Literal["best"] | None, folder: Path) -> int | None:
    """Returns its step, if it is a run's. No other model's code is taken."""
    if isinstance(found, str):
        from raytrain.data.base_models import ModelOrigin
        from raytrain.evaluation.model_folders import copy_model

        origin = ModelOrigin.pinned(found)
        copy_model(found, origin, folder, any_family=True, may_link=True)
        return None
    step = client().export(found.id, folder, step=at)
    if found.spec["model"].keys() & {"factory", "patch", "inherited"}:
        tell(f"note: this runs the model's own code, which {found.owner} submitted")
    _note_if_unfinished(step, found, at)
    return step


def _llama_cpp_command(file: Path) -> list[str]:
    """llama-cli always chats, and would wrap a base model's prompt in a template that it has never seen."""
    with file.open("rb") as opened:
        is_chat_model = b"tokenizer.chat_template" in opened.read(GGUF_HEADER_BYTES)
    if is_chat_model:
        return ["llama-cli", "-m", str(file)]
    return ["llama-completion", "-m", str(file), "-n", "100", "-p", "Once upon a time"]


def _gguf(form: str | None, quant: Quantization | None) -> Quantization | None:
    if quant and form != "gguf":
        raise BadInput("--quant is for --format gguf")
    return quant or ("f16" if form == "gguf" else None)


def _note_if_unfinished(step: int, run: Run, at: object) -> None:
    if at is None and step != run.last_step:
        tell(
            f"note: this is the checkpoint of step {step:,}"
            + (f" of {run.last_step:,}" if run.last_step else "")
        )
