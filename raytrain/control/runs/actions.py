"""What users do to runs. Each change is one transaction; the actors follow the store."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from raytrain.control.accounts.quotas import Quotas, access_policy_of
from raytrain.control.fitting.resources import job_size
from raytrain.control.kinds import kind_of
from raytrain.control.kinds.evaluation import with_runs
from raytrain.control.models import evaluations
from raytrain.control.models.forks import Lineage
from raytrain.control.models.publishing import order_publication
from raytrain.control.models.weights import Weights
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission, take_code
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.data.sources.listing import check_local_files
from raytrain.errors import BadInput, Damage, ServiceUnreachable, SpecError
from raytrain.handover import NewKeeper, saved_handover
from raytrain.home import Home
from raytrain.spec import Spec, parse_spec
from raytrain.spec.loading import as_unicode, parse_evaluation, parse_submitted_spec, refuse_preparation_key
from raytrain.store import Store
from raytrain.store.runs import JobSize, RequestKey, preparing_reason
from raytrain.types.commands import Keeper
from raytrain.types.lifecycle import Phase, State, Trigger, WrongState
from raytrain.types.provenance import Origin
from raytrain.types.runs import EVALUATION, TRAINING, Priority, YieldCause
from raytrain.types.scores import Scoring
from raytrain.types.status import MachineType
from raytrain.types.users import Caller
from raytrain.utils.threads import in_thread

SWITCH_SECONDS = 2.0
_TO_RETRY = (State.FAILED, State.CANCELLED)


class RunActions:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store, self._runs = home, store, store.runs
        self.lineage = Lineage(home, store)

    def machines(self) -> list[MachineType]:
        if (view := self._store.cluster.view()) is None:
            raise ServiceUnreachable("the service has not seen its cluster yet; try again in a moment")
        return view.machine_types

    def admitted(self, spec: Spec, caller: Caller, *, has_files: bool = True) -> Spec:
        """Resolved, and known to name only what is there and what the caller may use."""
        access = access_policy_of(self._home, self._store, None if caller.is_admin else caller.name)
        take_code(self._home, self._store, spec, caller, access)
        spec = self.lineage.resolved(spec, caller)
        if has_files:  # otherwise an earlier run makes them, and they are checked when they are pinned
            check_local_files(spec, access)
        return spec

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
    ) -> str:
        """`written` is the spec before a client filled in defaults and paths."""
        spec = parse_submitted_spec(values)
        request = RequestKey.of(f"{owner}/{request_key}", spec.to_json()) if request_key else None
        if earlier := self._runs.made_by(request):
            return earlier
        if spec.publish and not hub_token:
            raise SpecError.at(("publish",), "needs your Hub token, as `hub_token` beside the spec")
        earlier_runs = dependencies.resolve(self._store, after, caller)
        spec = self.admitted(spec, caller, has_files=not after)
        self.lineage.check_whole(spec)
        size = job_size(spec, self.machines(), resolve=False)
        admission = Admission(self._home, self._store, owner, caller)
        admission.measure()
        with self._store.transaction():
            if earlier := self._runs.made_by(request):
                return earlier
            admission.check_new([size], [spec.priority])
            run_id = self.create(spec, written or values, size, owner, caller, request, origin)
            dependencies.line_up(self._store, run_id, earlier_runs)
            if spec.publish and hub_token:
                order_publication(
                    self._home,
                    self._store,
                    run_id,
                    spec.publish.repo,
                    spec.publish.private,
                    hub_token,
                    spec.publish.gguf,
                    spec.publish.include,
                )
        return run_id

    def create(
        self,
        spec: Spec,
        written: dict[str, Any],
        size: JobSize,
        owner: str,
        caller: Caller,
        request: RequestKey | None,
        origin: Origin | None = None,
    ) -> str:
        """From a spec that is admitted. Call it in a transaction."""
        run_id = self._runs.create(spec.to_json(), size, owner, request, written=as_unicode(written))
        self._runs.set_machines(run_id, self.machines())
        if not caller.is_admin:
            self._runs.confine(run_id)
        if origin:
            self._runs.set_origin(run_id, origin)
        self.lineage.inherit(run_id, spec)
        return run_id

    def enqueue(self, kind: str, size: JobSize, owner: str, caller: Caller) -> str:
        """A job of any kind but training. Its spec has a `name`, a `priority`, and what the kind needs."""
        admission = Admission(self._home, self._store, owner, caller)
        admission.measure()
        with self._store.transaction():
            admission.check_new([size], [size.spec["priority"]])
            return self._runs.create(size.spec, size, owner, None, kind)

    def evaluate(
        self, values: Any, owner: str, request_key: str | None, caller: Caller, after: Sequence[str] = ()
    ) -> str:
        refuse_preparation_key(values)
        home, store, spec = self._home, self._store, parse_evaluation(values)
        request = RequestKey.of(f"{owner}/{request_key}", spec.to_json()) if request_key else None
        earlier_runs = dependencies.resolve(store, after, caller)
        spec = with_runs(home, store, spec, caller, have_steps=not after)
        access = access_policy_of(home, store, None if caller.is_admin else caller.name)
        if not after:
            check_local_files(spec, access)
        elif access:
            access.check(spec)
        size = evaluations.size_of(spec, Scoring([]), machines := self.machines())
        admission = Admission(home, store, owner, caller)
        admission.measure()
        with store.transaction():
            if earlier := self._runs.made_by(request):
                return earlier
            admission.check_new([size], [spec.priority])
            run_id = self._runs.create(size.spec, size, owner, request, EVALUATION)
            self._runs.set_machines(run_id, machines)
            if not caller.is_admin:
                self._runs.confine(run_id)
            dependencies.line_up(store, run_id, earlier_runs)
        return run_id

    def stop(self, run_id: str) -> None:
        """`stopped` means scored and saved at the step shown, which takes a worker except at a rung."""
        with self._store.transaction():
            self._check(run_id, Trigger.STOP)
            phase, reason = self._runs.phase(run_id), "it was asked to"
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

    def cancel(self, run_id: str) -> None:
        """A run that is over already stays as it is."""
        self._runs.transition(run_id, Trigger.CANCEL, "cancelled on request")

    def pause(self, run_id: str) -> None:
        with self._store.transaction():
            self._check(run_id, Trigger.PAUSE)
            self._runs.transition(run_id, Trigger.PAUSE, "paused on request")

    def resume(self, run_id: str, caller: Caller, workers: int | None = None) -> None:
        admission = self._admission(run_id, caller)
        with self._store.transaction():
            state, phase = self._unfinished(run_id, "resumed"), self._runs.phase(run_id)
            if workers and workers != self._runs.demand(run_id).workers:
                if state is not State.PAUSED and phase is not Phase.PAUSING:
                    raise WrongState(f"run {run_id} is {state}: pause it before changing its workers")
                self._change_workers(run_id, workers)
                self._store.attempts.ask_to_yield(run_id, YieldCause.RESIZE, "its workers are changed")
            if state is State.PAUSED:
                self._prepare_again(run_id, Trigger.RESUME, admission)
            else:
                self._runs.transition(run_id, Trigger.RESUME, "the pause is called off")

    def retry(self, run_id: str, caller: Caller, keeper: Keeper | None = None) -> None:
        """A command needs a new keeper. The service starts one only for what its own account submitted."""
        self._check(run_id, Trigger.RETRY)
        if keeper or not self._store.keepers.of(run_id) or self._runs.state(run_id) not in _TO_RETRY:
            return self._retry(run_id, caller, keeper)
        if not (handover := saved_handover(run_id)):
            raise WrongState(
                f"run {run_id} starts in its submitter's account and environment, so it takes "
                f"`raytrain retry {run_id}` from that account on {self._runs.demand(run_id).host}"
            )
        with NewKeeper() as new:
            self._retry(run_id, caller, new.keeper)
            return new.hand(handover)

    def _retry(self, run_id: str, caller: Caller, keeper: Keeper | None) -> None:
        admission = self._admission(run_id, caller)
        is_damaged = self._runs.state(run_id) is State.SUCCEEDED and self._lacks_its_model(run_id)
        switch, is_switched_off = kind_of(self._store, run_id).kill_switch(self._store, run_id), False
        with suppress(TimeoutError):  # its disk hangs, which the scheduler will report
            is_switched_off = switch is not None and in_thread(os.path.lexists, switch).result(SWITCH_SECONDS)
        with self._store.transaction():
            state = self._runs.state(run_id)
            if not state.is_final or (state is State.SUCCEEDED and not is_damaged):
                raise WrongState(
                    f"run {run_id} is {state}; only a failed, cancelled or stopped run can be retried"
                )
            if is_switched_off:
                raise WrongState(f"run {run_id} would stop at once: remove its kill switch, {switch}")
            if not self._store.views.get(run_id).attempts and self._runs.data_plan(run_id):
                self._store.tokens.unpin(run_id)
            if keeper and self._store.keepers.of(run_id):
                self._store.keepers.appoint(run_id, keeper)
            self._runs.set_saved_step(run_id, None)  # It may start over if no sound checkpoint is left.
            self._prepare_again(run_id, Trigger.RETRY, admission)
            admission.cap_priority(run_id)

    def restart(self, run_id: str, caller: Caller) -> None:
        """From its newest checkpoint. A running run loses the steps since, and takes them again."""
        admission = self._admission(run_id, caller)
        with self._store.transaction():
            self._check(run_id, Trigger.RESTART)
            if (state := self._runs.state(run_id)) in (State.RUNNING, State.PAUSED):
                self._prepare_again(run_id, Trigger.RESTART, admission)
            elif not state.is_final:
                raise WrongState(f"run {run_id} is {state}, so it starts from its checkpoint anyway")
        if state.is_final:
            self.retry(run_id, caller)

    def ask_for_a_sample(self, run_id: str) -> None:
        with self._store.transaction():
            if (state := self._runs.state(run_id)) is not State.RUNNING:
                raise WrongState(f"run {run_id} is {state}: `raytrain sample` gives text from its checkpoint")
            if not spec_of(self._store, run_id).train.sample_tokens:
                raise WrongState(f"run {run_id} makes no samples, because train.sample_tokens is 0")
            self._store.attempts.ask_for_a_sample(run_id)

    def set_priority(self, run_id: str, priority: Priority, caller: Caller) -> None:
        if not caller.is_admin:
            self._quotas(run_id).check_priority(priority)
        with self._store.transaction():
            self._unfinished(run_id, "given another priority")
            self._runs.set_priority(run_id, priority)

    def _check(self, run_id: str, trigger: Trigger) -> None:
        kind_of(self._store, run_id).check_trigger(self._store, run_id, trigger)

    def _unfinished(self, run_id: str, action: str) -> State:
        if (state := self._runs.state(run_id)).is_final:
            raise WrongState(f"run {run_id} is over ({state}), so it cannot be {action}")
        return state

    def _quotas(self, run_id: str) -> Quotas:
        return Quotas(self._home, self._store, self._store.views.get(run_id).owner)

    def _admission(self, run_id: str, caller: Caller) -> Admission:
        admission = Admission(self._home, self._store, self._store.views.get(run_id).owner, caller)
        admission.measure()
        return admission

    def _prepare_again(self, run_id: str, trigger: Trigger, admission: Admission) -> None:
        admission.check_again(run_id)
        self._runs.set_failures(run_id, 0)
        self._runs.transition(run_id, trigger, preparing_reason(self._runs.kind(run_id)), trigger)
        dependencies.line_up(self._store, run_id)

    def _change_workers(self, run_id: str, workers: int) -> None:
        spec = spec_of(self._store, run_id)
        spec.resources.workers, spec.resources.cpus = (
            workers,
            submitted_spec_of(self._store, run_id).resources.cpus,
        )
        is_pinned = self._runs.data_plan(run_id) is not None
        try:
            size = job_size(parse_spec(spec.to_json()), self.machines(), resolve=is_pinned)
            self._quotas(run_id).check_size(size)
            self._runs.set_size(run_id, size)
            self._runs.set_machines(run_id, self.machines())
        except BadInput as error:
            raise BadInput(f"run {run_id}: {error}") from None
        self._store.history.add_event(run_id, "workers", f"set to {workers}")

    def _lacks_its_model(self, run_id: str) -> bool:
        if self._runs.kind(run_id) != TRAINING:
            return False
        try:
            Weights(self._home, self._store).checkpoint(run_id, self._store.views.get(run_id).step)
        except Damage:
            return True
        return False
