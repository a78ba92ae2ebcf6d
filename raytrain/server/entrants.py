"""From the store to what experiments are given."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.data.plans import DataPlan
from raytrain.data.recipes import digest_of
from raytrain.errors import DIVERGED, NotFound
from raytrain.experiments.ranking import Entrant
from raytrain.lifecycle import FINISHED_WELL
from raytrain.spec import Spec, cost, parse_spec
from raytrain.store import Store

_SEEDS = ("train.seed", "data.seed")
_CHANGE_NO_RESULT = (
    *("name", "priority", "publish", "logging", "resources", "stop.file"),
    *("train.log_every", "train.eval_every", "train.sample_prompt", "train.sample_tokens"),
    *("checkpoint.every", "checkpoint.keep", "checkpoint.at", "checkpoint.best"),
)


def run_ids_of(store: Store, references: Sequence[str], asker: str | None) -> list[str]:
    """A sweep stands for its members."""
    ids: list[str] = []
    for reference in references:
        try:
            ids += store.sweeps.members(store.sweeps.resolve(reference, asker))
        except NotFound:
            ids.append(store.runs.resolve(reference, asker))
    return list(dict.fromkeys(ids))


def entrants_of(store: Store, run_ids: Sequence[str]) -> list[Entrant]:
    with store.snapshot():
        return [_entrant(store, run_id) for run_id in run_ids]


def _entrant(store: Store, run_id: str) -> Entrant:
    run, spec = store.views.get(run_id), parse_spec(store.runs.spec(run_id))
    text, last = store.runs.data_plan(run_id), store.curves.last(run_id, validated=True)
    plan = DataPlan.from_json(text) if text else None
    seconds, gpu_seconds = store.attempts.time_of(run_id, time.time())
    written = _flat(store.runs.submitted_spec(run_id), "")
    return Entrant(
        id=run.id,
        name=run.name,
        state=run.state,
        settings={key: value for key, value in written if key not in _SEEDS},
        seed=(spec.train.seed, spec.train.seed if spec.data.seed is None else spec.data.seed),
        overrides=store.sweeps.overrides_of(run_id),
        is_complete=run.state in FINISHED_WELL and (run.step == spec.last_step or spec.is_endless),
        has_diverged=(run.reason or "").startswith(DIVERGED),
        val_loss=last.get("val_loss"),
        val_bpb=last.get("val_bpb"),
        validation=_validation_key(spec, plan) if plan else None,
        tokenizer=plan.tokenizer if plan else None,
        parameters=run.parameters,
        non_embedding_parameters=cost.non_embedding_parameters(spec),
        tokens=run.tokens,
        flops=run.step * cost.flops_per_step(spec),
        seconds=seconds,
        gpu_hours=gpu_seconds / 3600,
    )


def _flat(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if (key := f"{prefix}{name}") in _CHANGE_NO_RESULT:
            continue
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        yield from _flat(value, f"{key}.") if isinstance(value, dict) else [(key, value)]


def _validation_key(spec: Spec, plan: DataPlan) -> str:
    """A limit in batches, or packing, makes the text that is scored depend on the tokens."""
    data, sources = spec.data, plan.validation or plan.sources
    shares = None if plan.validation else (data.held_out_share, data.test_share)
    by_tokens = spec.train.eval_batches and (spec.train.eval_batches * spec.tokens_per_step, plan.tokenizer)
    packing = any(source.examples for source in sources) and (spec.train.seq_len, plan.tokenizer)
    return digest_of([source.corpus for source in sources], shares, data.validation_bytes, by_tokens, packing)
