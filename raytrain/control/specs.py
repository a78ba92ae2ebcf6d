"""A training run's spec, typed. The store keeps it as JSON, and knows nothing of its keys."""

from dataclasses import replace

from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.recipes import digest_of
from raytrain.errors import BadInput
from raytrain.spec import Spec, parse_spec
from raytrain.store import Store
from raytrain.types.fast_paths import FAST_PATHS
from raytrain.types.runs import TRAINING

_RESOLVED_BY_WORKER = ("precision", "micro_batch_size", "activation_checkpointing", *FAST_PATHS)


def spec_of(store: Store, run_id: str) -> Spec:
    """With each `auto` as it has been resolved so far."""
    _require_training(store, run_id)
    return parse_spec(store.runs.spec(run_id))


def submitted_spec_of(store: Store, run_id: str) -> Spec:
    """With its defaults, and with each `auto` unresolved."""
    _require_training(store, run_id)
    return parse_spec(store.runs.submitted_spec(run_id))


def take_resolved(spec: Spec, resolved: Spec) -> None:
    """Takes over each `auto` that a worker has resolved for its device."""
    for name in _RESOLVED_BY_WORKER:
        setattr(spec.train, name, getattr(resolved.train, name))


def _require_training(store: Store, run_id: str) -> None:
    if (kind := store.runs.kind(run_id)) != TRAINING:
        raise BadInput(f"run {run_id} is of the kind {kind}, and this is only for training runs")


def scoring_keys(spec: Spec, plan: DataPlan) -> list[str]:
    """Each is equal for runs that are validated, or tested, on the same text."""
    return [validation_key(spec, plan), validation_key(spec, replace(plan, validation=plan.test))]


def validation_key(spec: Spec, plan: DataPlan) -> str:
    """A limit in batches, or packing, makes the text that is scored depend on the tokens."""
    data, sources = spec.data, plan.validation or plan.sources
    shares = None if plan.validation else (data.held_out_share, data.test_share)
    by_tokens = spec.train.eval_batches and (spec.train.eval_batches * spec.tokens_per_step, plan.tokenizer)
    packing = any(source.examples for source in sources) and (spec.train.seq_len, plan.tokenizer)
    return digest_of([source.corpus for source in sources], shares, data.validation_bytes, by_tokens, packing)
