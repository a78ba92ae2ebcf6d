"""A run's fast paths: the terms of their proof, what is learnt from it, and the step down after a fault."""

from contextlib import suppress

from raytrain.control.assignments import Ending
from raytrain.control.fitting.resources import refitted, shape_of
from raytrain.control.specs import spec_of, submitted_spec_of, take_resolved
from raytrain.errors import RaytrainError
from raytrain.spec import Spec, cost
from raytrain.store import Store
from raytrain.store.proofs import Measure
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice, ProofTerms
from raytrain.types.lifecycle import State
from raytrain.types.runs import Outcome, Slot


def _automatic(store: Store, run_id: str) -> tuple[str, ...]:
    train = submitted_spec_of(store, run_id).train
    return tuple(name for name in FAST_PATHS if getattr(train, name) == "auto")


def terms_of(store: Store, run_id: str, spec: Spec, slot: Slot) -> ProofTerms | None:
    settings = store.cluster.settings()
    if settings.proof == "off" or (settings.proof == "gpu" and not slot.gpu_bytes):
        return None
    steps = spec.last_step * store.queue.count_alike_in_sweep(run_id)
    return ProofTerms(_automatic(store, run_id), steps, settings.hang_seconds)


def expects_a_graph(store: Store, run_id: str, spec: Spec, terms: ProofTerms | None) -> bool:
    if spec.train.cuda_graph != "auto" or not terms:
        return spec.train.cuda_graph is True
    measures = store.proofs.measures(shape_of(store, run_id, spec))
    return any(each.has_graph for each in measures) if measures else cost.repays_a_proof(spec, terms.steps)


def note_choice(store: Store, run_id: str, resolved: Spec, choice: PathChoice) -> bool:
    """Call it in a transaction. True if it brought a new measure of the shape's memory."""
    take_resolved(spec := spec_of(store, run_id), resolved)
    store.runs.set_spec(run_id, spec.to_json())
    automatic, known = _automatic(store, run_id), {path.name for path in store.proofs.paths_of(run_id)}
    fixed = [
        FastPath(
            name,
            getattr(spec.train, name),
            "it was chosen before" if name in automatic else "the spec says so",
        )
        for name in FAST_PATHS.keys() - known
    ]
    store.proofs.set_paths(run_id, [*fixed, *choice.paths], choice.proof)
    store.proofs.release(run_id)
    if choice.proof and (trial := choice.trial):
        store.runs.expect_speed(run_id, trial.step_seconds)
        if trial.peak_bytes:
            micro_batch, has_graph = cost.micro_batch_size(spec, 0), "cuda_graph" in trial.paths
            measure = Measure(choice.card, micro_batch, trial.peak_bytes, has_graph)
            if measure not in store.proofs.measures(shape := shape_of(store, run_id, spec)):
                store.proofs.note_measure(choice.proof, shape, measure)
                return True
    return False


def resize_waiting(store: Store, run_id: str) -> None:
    """Runs like it get the share that its proof measured. Their micro-batch stays, and so does the proof."""
    for other in store.queue.unstarted_like(run_id):
        with suppress(RaytrainError), store.transaction(durable=False):  # its trouble is not this run's
            if store.runs.state(other) is State.QUEUED and store.runs.demand(other).gpu:
                spec = spec_of(store, other)
                spec.resources.gpu = submitted_spec_of(store, other).resources.gpu
                store.runs.set_size(other, refitted(store, other, spec, strict=False))


def step_down(store: Store, run_id: str, ending: Ending) -> Ending:
    """Turns the highest proved path off. A fault that outlasts them all was none of theirs."""
    spec, automatic = spec_of(store, run_id), _automatic(store, run_id)
    used = [name for name in FAST_PATHS if getattr(spec.train, name) is True]
    proved = [name for name in used if name in automatic and store.proofs.key_of(run_id)]
    if not proved:
        store.proofs.acquit(run_id)
        asked = [f"train.{name}" for name in used if name not in automatic]
        hint = (
            f" (the spec turns on {' and '.join(asked)})"
            if asked and ending.outcome is Outcome.FAILED
            else ""
        )
        return ending._replace(detail=f"{ending.detail}{hint}")
    name = proved[-1]
    store.proofs.blame(run_id, used, f"run {run_id} had a fault on it: {ending.detail}")
    setattr(spec.train, name, False)
    store.runs.set_spec(run_id, spec.to_json())
    store.proofs.set_paths(
        run_id, [FastPath(name, False, f"the run had a fault on it: {ending.detail}", failed=True)]
    )
    return Ending(Outcome.INTERRUPTED, f"it goes on without train.{name}, after {ending.detail}")
