"""The kind of job that scores models on tasks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from raytrain.control.accounts.quotas import require_trust_for_own_model
from raytrain.control.assignments import Ending, Launch
from raytrain.control.kinds.base import Kind
from raytrain.control.models import evaluations
from raytrain.control.models.lineage import NOTHING_PLANNED, Planned
from raytrain.control.specs import spec_of
from raytrain.errors import BadInput, Forbidden, NotFound
from raytrain.home import Home
from raytrain.spec.loading import parse_evaluation
from raytrain.spec.sections.evaluation import Evaluation
from raytrain.spec.sections.references import RUN_PREFIX
from raytrain.store import Store
from raytrain.store.tokens import PrepareRequest
from raytrain.types.lifecycle import Trigger, WrongState
from raytrain.types.runs import Outcome, Slot
from raytrain.types.users import Caller, submitter_of


class EvaluationKind(Kind):
    def pinning(
        self, home: Home, store: Store, request: PrepareRequest
    ) -> Callable[[evaluations.ProgressCallback], None] | None:
        def pin(doing: evaluations.ProgressCallback) -> None:
            if not store.scores.scoring_of(request.id):  # A run that it waited for may have inherited code.
                self.check_trust(store, request.id, submitter_of(request.member))
            evaluations.prepare(home, store, request, doing)

        return pin

    def launch(self, store: Store, run_id: str, slots: Sequence[Slot]) -> Launch:
        scoring = store.scores.scoring_of(run_id)
        assert scoring
        code = next((model.code for model in scoring.models if model.code), None)
        return Launch(
            "raytrain.runtime.worker.scoring:run_evaluation", msgspec.to_builtins(scoring), code=code
        )

    def check_trigger(self, store: Store, run_id: str, trigger: Trigger) -> None:
        if trigger is Trigger.STOP and not store.runs.state(run_id).is_final:
            raise WrongState(
                f"run {run_id} is an evaluation: `raytrain cancel` ends it, and keeps its scores"
            )

    def check_trust(self, store: Store, run_id: str, caller: Caller) -> None:
        _check_may_score(store, runs_in(parse_evaluation(store.runs.spec(run_id))), caller)

    def after_out_of_memory(self, store: Store, run_id: str, ending: Ending) -> Ending:
        """An evaluation on a share of a GPU tries again with twice the share. Any other fails."""
        size = store.runs.size(run_id)
        if ending.was_killed_for_memory or not 0 < size.demand.gpu < 1:
            return Ending(Outcome.FAILED, f"out of memory; a lower --context takes less. {ending.detail}")
        share = min(1.0, 2 * size.demand.gpu)
        gpu_bytes = int(size.demand.gpu_bytes * min(share, 0.9) / size.demand.gpu)
        demand = msgspec.structs.replace(size.demand, gpu=share, gpu_bytes=gpu_bytes)
        store.runs.set_size(run_id, replace(size, demand=demand))
        return Ending(Outcome.OUT_OF_MEMORY, f"out of memory, so it goes on with {share:.0%} of a GPU")


def with_run_ids(
    home: Home,
    store: Store,
    spec: Evaluation,
    caller: Caller,
    *,
    check_steps: bool,
    planned: Planned = NOTHING_PLANNED,
) -> Evaluation:
    """Returns the spec with each run named by its id, and with each sweep replaced by its members."""
    names: list[str] = []
    for model in spec.models:
        if model.name.removeprefix(RUN_PREFIX) in planned:
            names.append(model.name)
            continue
        run_ids = _run_ids_of(store, model.name, caller)
        _check_may_score(store, run_ids, caller)
        for run_id in run_ids:
            if check_steps and not _is_awaited(store, run_id, spec):
                evaluations.steps_of(home, store, run_id, spec.steps)
        if run_ids:
            names += [f"{RUN_PREFIX}{run_id}" for run_id in run_ids]
        else:
            names.append(model.name)
    if spec.steps != "newest" and not any(name.startswith(RUN_PREFIX) for name in names):
        raise BadInput("steps are for runs, and none of these models is one")
    models = [{"name": name} for name in dict.fromkeys(names)]
    return parse_evaluation(spec.to_json() | {"models": models})


def runs_awaited_by(store: Store, spec: Evaluation) -> list[str]:
    return [run_id for run_id in runs_in(spec) if _is_awaited(store, run_id, spec)]


def _is_awaited(store: Store, run_id: str, spec: Evaluation) -> bool:
    """A run that is not over is scored at once only at listed steps, which it has passed."""
    run = store.views.get(run_id)
    return not run.state.is_final and (not isinstance(spec.steps, list) or max(spec.steps) > run.step)


def runs_in(spec: Evaluation) -> list[str]:
    return [each.name.removeprefix(RUN_PREFIX) for each in spec.models if each.name.startswith(RUN_PREFIX)]


def _run_ids_of(store: Store, name: str, caller: Caller) -> list[str]:
    """Returns no ids for a folder or a Hub id."""
    if name.startswith("/"):
        return []
    try:
        return store.run_ids_of([name.removeprefix(RUN_PREFIX)], caller.name)
    except NotFound as error:
        if "/" not in name or name.startswith(RUN_PREFIX):
            raise NotFound(f"{error}. A Hub id has its owner, as in openai-community/gpt2") from None
        return []


def _check_may_score(store: Store, run_ids: Sequence[str], caller: Caller) -> None:
    codes = set()
    for run_id in run_ids:
        owner = store.views.get(run_id).owner
        if not caller.owns(owner):
            raise Forbidden(f"run {run_id} belongs to {owner}: only they and admins may use its model")
        spec = spec_of(store, run_id)
        if spec.model.is_own:
            codes.add(spec.code)
    if codes:
        require_trust_for_own_model(store, caller)
    if len(codes) > 1:
        raise BadInput("these runs have models of different code, so each takes an evaluation of its own")
