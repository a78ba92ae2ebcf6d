"""`preview`. It needs no service, unless the spec names a service's run or files."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raytrain.errors import BadInput, SpecError
from raytrain.types.counts import described
from raytrain.types.previews import LOSS_BEGINS, LOSS_ENDS, MAX_DOCUMENTS, Document, Preview, Stretch
from raytrain_cli.commands.specs import check_files, may_name_a_run
from raytrain_cli.commands.stages import each_training_stage, has_stages
from raytrain_cli.connect import client, is_remote
from raytrain_cli.options import Json, Overrides, SpecPath
from raytrain_cli.output import harmless, one_line, print_json, say, tell

if TYPE_CHECKING:
    from raytrain.spec import Spec, SpecFile

commands = typer.Typer()
SHOWN_CHARS = 700  # of a stretch, on the screen


@commands.command()
def preview(
    spec: SpecPath,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option(min=0, max=MAX_DOCUMENTS, help="Documents of each source.")] = 3,
    everything: Annotated[
        bool, typer.Option("--all", help="Check each source to its end. Default: for about 10 seconds.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what the model would see of a spec's data, and what it would learn."""
    from raytrain.artifacts.code import transform_modules
    from raytrain.data import preview as local
    from raytrain.evaluation.reading import item_texts
    from raytrain.spec import load_spec

    seconds = math.inf if everything else local.SECONDS
    if has_stages(spec):
        _preview_stages(spec, overrides or (), count, seconds, as_json)
        return
    loaded = load_spec(spec, overrides or ())
    if may_name_a_run(loaded.spec) or (is_remote() and not _is_here(loaded)):
        seen = client().preview(spec, overrides or (), count=count)
    else:
        check_files(loaded)
        with loaded.origins.tracing():
            code = transform_modules(loaded.spec)
            seen = local.preview(loaded.spec, item_texts, count, seconds, transform_code=code)
    if as_json:
        print_json(seen)
    else:
        _print_preview(seen)


def _preview_stages(path: Path, overrides: Sequence[str], count: int, seconds: float, as_json: bool) -> None:
    """Each stage is read with the tokenizer that the stage before it would have."""
    from raytrain.artifacts.code import transform_modules
    from raytrain.data import preview as local
    from raytrain.evaluation.reading import item_texts
    from raytrain.spec.sections.references import RunReference

    tokenizers: dict[str, Any] = {}

    def look_at(spec: "Spec") -> tuple["Spec", Preview]:
        parent = local.run_with_its_tokenizer(spec)
        name = RunReference.parse(parent).name if parent else None
        if name and name not in tokenizers:
            raise BadInput(
                "it takes its tokenizer from a run outside the file: preview it in a file of its own"
            )
        inherited = tokenizers[name] if name else None
        seen, tokenizers[spec.name] = local.preview_with_its_tokenizer(
            spec, item_texts, count, seconds, None, inherited, transform_modules(spec)
        )
        return spec, seen

    previews = each_training_stage(path, overrides, look_at)
    if as_json:
        print_json(dict(previews))
        return
    for name, seen in previews:
        say(f"--- {one_line(name)}")
        _print_preview(seen)


def _print_preview(seen: Preview) -> None:
    for source in seen.sources:
        role = "" if source.section == "sources" else f" ({source.section})"
        say(one_line(f"{source.name}{role}: {source.reading}"))
        if source.counts:
            say(described(source.counts, is_whole=source.is_whole))
        for number, document in enumerate(source.documents, start=1):
            sides = (
                {", chosen": document, ", rejected": document.rejected}
                if document.rejected
                else {"": document}
            )
            for which, side in sides.items():
                say(f"\n#{number}{which}, {len(side.ids):,} tokens{' of a longer one' * side.is_partial}")
                _print(side)
        say("" if source.is_whole else "\nOnly its beginning was checked; --all checks the rest.\n")
    say(f"The text {LOSS_BEGINS}in brackets{LOSS_ENDS} has a loss.")
    for note in seen.notes:
        tell(f"note: {note}")
    for warning in seen.warnings:
        tell(f"warning: {warning}")


def _is_here(loaded: "SpecFile") -> bool:
    """A path that is not here may be the service's."""
    try:
        check_files(loaded)
    except SpecError:
        return False
    return True


def _print(document: Document) -> None:
    from rich.console import Console
    from rich.text import Text

    text = Text()
    for stretch in document.stretches:
        shown = harmless(_shortened(stretch))
        text.append(
            f"{LOSS_BEGINS}{shown}{LOSS_ENDS}" if stretch.has_loss else shown, "green" * stretch.has_loss
        )
    Console(file=sys.stdout, soft_wrap=True).print(text)


def _shortened(stretch: Stretch) -> str:
    text = stretch.text
    half = SHOWN_CHARS // 2
    hidden = len(text) - SHOWN_CHARS
    return text if hidden < 100 else f"{text[:half]} [… {hidden:,} characters …] {text[-half:]}"
