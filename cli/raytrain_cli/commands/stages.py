"""What `submit`, `plan` and `preview` do for a file with several stages."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import typer

from raytrain.client import Client
from raytrain.errors import Key
from raytrain.types.lifecycle import FINISHED_WELL
from raytrain.types.runs import EVALUATION
from raytrain.types.sweeps import StageRun
from raytrain_cli.commands.specs import may_name_a_run
from raytrain_cli.connect import client, is_service_down, started_client, upload_progress
from raytrain_cli.output import INTERRUPTED, one_line, print_json, print_table, say, tell
from raytrain_cli.views import runs as run_views
from raytrain_cli.views.diagnosis import print_warnings
from raytrain_cli.views.scores import print_scores

if TYPE_CHECKING:
    from raytrain.control.models.forks import Parent
    from raytrain.spec import Spec

T = TypeVar("T")


def has_stages(path: Path) -> bool:
    from raytrain.experiments.pipelines import is_a_pipeline

    return path.suffix not in (".py", ".sh") and is_a_pipeline(path)


def submit_stages(
    path: Path,
    overrides: Sequence[str],
    owner: str | None,
    after: Sequence[str],
    at: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    _check_before_a_service_starts(path, overrides, has_files=not after)
    service = started_client()
    with upload_progress() as progress:
        stages = service.submit_stages(path, overrides, owner=owner, progress=progress, after=after, at=at)
    if not as_json:
        _print_stages(stages)
    if wait:
        _wait_for_stages(service, stages, as_json)
    elif as_json:
        print_json(stages)
    else:
        say(f"Follow the last with: raytrain wait {stages[-1].run.id}")


def _check_before_a_service_starts(path: Path, overrides: Sequence[str], *, has_files: bool) -> None:
    from raytrain.data.sources.listing import check_local_files
    from raytrain.experiments.pipelines import blaming_stage, load_stages, tracing

    stages = load_stages(path, overrides)
    if has_files and is_service_down():
        for stage in stages:
            with tracing(stages), blaming_stage(stage.spec.name):
                check_local_files(stage.spec)


def _print_stages(stages: Sequence[StageRun]) -> None:
    names = {stage.run.id: stage.run.name for stage in stages}
    rows = []
    for stage in stages:
        run = stage.run
        waits_for = ", ".join(names.get(each, each) for each in run.after)
        state = f"reused ({run.state})" if stage.is_reused else "new"
        rows.append([run.name, run.id, state, "" if run.state.is_final else waits_for])
    print_table(["~stage", "id", "run", "~after"], rows)


def _wait_for_stages(service: Client, stages: Sequence[StageRun], as_json: bool) -> None:
    from raytrain_cli.views.progress import follow_run

    ended = []
    for stage in stages:
        run = stage.run
        try:
            if not run.state.is_final:
                tell(f"\nStage {one_line(run.name)}:")
                run = follow_run(service.watch(run.id))
        except KeyboardInterrupt:
            tell(f"\nDetached; the stages go on. Come back with: raytrain wait {stages[-1].run.id}")
            raise typer.Exit(INTERRUPTED) from None
        ended.append(StageRun(run, stage.is_reused))
        if run.state not in FINISHED_WELL:
            tell(run_views.outcome(run))
        elif not as_json:
            say(run_views.outcome(run))
            print_warnings(service.diagnosis(run.id).findings)
            print_scores(service.scores(run.id), is_one_run=run.kind != EVALUATION)
    if as_json:
        print_json(ended)
    if any(stage.run.state not in FINISHED_WELL for stage in ended):
        raise typer.Exit(1)


def each_training_stage(
    path: Path, overrides: Sequence[str], look_at: Callable[["Spec"], tuple["Spec", T]]
) -> Iterator[tuple[str, T]]:
    """`look_at` gets each with what follows from the stages before it, and gives the spec as it knows it."""
    from raytrain.control.models.lineage import expected_parent, with_its_parents
    from raytrain.experiments.pipelines import blaming_stage, load_stages, stages_named, tracing
    from raytrain.spec import Spec, parse_spec
    from raytrain.spec.sections.references import RunReference

    stages = load_stages(path, overrides)
    given = {stage.spec.name: stage.spec for stage in stages if isinstance(stage.spec, Spec)}
    known: dict[str, Spec] = {}

    def find_parent(reference: str, key: Key) -> "Parent":
        name = RunReference.parse(reference).name
        if name in known:
            return expected_parent(reference, known[name], given[name])
        theirs = parse_spec(client().show(name).spec)
        return expected_parent(reference, theirs, theirs)

    for stage in stages:
        spec = stage.spec
        if not isinstance(spec, Spec):
            continue
        with tracing(stages), blaming_stage(spec.name):
            if stages_named(spec, list(given)):
                spec = with_its_parents(spec, find_parent)
            elif may_name_a_run(spec):
                spec = parse_spec(client().resolve(spec.to_json()))
            known[spec.name], seen = look_at(spec)
        yield spec.name, seen
