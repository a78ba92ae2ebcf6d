"""Makes runs from specs: resolves and checks each, sizes it, and stores it in one transaction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raytrain.control.accounts.quotas import access_policy_for
from raytrain.control.fitting.estimates import Timing, refuse_too_short_a_time
from raytrain.control.fitting.resources import job_size, known_cluster
from raytrain.control.kinds.evaluation import runs_awaited_by, with_run_ids
from raytrain.control.kinds.training import require_trust
from raytrain.control.models import evaluations
from raytrain.control.models.lineage import NOTHING_PLANNED, Lineage, Planned, awaited_runs
from raytrain.control.models.publishing import publish_as_specified
from raytrain.control.models.teachers import Teachers
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.own_code import inherit_code, snapshot_code
from raytrain.data.sources.held_out_files import check_something_is_left
from raytrain.data.sources.listing import check_local_files
from raytrain.data.sources.pair_checks import check_preferences
from raytrain.errors import SpecError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.spec.budgets import without_samples
from raytrain.spec.loading import as_unicode, parse_evaluation, parse_submitted_spec, refuse_preparation_key
from raytrain.spec.own_code import what_cannot_apply
from raytrain.spec.sections.evaluation import Evaluation
from raytrain.store import Store
from raytrain.store.runs import JobSize, RequestKey
from raytrain.types.provenance import Origin
from raytrain.types.runs import EVALUATION, TRAINING
from raytrain.types.scores import Scoring
from raytrain.types.status import MachineType
from raytrain.types.users import Caller


class Submissions:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._runs = store.runs
        self.lineage = Lineage(home, store)

    def machines(self) -> list[MachineType]:
        return known_cluster(self._store).machine_types

    def admitted(
        self, spec: Spec, caller: Caller, *, has_files: bool = True, planned: Planned = NOTHING_PLANNED
    ) -> Spec:
        """Resolves the spec, and checks that all it names exists and is open to the caller.

        `has_files` is false if an earlier run makes the files. They are then checked when they are pinned.
        """
        access = access_policy_for(self._home, self._store, caller)
        given = without_samples(spec)
        snapshot_code(self._home, self._store, given, caller, access)
        spec = self.lineage.resolved(given, caller, planned)
        inherit_code(self._home, self._store, given, spec, self.lineage.code_of_the_parent(spec), caller)
        expected = self.lineage.expected(spec, planned)
        require_trust(self._store, expected, caller)
        if spec.train.time:
            refuse_too_short_a_time(expected, self.machines(), Timing(self._store).speeds)
        if has_files:
            check_local_files(spec, access)
            check_something_is_left(spec, access)
            check_preferences(spec, access)
            spec = Teachers(self._home, self._store, planned).checked(spec)
        elif access:
            access.check(spec)
        return spec

    def admitted_evaluation(
        self, spec: Evaluation, caller: Caller, *, has_files: bool = True, planned: Planned = NOTHING_PLANNED
    ) -> Evaluation:
        spec = with_run_ids(self._home, self._store, spec, caller, check_steps=has_files, planned=planned)
        access = access_policy_for(self._home, self._store, caller)
        if has_files:
            check_local_files(spec, access)
        elif access:
            access.check(spec)
        return spec

    def size_of(self, spec: Spec | Evaluation, planned: Planned = NOTHING_PLANNED) -> JobSize:
        """Of an admitted spec. One that waits for its parents is sized by what they are expected to be."""
        if isinstance(spec, Evaluation):
            return evaluations.size_of(spec, Scoring([]), self.machines())
        size = job_size(self.lineage.expected(spec, planned), self.machines(), resolve=False)
        return replace(size, spec=spec.to_json())

    def submit(
        self,
        values: Any,
        owner: str,
        request_key: str | None,
        caller: Caller,
        hub_token: str | None,
        written: dict[str, Any] | None = None,
        after: Sequence[str] = (),
        origin: Origin | None = None,
        at: float | None = None,
    ) -> str:
        """Submits a training run. `written` is the spec before a client filled in defaults and paths."""
        spec = parse_submitted_spec(values)
        request = RequestKey.of(f"{owner}/{request_key}", spec.to_json()) if request_key else None
        existing = self._runs.made_by(request)
        if existing:
            return existing
        if spec.publish and not hub_token:
            raise SpecError.at(("publish",), "needs your Hub token, as `hub_token` beside the spec")

        earlier_runs = dependencies.resolve(self._store, after, caller)
        spec = self.admitted(spec, caller, has_files=not after)
        self.lineage.verify_parent_checkpoint(spec)
        size = self.size_of(spec)
        admission = Admission.measured(self._home, self._store, owner, caller)

        with self._store.transaction():
            existing = self._runs.made_by(request)  # A repeat of this request may have overtaken it.
            if existing:
                return existing
            admission.check_new([size], [spec.priority])
            run_id = self.create(spec, written or values, size, owner, caller, request, origin, earlier_runs)
            self._runs.set_start_time([run_id], at)
            if hub_token:
                publish_as_specified(self._home, self._store, run_id, spec, hub_token)
        return run_id

    def create(
        self,
        spec: Spec | Evaluation,
        written: dict[str, Any] | None,
        size: JobSize,
        owner: str,
        caller: Caller,
        request: RequestKey | None,
        origin: Origin | None = None,
        after: Sequence[str] = (),
        run_id: str | None = None,
    ) -> str:
        """Stores a run or an evaluation whose spec has been admitted. Call it in a transaction."""
        kind = TRAINING if isinstance(spec, Spec) else EVALUATION
        run_id = self._runs.create(spec.to_json(), size, owner, request, kind, as_unicode(written), run_id)
        self._runs.set_machines(run_id, self.machines())
        if not caller.is_admin:
            self._runs.confine(run_id)
        if origin:
            self._runs.set_origin(run_id, origin)
        if isinstance(spec, Evaluation):
            awaited = runs_awaited_by(self._store, spec)
        else:
            awaited = awaited_runs(spec)
            self.lineage.inherit(run_id, spec)
            self._note_surprises(run_id, spec)
        dependencies.line_up(self._store, run_id, list(dict.fromkeys([*after, *awaited])))
        return run_id

    def _note_surprises(self, run_id: str, spec: Spec) -> None:
        for note in what_cannot_apply(spec):
            self._store.history.add_event(run_id, "note", note)
        if spec.train.pace:
            self._store.history.add_event(run_id, "note", "it repeats the steps in train.pace, with no clock")

    def enqueue(self, kind: str, size: JobSize, owner: str, caller: Caller) -> str:
        """Submits a job of any kind but training. Its spec needs a `name` and a `priority`."""
        admission = Admission.measured(self._home, self._store, owner, caller)
        with self._store.transaction():
            admission.check_new([size], [size.spec["priority"]])
            return self._runs.create(size.spec, size, owner, request=None, kind=kind)

    def evaluate(
        self, values: Any, owner: str, request_key: str | None, caller: Caller, after: Sequence[str] = ()
    ) -> str:
        """Submits an evaluation."""
        refuse_preparation_key(values)
        spec = parse_evaluation(values)
        request = RequestKey.of(f"{owner}/{request_key}", spec.to_json()) if request_key else None
        earlier_runs = dependencies.resolve(self._store, after, caller)
        spec = self.admitted_evaluation(spec, caller, has_files=not after)
        size = self.size_of(spec)
        admission = Admission.measured(self._home, self._store, owner, caller)

        with self._store.transaction():
            existing = self._runs.made_by(request)
            if existing:
                return existing
            admission.check_new([size], [spec.priority])
            return self.create(spec, None, size, owner, caller, request, after=earlier_runs)
