"""What users do to runs that exist. Each change is one transaction; the actors follow the store."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress

from raytrain.control.accounts.quotas import Quotas
from raytrain.control.fitting.resources import job_size, known_cluster
from raytrain.control.kinds import kind_of
from raytrain.control.models.weights import Weights
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.errors import BadInput, Damage, RaytrainError
from raytrain.handover import KeeperProcess, saved_handover
from raytrain.home import Home
from raytrain.spec import parse_spec
from raytrain.spec.sections.references import RUN_PREFIX
from raytrain.store import Store
from raytrain.store.runs import preparing_reason
from raytrain.types.commands import Keeper
from raytrain.types.lifecycle import Phase, State, Trigger, WrongState
from raytrain.types.runs import KEPT, TRAINING, Priority, YieldCause
from raytrain.types.users import Caller
from raytrain.utils.threads import in_thread

KILL_SWITCH_TIMEOUT_SECONDS = 2.0
_RETRIED_WITH_A_NEW_KEEPER = (State.FAILED, State.CANCELLED)


class RunActions:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._runs = store.runs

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
        admission = self._admission(run_id, caller)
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
        admission = self._admission(run_id, caller)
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
        admission = self._admission(run_id, caller)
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
        machines = known_cluster(self._store).machine_types
        try:
            size = job_size(parse_spec(spec.to_json()), machines, resolve=is_pinned)
            self._quotas(run_id).check_size(size)
            self._runs.set_size(run_id, size)
            self._runs.set_machines(run_id, machines)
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

    def _admission(self, run_id: str, caller: Caller) -> Admission:
        return Admission.measured(self._home, self._store, self._owner_of(run_id), caller)
