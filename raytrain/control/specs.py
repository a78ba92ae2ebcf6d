"""A training run's spec, typed. The store keeps it as JSON, and knows nothing of its keys."""

from dataclasses import replace

from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.recipes import digest_of
from raytrain.errors import BadInput
from raytrain.spec import Spec, parse_spec
from raytrain.store import Store
from raytrain.types.fast_paths import FAST_PATHS
from raytrain.types.runs import TRAINING

_KEYS_OF_A_PLAN = ("precision", "micro_batch_size", "activation_checkpointing", *FAST_PATHS)


def spec_of(store: Store, run_id: str) -> Spec:
    """With each `auto` as it has been resolved so far."""
    _require_training(store, run_id)
    return parse_spec(store.runs.spec(run_id))


def submitted_spec_of(store: Store, run_id: str) -> Spec:
    """With its defaults, and with each `auto` unresolved."""
    _require_training(store, run_id)
    return parse_spec(store.runs.submitted_spec(run_id))


def take_resolved(spec: Spec, resolved: Spec) -> None:
    """A sweep's branch inherits its parent's step plan, and the interval of the curve that they share."""
    for name in (*_KEYS_OF_A_PLAN, "eval_every"):
        setattr(spec.train, name, getattr(resolved.train, name))


def _require_training(store: Store, run_id: str) -> None:
    kind = store.runs.kind(run_id)
    if kind != TRAINING:
        raise BadInput(f"run {run_id} is of the kind {kind}, and this is only for training runs")


def scoring_keys(spec: Spec, plan: DataPlan) -> list[str]:
    """Each is equal for runs that are validated, or tested, on the same text."""
    return [validation_key(spec, plan), validation_key(spec, replace(plan, validation=plan.test))]


def validation_key(spec: Spec, plan: DataPlan) -> str:
    """A limit in batches, or packing, makes the text that is scored depend on the tokens."""
    sources = plan.validation or plan.sources
    shares = None if plan.validation else (spec.data.held_out_share, spec.data.test_share)
    token_limit = None
    if spec.train.eval_batches:
        token_limit = (spec.train.eval_batches * spec.tokens_per_step, plan.tokenizer)
    is_packed = any(source.examples for source in sources)
    packing = (spec.train.seq_len, plan.tokenizer) if is_packed else False
    corpora = [source.corpus + source.scored_part for source in sources]
    return digest_of(corpora, shares, spec.data.validation_bytes, token_limit, packing)
