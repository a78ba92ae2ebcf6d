"""A run's model: as a folder, as text, and on the Hub."""

import math
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from raytrain.errors import BadInput
from raytrain.types.runs import Quantization, Run, gguf_name
from raytrain.utils.formatting import storable
from raytrain.utils.scratch import scratch_folder
from raytrain_cli.connect import client
from raytrain_cli.options import Best, Json, RunName, Step, checkpoint_of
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
        typer.Argument(metavar="DIR", help="It is made if it is not there. For GGUF, it may be FILE.gguf."),
    ],
    step: Step = None,
    best: Best = False,
    form: Annotated[
        Format, typer.Option("--format", help="gguf writes one file, for llama.cpp.", case_sensitive=False)
    ] = "transformers",
    quant: Quant = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Only LoRA's adapter, for peft.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is in DIR.")] = False,
    as_json: Json = False,
) -> None:
    """Write a run's model as a folder that transformers loads, or as a GGUF file."""
    service = client()
    found = service.show(run)
    at, gguf = checkpoint_of(step, best), _gguf(form, quant)
    if gguf and folder.suffix == ".gguf" and not folder.is_dir():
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
    run: RunName,
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", help="The text to go on from.")] = "",
    tokens: Annotated[int, typer.Option(min=1, max=100_000, help="The most to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="For a repeatable text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Ask the prompt through the chat template.")] = False,
    step: Step = None,
    best: Best = False,
    as_json: Json = False,
) -> None:
    """Go on from a prompt with a run's model, on this machine's CPU."""
    if math.isnan(temperature):
        raise BadInput("--temperature must be a number")
    service, prompt = client(), storable(prompt)
    found = service.show(run)
    with scratch_folder() as folder:
        step = service.export(found.id, folder, step=(at := checkpoint_of(step, best)))
        if found.spec["model"].keys() & {"factory", "patch", "inherited"}:
            tell(f"note: this runs the model's own code, which {found.owner} submitted")
        from raytrain.training.inference import sampling

        with redirect_stdout(sys.stderr):  # what the model's own code prints is not its text
            completion = sampling.sample(
                folder, prompt, tokens=tokens, temperature=temperature, seed=seed, chat=chat
            )
    text = completion if chat else prompt + completion
    _note_if_unfinished(step, found, at)
    if as_json:
        print_json(
            {
                "id": found.id,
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


def _llama_cpp_command(file: Path) -> list[str]:
    """llama-cli always chats, and would wrap a base model's prompt in a template that it has never seen."""
    with file.open("rb") as opened:
        is_chat_model = b"tokenizer.chat_template" in opened.read(GGUF_HEADER_BYTES)
    if is_chat_model:
        return ["llama-cli", "-m", str(file)]
    return ["llama-completion", "-m", str(file), "-n", "100", "-p", "Once upon a time"]


def _gguf(form: str, quant: Quantization | None) -> Quantization | None:
    if quant and form != "gguf":
        raise BadInput("--quant is for --format gguf")
    return quant or ("f16" if form == "gguf" else None)


def _note_if_unfinished(step: int, run: Run, at: object) -> None:
    if at is None and step != run.last_step:
        tell(
            f"note: this is the checkpoint of step {step:,}"
            + (f" of {run.last_step:,}" if run.last_step else "")
        )
