"""The service's part in a step plan: the terms of its proof, storing it, and the step down after a fault."""

from contextlib import suppress

from raytrain.control.assignments import Ending
from raytrain.control.fitting.resources import memory_key_of, refitted
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.data.loading.plans import DataPlan
from raytrain.errors import RaytrainError
from raytrain.spec import Spec, cost
from raytrain.spec.step_plans import automatic_paths, plan_of, with_plan
from raytrain.store import Store
from raytrain.store.proofs import Measure
from raytrain.store.runs import JobSize
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice, ProofTerms, StepPlan
from raytrain.types.lifecycle import State
from raytrain.types.runs import Outcome, Slot


def terms_of(store: Store, run_id: str, spec: Spec, slot: Slot) -> ProofTerms | None:
    """None if the attempt makes no proof."""
    settings = store.cluster.settings()
    if settings.proof == "off" or (settings.proof == "gpu" and not slot.gpu_bytes):
        return None
    automatic = automatic_paths(submitted_spec_of(store, run_id))
    steps = (store.runs.size(run_id).last_step or spec.last_step) * store.queue.count_alike_in_sweep(run_id)
    return ProofTerms(automatic, steps, settings.hang_seconds)


def size_for_an_early_proof(store: Store, run_id: str) -> JobSize | None:
    """What a preparing run will ask for. None if it needs no proof, or its step depends on its data."""
    spec = spec_of(store, run_id)
    stored_plan = store.runs.data_plan(run_id)
    has_examples = stored_plan and any(source.examples for source in DataPlan.from_json(stored_plan).sources)
    is_known = spec.model.vocab and not (
        spec.model.base or spec.distill or has_examples or spec.is_budget_open
    )
    if (
        not is_known
        or not automatic_paths(spec)
        or spec.trains_with_own_code
        or spec.resources.least_workers > 1
    ):
        return None
    with suppress(RaytrainError):  # Its preparation will meet the same refusal, and report it.
        return refitted(store, run_id, spec)
    return None


def expects_a_graph(store: Store, run_id: str, spec: Spec, terms: ProofTerms | None) -> bool:
    if spec.train.cuda_graph != "auto" or not terms:
        return spec.train.cuda_graph is True
    measures = store.proofs.measures(memory_key_of(store, run_id, spec))
    if measures:
        return any(measure.has_graph for measure in measures)
    return cost.repays_a_proof(spec, terms.steps)


def note_plan(store: Store, run_id: str, plan: StepPlan, choice: PathChoice) -> bool:
    """Call it in a transaction. Returns whether the proof brought a new measure of the shape's memory."""
    if any(attempt.borrowed_gpus for attempt in store.attempts.open(run_id)):
        return False  # A gang does without some fast paths, and the run takes them again when it shrinks.
    spec = with_plan(spec_of(store, run_id), plan)
    store.runs.set_spec(run_id, spec.to_json())
    store.proofs.set_paths(run_id, [*_unexplained_paths(store, run_id, plan), *choice.paths], choice.proof)
    store.proofs.release(run_id)
    trial = choice.trial
    if not (choice.proof and trial):
        return False
    store.runs.expect_speed(run_id, trial.step_seconds)
    if not trial.peak_bytes:
        return False
    measure = Measure(choice.card, plan.micro_batch_size, trial.peak_bytes, "cuda_graph" in trial.paths)
    key = memory_key_of(store, run_id, spec)
    if measure in store.proofs.measures(key):
        return False
    store.proofs.note_measure(choice.proof, key, measure)
    return True


def _unexplained_paths(store: Store, run_id: str, plan: StepPlan) -> list[FastPath]:
    """Those for which no reason is stored yet. A worker gives one only for what it had to decide."""
    automatic = automatic_paths(submitted_spec_of(store, run_id))
    explained = {path.name for path in store.proofs.paths_of(run_id)}
    return [
        FastPath(name, plan.uses(name), "it was chosen before" if name in automatic else "the spec says so")
        for name in FAST_PATHS
        if name not in explained
    ]


def resize_waiting(store: Store, run_id: str) -> None:
    """Runs like it get the share that its proof measured. Their micro-batch stays, and so does the proof."""
    for other in store.queue.unstarted_like(run_id):
        # Another run's trouble must not fail this one.
        with suppress(RaytrainError), store.transaction(durable=False):
            if store.runs.state(other) is State.QUEUED and store.runs.demand(other).gpu:
                spec = spec_of(store, other)
                spec.resources.gpu = submitted_spec_of(store, other).resources.gpu
                store.runs.set_size(other, refitted(store, other, spec, strict=False))


def step_down(store: Store, run_id: str, ending: Ending) -> Ending:
    """Turns the highest proved path off. If the run also fails with all of them off, clears their blame."""
    spec = spec_of(store, run_id)
    plan = plan_of(spec)
    automatic = automatic_paths(submitted_spec_of(store, run_id))
    proved = [name for name in plan.fast_paths if name in automatic] if store.proofs.key_of(run_id) else []
    if not proved:
        store.proofs.acquit(run_id)
        asked = [f"train.{name}" for name in plan.without(*automatic).fast_paths]
        if asked and ending.outcome is Outcome.FAILED:
            return ending._replace(detail=f"{ending.detail} (the spec turns on {' and '.join(asked)})")
        return ending
    name = proved[-1]
    store.proofs.blame(run_id, plan.fast_paths, f"run {run_id} had a fault on it: {ending.detail}")
    store.runs.set_spec(run_id, with_plan(spec, plan.without(name)).to_json())
    store.proofs.set_paths(
        run_id, [FastPath(name, False, f"the run had a fault on it: {ending.detail}", failed=True)]
    )
    return Ending(Outcome.INTERRUPTED, f"it goes on without train.{name}, after {ending.detail}")
