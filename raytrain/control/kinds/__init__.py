"""The kinds of job. The queue, the attempts and the views ask a `Kind` for all that differs between them."""

from raytrain.control.kinds.base import Kind
from raytrain.control.kinds.command import Command
from raytrain.control.kinds.evaluation import EvaluationKind
from raytrain.control.kinds.training import Training
from raytrain.store import Store
from raytrain.types.runs import COMMAND, EVALUATION, LEASE, TRAINING

KINDS: dict[str, Kind] = {
    TRAINING: Training(),
    COMMAND: Command(),
    LEASE: Command(),
    EVALUATION: EvaluationKind(),
}


def kind_of(store: Store, run_id: str) -> Kind:
    return KINDS[store.runs.kind(run_id)]
