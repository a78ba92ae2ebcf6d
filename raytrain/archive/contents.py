"""Which of a home's files belong to a run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from raytrain.artifacts.checkpoints import MANIFEST, CheckpointFolder, DamagedCheckpoint, manifest_of, step_of
from raytrain.data.base_models import BaseModels, kept_as
from raytrain.data.loading.plans import DataPlan
from raytrain.home import Home
from raytrain.spec import Spec, parse_spec
from raytrain.store import Store
from raytrain.store.accounts.uploads import Bundle
from raytrain.store.columns import to_json
from raytrain.types.lifecycle import State
from raytrain.types.runs import TRAINING


def _spec_of(store: Store, run_id: str) -> Spec | None:
    return parse_spec(store.runs.spec(run_id)) if store.runs.kind(run_id) == TRAINING else None


def archived_steps(home: Home, store: Store, run_id: str) -> list[int]:
    """Of the checkpoints that the archive has, the newest first."""
    names = store.archiving.files_under(home.name_of(home.checkpoints(run_id)))
    steps = {step_of(Path(name).parent.name) for name in names}
    return sorted((step for step in steps if step is not None), reverse=True)


def all_steps(home: Home, store: Store, run_id: str) -> list[int]:
    """Of the checkpoints in the home or in the archive, the newest first."""
    local = CheckpointFolder(home.checkpoints(run_id)).steps()
    return sorted({*local, *archived_steps(home, store, run_id)}, reverse=True)


def lasting_steps(home: Home, store: Store, run_id: str) -> list[int]:
    """The newest checkpoint, the best, and those that are kept for good, wherever they are."""
    steps = all_steps(home, store, run_id)
    spec = _spec_of(store, run_id)
    if not steps or not spec or spec.checkpoint.keep == "all":
        return steps
    try:
        best = manifest_of(CheckpointFolder(home.checkpoints(run_id)).path(steps[0])).best
    except DamagedCheckpoint:  # Any of them may be the best.
        return steps
    return [step for step in steps if step in (steps[0], best, *spec.checkpoint.at)]


def checkpoint_files(folder: Path) -> list[Path]:
    """By its manifest, since the files themselves may be in the archive alone."""
    with suppress(DamagedCheckpoint):
        return [folder / name for name in (*manifest_of(folder).files, MANIFEST)]
    return []


def bundles_of(home: Home, store: Store, run_id: str) -> list[Bundle]:
    """Under whichever root, since the home may have been moved since the run was submitted."""
    pattern = f"/{home.name_of(home.bundles)}/([0-9a-f]+)"
    return store.uploads.bundles(re.findall(pattern, to_json(store.runs.submitted_spec(run_id))))


def stored_inputs(home: Home, store: Store, run_id: str) -> Iterator[Path]:
    """The folders of its code, its tokenizer, its tasks and the models that it starts or learns from."""
    spec = _spec_of(store, run_id)
    if not spec:
        return
    text = store.runs.data_plan(run_id)
    if text:
        plan = DataPlan.from_json(text)
        tokenizer = plan.tokenizer
        base = plan.base_model
        teacher = plan.teacher
    else:
        base = kept_as(spec.model.base)
        teacher = kept_as(spec.distill.teacher) if spec.distill else None
        tokenizer = kept_as(spec.data.tokenizer) or (base and BaseModels(home.base_models).tokenizer_of(base))
    if teacher:
        yield home.base_models / teacher
        teachers_tokenizer = BaseModels(home.base_models).tokenizer_of(teacher)
        if teachers_tokenizer and teachers_tokenizer != tokenizer:
            yield home.tokenizers / teachers_tokenizer
    scoring = store.scores.scoring_of(run_id)
    if scoring:
        yield from (home.tasks / task.digest for task in scoring.tasks)
    if spec.code:
        yield home.code / spec.code
    if tokenizer:
        yield home.tokenizers / tokenizer
    if base and (store.runs.state(run_id) is not State.SUCCEEDED or spec.always_needs_its_base):
        yield home.base_models / base


def uploaded_inputs(home: Home, store: Store, run_id: str) -> Iterator[Path]:
    """Until it has succeeded, a run may have to read them again."""
    if store.runs.state(run_id) is not State.SUCCEEDED:
        for bundle in bundles_of(home, store, run_id):
            yield from (home.uploads / digest for digest in bundle.files.values())
