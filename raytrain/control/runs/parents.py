"""Gives a run that waited for its parents what it takes from them, now that they are over."""

from raytrain.control.models.lineage import Lineage, awaited_runs
from raytrain.control.runs import dependencies
from raytrain.control.runs.own_code import inherit_code
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.tokens import PrepareRequest
from raytrain.types.runs import TRAINING
from raytrain.types.users import submitter_of


def take_from_parents(home: Home, store: Store, request: PrepareRequest) -> None:
    """It reads whole checkpoints, so call it in a thread of its own."""
    run_id = request.id
    if request.kind != TRAINING:
        return
    given = submitted_spec_of(store, run_id)
    if not awaited_runs(given):
        return
    caller = submitter_of(request.member)
    lineage = Lineage(home, store)
    spec = lineage.resolved(given, caller)
    inherit_code(home, store, given, spec, lineage.code_of_the_parent(spec), caller)
    lineage.verify_parent_checkpoint(spec)
    with store.transaction():
        if not store.tokens.is_open(request):
            return
        if awaited_runs(spec):  # A parent has been retried since it ended.
            dependencies.line_up(store, run_id)
            return
        store.runs.set_submitted_spec(run_id, spec.to_json())
        current = spec_of(store, run_id)  # These may have been changed while it waited.
        spec.name = current.name
        spec.priority = current.priority
        spec.resources = current.resources
        store.runs.set_spec(run_id, spec.to_json())
        lineage.inherit(run_id, spec)
