"""`eval`, and `answers`."""

from os.path import lexists
from typing import Annotated, Any

import typer

from raytrain.client.evaluations import evaluation_of
from raytrain.errors import BadInput
from raytrain.types.runs import Priority
from raytrain_cli.commands.runs import announce
from raytrain_cli.connect import client, started_client, upload_progress
from raytrain_cli.options import After, Json, Level, Owner, RunName, Wait
from raytrain_cli.output import print_json
from raytrain_cli.views.scores import print_answers

commands = typer.Typer()
SHOWN_ANSWERS = 20


@commands.command("eval")
def evaluate(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Runs, sweeps, folders or Hub ids.")
    ],
    tasks: Annotated[
        list[str],
        typer.Option(
            "--on",
            metavar="TASK",
            help="A file, folder or glob, a task of lm-eval, or '{path: FILE, ...}'. May be repeated.",
        ),
    ],
    steps: Annotated[
        str, typer.Option(help="A run's checkpoints: newest, best, all, or steps such as 100,200.")
    ] = "newest",
    limit: Annotated[int | None, typer.Option(min=1, help="Only each task's first items.")] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Solved examples before each item.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="It draws those. Default: lm-eval's, 1234.")] = None,
    context: Annotated[
        int | None,
        typer.Option(min=1, help="The most tokens that a model sees. Default: its own, up to 4,096."),
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Take cores, even where there are GPUs.")] = False,
    name: Annotated[str | None, typer.Option(help="Default: after its first model.")] = None,
    priority: Level = Priority.NORMAL,
    after: After = None,
    wait: Wait = False,
    user: Owner = None,
    as_json: Json = False,
) -> None:
    """Queue the scoring of models on tasks. A score that is known is not computed again."""
    settings = {"steps": _steps(steps), "limit": limit, "shots": shots, "seed": seed, "context": context}
    settings |= {"cpu": cpu, "name": name, "priority": priority.value}
    described = [_task(text) for text in tasks]
    if not after:
        _check_local_tasks(models, described, settings)
    service = started_client()
    with upload_progress() as progress:
        queued = service.evaluate(
            models, described, owner=user, after=after or (), progress=progress, **settings
        )
    announce(service, queued, wait, as_json)


@commands.command()
def answers(
    run: RunName,
    task: Annotated[str | None, typer.Option("--on", metavar="TASK", help="Where it has several.")] = None,
    model: Annotated[str | None, typer.Option(help="Where an evaluation has several.")] = None,
    step: Annotated[int | None, typer.Option(min=0, help="Default: the last that was scored.")] = None,
    wrong: Annotated[bool, typer.Option("--wrong", help="Only the items that it missed.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Default: 20, and with --json all.")] = None,
    as_json: Json = False,
) -> None:
    """Read what a model wrote for each item of a task, from its run or from the evaluation."""
    limit = limit or (None if as_json else SHOWN_ANSWERS)
    found = client().answers(run, task, model=model, step=step, wrong=wrong, limit=limit)
    if as_json:
        print_json(found)
    else:
        print_answers(found)


def _task(text: str) -> str | dict[str, Any]:
    from raytrain.spec.yaml_text import YamlError, read_yaml

    if not text.startswith("{") or lexists(text):
        return text
    try:
        keys = read_yaml(text)[0]
    except YamlError as error:
        raise BadInput(f"--on {text}: {error}") from None
    return keys if isinstance(keys, dict) else text


def _steps(text: str) -> object:
    if text in ("newest", "best", "all"):
        return text
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isascii() and part.isdecimal() and len(part) < 19 for part in parts):
        raise BadInput(f'--steps takes newest, best, all, or steps such as 100,200, not "{text}"')
    return list(map(int, parts))


def _check_local_tasks(
    models: list[str], tasks: list[str | dict[str, Any]], settings: dict[str, object]
) -> None:
    """A bad record is then named before anything is sent, and by the user's own path."""
    from raytrain.evaluation.reading import read_task

    spec = evaluation_of(models, tasks, settings)
    for task in (each for each in spec.tasks if each.path and lexists(each.path)):
        read_task(task, spec)
