"""Training runs, as the queue and the attempts meet them."""

from collections.abc import Callable, Sequence

from raytrain.control.accounts.quotas import access_policy_of, may_run_code
from raytrain.control.assignments import Ending, Launch
from raytrain.control.fitting import fast_paths
from raytrain.control.fitting.resources import admitted_machines, host_room, refitted
from raytrain.control.kinds.base import Kind
from raytrain.control.models.evaluations import ProgressCallback, pin_tasks
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.diagnose.curve_rules import loss_trend
from raytrain.diagnose.native_runs import trail_of
from raytrain.errors import LOSS_DIVERGED, SpecError
from raytrain.home import Home
from raytrain.metrics import CURVE_POINTS
from raytrain.spec import Spec, cost
from raytrain.spec.step_plans import automatic_paths, shape_of
from raytrain.spec.values import MAX_SIZE
from raytrain.store import Store
from raytrain.store.tokens import PrepareRequest
from raytrain.types.fast_paths import ProofTerms
from raytrain.types.findings import Severity
from raytrain.types.runs import Outcome, Slot
from raytrain.types.users import Caller
from raytrain.utils.formatting import gibibytes, plural

# After any other, a run may have brought a process down, and so is alone from then on.
_ORDERLY_OUTCOMES = {Outcome.FINISHED, Outcome.STOPPED, Outcome.YIELDED, Outcome.CANCELLED, Outcome.DISK_FULL}


class Training(Kind):
    needs_tokens = True

    def pinning(
        self, home: Home, store: Store, request: PrepareRequest
    ) -> Callable[[ProgressCallback], None] | None:
        if "eval" not in store.runs.spec(request.id) or (
            request.step and store.scores.scoring_of(request.id)
        ):
            return None

        def pin(doing: ProgressCallback) -> None:
            spec = spec_of(store, request.id)
            assert spec.eval
            scoring, _ = pin_tasks(home, spec.eval, access_policy_of(home, store, request.member), doing)
            with store.transaction():
                if store.tokens.is_open(request):
                    store.scores.set_scoring(request.id, scoring)

        return pin

    def launch(self, store: Store, run_id: str, slots: Sequence[Slot]) -> Launch:
        spec = spec_of(store, run_id)
        terms = fast_paths.terms_of(store, run_id, spec, slots[0])
        is_packed = len(slots) == 1 and 0 < slots[0].share < 1
        may_share = (
            is_packed
            and store.attempts.outcomes(run_id) <= _ORDERLY_OUTCOMES
            and not _needs_its_own_process(spec)
            and _gains_by_sharing(store, run_id, spec, slots[0], terms)
        )
        spec.checkpoint.at += store.sweeps.awaited_steps(run_id)
        spec.stop.steps = store.sweeps.rung_of(run_id) or spec.stop.steps
        affinity = shape_of(spec, slots[0].cpus)
        if len(slots) > spec.resources.least_workers:
            spec.train.cuda_graph = False
        spec.resources.workers = len(slots)
        return Launch(
            runner="raytrain.runtime.worker.rank:run_rank",
            spec=spec.to_json(),
            data_plan=store.runs.data_plan(run_id) or "",
            affinity=affinity,
            code=spec.code if spec.trains_with_own_code else None,
            may_share_process=may_share,
            proof=terms,
            has_paths_to_choose=bool(terms and automatic_paths(spec)),
        )

    def kill_switch(self, store: Store, run_id: str) -> str | None:
        return spec_of(store, run_id).stop.file

    def check_trust(self, store: Store, run_id: str, caller: Caller) -> None:
        require_trust(store, spec_of(store, run_id), caller)

    def finished(self, store: Store, run_id: str) -> Ending:
        spec = spec_of(store, run_id)
        if spec.last_step == spec.planned_steps:
            return Ending(Outcome.FINISHED, LOSS_DIVERGED if _has_diverged(store, run_id) else None)
        if spec.last_step == spec.stop.steps:
            limit = plural(spec.last_step, "step")
        else:
            limit = f"{spec.stop.tokens:,} tokens"
        return Ending(Outcome.STOPPED, f"it reached its limit of {limit}")

    def after_out_of_memory(self, store: Store, run_id: str, ending: Ending) -> Ending:
        """A larger grant comes first, because it changes no number. The global batch never changes."""
        spec = spec_of(store, run_id)
        on_the_host = ending.was_killed_for_memory
        # Each remedy changes the spec and says how, or gives None if it has nothing left to change.
        if on_the_host:
            change = _reserve_more(store, run_id, spec) or _halve_micro_batch(spec)
        else:
            change = _widen_share(store, run_id, spec) or _halve_micro_batch(spec) or _recompute(spec)
        if not change:
            advice = "Lower train.seq_len, or choose a smaller model"
            if spec.resources.gpu and not on_the_host:
                advice += ", or raise resources.gpu"
            return Ending(
                Outcome.FAILED, f"out of memory, even with one sequence at a time. {advice}. {ending.detail}"
            )
        try:
            store.runs.set_size(run_id, refitted(store, run_id, spec, strict=False))
        except SpecError as error:
            return Ending(Outcome.FAILED, f"out of memory, and the cluster cannot give it more: {error}")
        cause = ending.detail if on_the_host else "out of memory"
        return Ending(Outcome.OUT_OF_MEMORY, f"{cause}, so it goes on with {change}")

    def after_a_step_fault(self, store: Store, run_id: str, ending: Ending) -> Ending:
        return fast_paths.step_down(store, run_id, ending)


