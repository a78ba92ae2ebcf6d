"""What users do to runs. Each change is one transaction; the actors follow the store."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raytrain.control.accounts.quotas import Quotas, access_policy_for
from raytrain.control.fitting.estimates import Timing, refuse_too_short_a_time
from raytrain.control.fitting.resources import job_size
from raytrain.control.kinds import kind_of
from raytrain.control.kinds.evaluation import runs_awaited_by, with_run_ids
from raytrain.control.kinds.training import require_trust
from raytrain.control.models import evaluations
from raytrain.control.models.lineage import NOTHING_PLANNED, Lineage, Planned, awaited_runs
from raytrain.control.models.publishing import publish_as_specified
from raytrain.control.models.teachers import Teachers
from raytrain.control.models.weights import Weights
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.own_code import inherit_code, snapshot_code
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.data.sources.held_out_files import check_something_is_left
from raytrain.data.sources.listing import check_local_files
from raytrain.data.sources.pair_checks import check_preferences
from raytrain.errors import BadInput, Damage, RaytrainError, ServiceUnreachable, SpecError
from raytrain.handover import KeeperProcess, saved_handover
from raytrain.home import Home
from raytrain.spec import Spec, parse_spec
from raytrain.spec.budgets import without_samples
from raytrain.spec.loading import as_unicode, parse_evaluation, parse_submitted_spec, refuse_preparation_key
from raytrain.spec.own_code import what_cannot_apply
from raytrain.spec.sections.evaluation import Evaluation
from raytrain.spec.sections.references import RUN_PREFIX
from raytrain.store import Store
from raytrain.store.runs import JobSize, RequestKey, preparing_reason
from raytrain.types.commands import Keeper
from raytrain.types.lifecycle import Phase, State, Trigger, WrongState
from raytrain.types.provenance import Origin
from raytrain.types.runs import EVALUATION, KEPT, TRAINING, Priority, YieldCause
from raytrain.types.scores import Scoring
from raytrain.types.status import MachineType
from raytrain.types.users import Caller
from raytrain.utils.threads import in_thread

KILL_SWITCH_TIMEOUT_SECONDS = 2.0
_RETRIED_WITH_A_NEW_KEEPER = (State.FAILED, State.CANCELLED)


class RunActions:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._runs = store.runs
        self.lineage = Lineage(home, store)

    def machines(self) -> list[MachineType]:
        view = self._store.cluster.view()
        if view is None:
            raise ServiceUnreachable("the service has not seen its cluster yet; try again in a moment")
        return view.machine_types

    # Making runs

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
        admission = self._measured_admission(owner, caller)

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
        admission = self._measured_admission(owner, caller)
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
        admission = self._measured_admission(owner, caller)

        with self._store.transaction():
            existing = self._runs.made_by(request)
            if existing:
                return existing
            admission.check_new([size], [spec.priority])
            return self.create(spec, None, size, owner, caller, request, after=earlier_runs)

    # Changing runs

    def stop(self, run_id: str) -> None:
        """A stopped run is validated and saved at its last step.

        That takes a worker, unless the run waits at a rung of its sweep, where both have been done.
        """
        reason = "it was asked to"
        with self._store.transaction():
            self._check_trigger(run_id, Trigger.STOP)
            phase = self._runs.phase(run_id)
            is_waiting = phase in (Phase.PREPARING, Phase.QUEUED, Phase.PAUSED)
            if is_waiting and self._store.sweeps.is_held(run_id):
                self._runs.transition(run_id, Trigger.END_EARLY, reason)
            elif is_waiting and not self._store.views.get(run_id).step:
                self._runs.transition(
                    run_id, Trigger.CANCEL, "stopped before its first step, so it has no model"
                )
            else:
                if phase.state is State.PAUSED:
                    self._runs.set_failures(run_id, 0)
                self._runs.transition(run_id, Trigger.STOP, reason)

    def cancel(self, run_id: str, *, unless_running: bool = False) -> None:
        """A run that is already over stays as it is."""
        with self._store.transaction():
            if unless_running and self._runs.state(run_id) is State.RUNNING:
                raise WrongState(f"run {run_id} has started meanwhile, so it was not cancelled")
            self._runs.transition(run_id, Trigger.CANCEL, "cancelled on request")

    def pause(self, run_id: str) -> None:
        with self._store.transaction():
            self._check_trigger(run_id, Trigger.PAUSE)
            self._runs.transition(run_id, Trigger.PAUSE, "paused on request")

    def resume(self, run_id: str, caller: Caller, workers: int | None = None) -> None:
        admission = self._measured_admission(self._owner_of(run_id), caller)
        with self._store.transaction():
            state = self._require_unfinished(run_id, "resumed")
            phase = self._runs.phase(run_id)
            if workers and workers != spec_of(self._store, run_id).resources.workers:
                if state is not State.PAUSED and phase is not Phase.PAUSING:
                    raise WrongState(f"run {run_id} is {state}: pause it before changing its workers")
                self._change_workers(run_id, workers)
                self._store.attempts.ask_to_yield(run_id, YieldCause.RESIZE, "its workers are changed")
            if state is State.PAUSED:
                self._prepare_again(run_id, Trigger.RESUME, admission)
            else:
                self._runs.transition(run_id, Trigger.RESUME, "the pause is called off")

    def retry(self, run_id: str, caller: Caller, keeper: Keeper | None = None) -> None:
        """A command needs a new keeper. The service starts one only for a command of its own account."""
        self._check_trigger(run_id, Trigger.RETRY)
        needs_keeper = (
            not keeper
            and self._store.keepers.of(run_id)
            and self._runs.state(run_id) in _RETRIED_WITH_A_NEW_KEEPER
        )
        if needs_keeper:
            self._retry_with_a_new_keeper(run_id, caller)
        else:
            held_up = self._store.dependencies.held_up_by(run_id)
            self._retry(run_id, caller, keeper)
            self._retry_later_stages(run_id, held_up, caller)

    def restart(self, run_id: str, caller: Caller) -> None:
        """Restarts a run from its newest checkpoint. A running run repeats the steps that it took since."""
        admission = self._measured_admission(self._owner_of(run_id), caller)
        with self._store.transaction():
            self._check_trigger(run_id, Trigger.RESTART)
            state = self._runs.state(run_id)
            if state in (State.RUNNING, State.PAUSED):
                self._prepare_again(run_id, Trigger.RESTART, admission)
            elif not state.is_final:
                raise WrongState(f"run {run_id} is {state}, so it starts from its checkpoint anyway")
        if state.is_final:
            self.retry(run_id, caller)

    def ask_for_a_sample(self, run_id: str) -> None:
        with self._store.transaction():
            state = self._runs.state(run_id)
            if state is not State.RUNNING:
                raise WrongState(f"run {run_id} is {state}: `raytrain sample` gives text from its checkpoint")
            if not spec_of(self._store, run_id).train.sample_tokens:
                raise WrongState(f"run {run_id} makes no samples, because train.sample_tokens is 0")
            self._store.attempts.ask_for_a_sample(run_id)

    def set_priority(self, run_id: str, priority: Priority, caller: Caller) -> None:
        if not caller.is_admin:
            self._quotas(run_id).check_priority(priority)
        with self._store.transaction():
            self._require_unfinished(run_id, "given another priority")
            self._runs.set_priority(run_id, priority)

    def _retry_later_stages(self, run_id: str, held_up: Sequence[str], caller: Caller) -> None:
        """The runs that failed only because they waited for its model wait for it again."""
        retried = {run_id}
        for later in held_up:
            run = self._store.views.get(later)
            submitted = json.dumps(self._runs.submitted_spec(later))
            takes_a_model = run.kind not in KEPT and any(
                f'"{RUN_PREFIX}{each}' in submitted for each in retried
            )
            if run.state is State.FAILED and takes_a_model and caller.owns(run.owner):
                with suppress(RaytrainError):  # It stays failed, as it may if its owner's queue is full.
                    self._retry(later, caller, keeper=None)
                    retried.add(later)

    def _retry_with_a_new_keeper(self, run_id: str, caller: Caller) -> None:
        handover = saved_handover(run_id)
        if not handover:
            raise WrongState(
                f"run {run_id} starts in its submitter's account and environment, so it takes "
                f"`raytrain retry {run_id}` from that account on {self._runs.demand(run_id).host}"
            )
        with KeeperProcess() as new:
            self._retry(run_id, caller, new.keeper)
            new.send_handover(handover)

    def _retry(self, run_id: str, caller: Caller, keeper: Keeper | None) -> None:
        # These read the disk, so they come before the transaction.
        admission = self._measured_admission(self._owner_of(run_id), caller)
        run = self._store.views.get(run_id)
        is_at_its_limit = run.kind == TRAINING and run.state is State.STOPPED and run.step == run.last_step
        is_damaged = (run.state is State.SUCCEEDED or is_at_its_limit) and self._is_model_damaged(run_id)
        kill_switch = self._existing_kill_switch(run_id)

        with self._store.transaction():
            state = self._runs.state(run_id)
            if not state.is_final or (state is State.SUCCEEDED and not is_damaged):
                raise WrongState(
                    f"run {run_id} is {state}; only a failed, cancelled or stopped run can be retried"
                )
            if is_at_its_limit and not is_damaged:
                raise WrongState(
                    f"run {run_id} has taken its last step, {run.step:,}. To train on, fork it with a higher "
                    f"limit: `raytrain fork {run_id} stop.steps=N`, or stop.tokens"
                )
            if kill_switch:
                raise WrongState(f"run {run_id} would stop at once: remove its kill switch, {kill_switch}")
            if not self._store.views.get(run_id).attempts and self._runs.data_plan(run_id):
                self._store.tokens.unpin(run_id)  # It never started, so it takes its data as it is now.
            if keeper and self._store.keepers.of(run_id):
                self._store.keepers.appoint(run_id, keeper)
            self._runs.set_saved_step(run_id, None)  # It may start over if no sound checkpoint is left.
            self._prepare_again(run_id, Trigger.RETRY, admission)
            admission.cap_priority(run_id)

    def _existing_kill_switch(self, run_id: str) -> str | None:
        path = kind_of(self._store, run_id).kill_switch(self._store, run_id)
        with suppress(TimeoutError):  # The path's disk hangs, which the scheduler will report.
            if path is not None and in_thread(os.path.lexists, path).result(KILL_SWITCH_TIMEOUT_SECONDS):
                return path
        return None

    def _is_model_damaged(self, run_id: str) -> bool:
        if self._runs.kind(run_id) != TRAINING:
            return False
        try:
            Weights(self._home, self._store).checkpoint(run_id, self._store.views.get(run_id).step)
        except Damage:
            return True
        return False

    def _prepare_again(self, run_id: str, trigger: Trigger, admission: Admission) -> None:
        admission.check_again(run_id)
        self._runs.set_failures(run_id, 0)
        self._runs.transition(run_id, trigger, preparing_reason(self._runs.kind(run_id)), event=trigger)
        dependencies.line_up(self._store, run_id)

    def _change_workers(self, run_id: str, workers: int) -> None:
        spec = spec_of(self._store, run_id)
        spec.resources.workers = workers
        # If the cores were `auto`, they are chosen again for the new number of workers.
        spec.resources.cpus = submitted_spec_of(self._store, run_id).resources.cpus
        is_pinned = self._runs.data_plan(run_id) is not None
        try:
            size = job_size(parse_spec(spec.to_json()), self.machines(), resolve=is_pinned)
            self._quotas(run_id).check_size(size)
            self._runs.set_size(run_id, size)
            self._runs.set_machines(run_id, self.machines())
        except BadInput as error:
            raise BadInput(f"run {run_id}: {error}") from None
        self._store.history.add_event(run_id, "workers", f"set to {workers}")

    def _check_trigger(self, run_id: str, trigger: Trigger) -> None:
        kind_of(self._store, run_id).check_trigger(self._store, run_id, trigger)

    def _require_unfinished(self, run_id: str, action: str) -> State:
        state = self._runs.state(run_id)
        if state.is_final:
            raise WrongState(f"run {run_id} is over ({state}), so it cannot be {action}")
        return state

    def _owner_of(self, run_id: str) -> str:
        return self._store.views.get(run_id).owner

    def _quotas(self, run_id: str) -> Quotas:
        return Quotas(self._home, self._store, self._owner_of(run_id))

    def _measured_admission(self, owner: str, caller: Caller) -> Admission:
        admission = Admission(self._home, self._store, owner, caller)
        admission.measure()
        return admission
