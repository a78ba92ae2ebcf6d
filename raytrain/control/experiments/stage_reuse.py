"""Whether an earlier run has done, or is doing, what a stage asks for."""

import math
from contextlib import suppress
from pathlib import Path

from raytrain.artifacts.checkpoints import NoCheckpoint
from raytrain.control.accounts.quotas import access_policy_for
from raytrain.control.experiments.reruns import changes_since
from raytrain.control.kinds.evaluation import runs_in
from raytrain.control.models.lineage import awaited_runs, parents_named
from raytrain.control.models.weights import Weights
from raytrain.control.runs.own_code import imported_code
from raytrain.control.specs import submitted_spec_of
from raytrain.data.base_models import ModelOrigin
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.listing import TOKENIZER_SUFFIXES, list_files
from raytrain.data.sources.recipes import digest_file, digest_of
from raytrain.data.tokenizers.store import STORED_PREFIX
from raytrain.experiments.pipelines import StageSpec
from raytrain.home import Home
from raytrain.spec import Source, Spec
from raytrain.spec.sections.evaluation import Evaluation
from raytrain.spec.sections.references import RUN_PREFIX, RunReference, models_named
from raytrain.spec.traits import Affects, Names, Setting, settings_of
from raytrain.store import Store
from raytrain.types.lifecycle import State
from raytrain.types.users import Caller

_OF_A_FORK = (("model", "from"), ("data", "tokenizer"))  # It reads its parent's copies of these.


def stage_key(home: Home, store: Store, given: StageSpec, admitted: StageSpec, caller: Caller) -> str:
    """A hash of its settings, its parents and the contents of all that it names but its corpora.

    Those may be too large to hash at each submit, and are held against the earlier run's instead. The
    settings are those that were given, since an admitted spec has more once its parents are over.
    """
    access = access_policy_for(home, store, caller)
    parts: list[object] = []
    for setting in settings_of(given):
        if setting.affects is not Affects.NOTHING and setting.key != ("priority",):
            parts.append([setting.key, setting.value, _content_of(setting, access, admitted)])
    references = [each.value for each in models_named(admitted) if each.value.startswith(RUN_PREFIX)]
    if isinstance(admitted, Spec) and admitted.checkpoint.start:  # Its other parents become stored copies.
        references = [admitted.checkpoint.start]
    parts.append([RunReference.parse(reference).name for reference in references])
    if isinstance(given, Spec):
        parts.append(imported_code(given))
    return digest_of(parts)


def _content_of(setting: Setting, access: AccessPolicy | None, admitted: StageSpec) -> object:
    match setting.names:
        case Names.DATA if not isinstance(setting.section, Source):  # It is a task.
            return [digest_file(file.path) for file in list_files(setting.section, access).files]
        case Names.DATASET:
            from raytrain.data.sources.readers import hub

            return hub.pin(setting.section).revision
        case Names.MODEL | Names.TOKENIZER | Names.BENCHMARK:
            is_inherited = (
                isinstance(admitted, Spec) and admitted.checkpoint.start and setting.key in _OF_A_FORK
            )
            return None if is_inherited else _content_of_a_model(setting)
    return None


def _content_of_a_model(setting: Setting) -> object:
    """Or of a tokenizer, or of a task file of lm-eval. A tokenizer on the Hub goes by its name alone."""
    name = setting.value
    path = Path(name)
    if not path.is_absolute():
        is_on_the_hub = "/" in name and not name.startswith((RUN_PREFIX, STORED_PREFIX))
        return ModelOrigin.pinned(name).name if is_on_the_hub and setting.names is Names.MODEL else None
    suffixes = (*TOKENIZER_SUFFIXES, *([".safetensors"] if setting.names is Names.MODEL else []))
    files = sorted(each for each in path.iterdir() if each.suffix in suffixes) if path.is_dir() else [path]
    return [digest_file(str(each)) for each in files if each.is_file()]


def earlier_run_of(
    home: Home, store: Store, spec: StageSpec, key: str, owner: str, caller: Caller
) -> str | None:
    """The owner's newest run of this stage that is still good."""
    for run_id in store.runs.of_a_stage(owner, spec.name, key):
        if not isinstance(spec, Spec):
            if _scores_the_same_weights(store, run_id, spec):
                return run_id
        elif _has_its_result(home, store, run_id) and _has_the_same_inputs(home, store, run_id, spec, caller):
            return run_id
    return None


def _scores_the_same_weights(store: Store, run_id: str, spec: Evaluation) -> bool:
    """A run may have been retried since it was scored."""
    evaluation = store.views.get(run_id)
    if evaluation.state is not State.SUCCEEDED:
        return not evaluation.state.is_final
    ends = (store.views.get(each).finished_at or math.inf for each in runs_in(spec))
    return all(end <= (evaluation.finished_at or 0) for end in ends)


def _has_its_result(home: Home, store: Store, run_id: str) -> bool:
    """Or will have. One that was stopped short of its last step has another."""
    run = store.views.get(run_id)
    if not run.state.is_final:
        return not run.request
    if run.state is State.SUCCEEDED or (run.state is State.STOPPED and run.step == run.last_step):
        with suppress(NoCheckpoint):
            return Weights(home, store).choose(run_id, None) == run.step
    return False


def _has_the_same_inputs(home: Home, store: Store, run_id: str, spec: Spec, caller: Caller) -> bool:
    earlier = submitted_spec_of(store, run_id)
    # A parent that was stopped and then retried keeps its id, and ends at another step.
    if not awaited_runs(earlier) and _parents_of(earlier) != _parents_of(spec):
        return False
    return not any(change.kind == "data" for change in changes_since(home, store, run_id, caller))


def _parents_of(spec: Spec) -> list[str]:
    return [each.value for each in parents_named(spec)]