def _has_diverged(store: Store, run_id: str) -> bool:
    """By the rule of the diagnosis, so that a list of runs says what the run's own view does."""
    trail = trail_of(store.views.detail(run_id), *store.curves.thinned(run_id, CURVE_POINTS))
    return any(
        finding.code == "loss_rising" and finding.severity is Severity.ERROR for finding in loss_trend(trail)
    )


def require_trust(store: Store, spec: Spec, caller: Caller) -> None:
    if spec.own_functions and not may_run_code(store, caller):
        key = ("model", "from") if spec.model.inherited else next(iter(spec.own_functions))
        raise SpecError.at(key, "code runs only for those whom the admin trusts: `user set --may-run-code`")


def _needs_its_own_process(spec: Spec) -> bool:
    """A process has one profiler, and a GPU one random generator, for which runs with dropout would race."""
    return bool(spec.trains_with_own_code or spec.logging.profile or spec.has_dropout)


def _gains_by_sharing(store: Store, run_id: str, spec: Spec, slot: Slot, terms: ProofTerms | None) -> bool:
    """Without graphs the runs would take turns at the GIL. On a logical GPU they share only if told."""
    if not slot.gpu_bytes:
        return store.cluster.was_changed("share_processes")
    return fast_paths.expects_a_graph(store, run_id, spec, terms)


def _reserve_more(store: Store, run_id: str, spec: Spec) -> str | None:
    granted = store.runs.demand(run_id).memory_bytes or cost.host_bytes(spec)
    room = int(min(MAX_SIZE, host_room(spec, admitted_machines(store, run_id))))
    if granted >= room:
        return None
    spec.resources.memory = min(2 * granted, room)
    return f"{gibibytes(spec.resources.memory)} reserved instead of {gibibytes(granted)}"


def _widen_share(store: Store, run_id: str, spec: Spec) -> str | None:
    share = float(spec.resources.gpu)
    if not 0 < share < 1 or submitted_spec_of(store, run_id).resources.gpu != "auto":
        return None
    spec.resources.gpu = min(1.0, 2 * share)
    return f"{spec.resources.gpu:.0%} of a GPU instead of {share:.0%}"


def _halve_micro_batch(spec: Spec) -> str | None:
    before = cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES)
    if before == 1:
        return None
    spec.train.micro_batch_size = (before + 1) // 2
    return f"a micro-batch of {spec.train.micro_batch_size} instead of {before}"


def _recompute(spec: Spec) -> str | None:
    if not spec.resources.gpu or spec.train.activation_checkpointing or spec.model.has_a_factory:
        return None
    spec.train.activation_checkpointing = True
    return "train.activation_checkpointing"
