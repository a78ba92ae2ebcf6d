"""From the store to what experiments are given."""

import shlex
import time
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import getitem
from typing import Any

from raytrain.control.specs import scoring_keys, spec_of, submitted_spec_of, validation_key
from raytrain.data.loading.plans import DataPlan
from raytrain.errors import DIVERGED, dotted
from raytrain.experiments.ranking import OWN_SETTING, ComparedRun, Value
from raytrain.experiments.settings import settled
from raytrain.spec import Spec, cost
from raytrain.spec.presets import PRESETS
from raytrain.spec.sections.sources import BUILT_IN_TOKENIZERS
from raytrain.spec.traits import Affects, settings_of
from raytrain.store import Store
from raytrain.types.comparisons import Comparison
from raytrain.types.lifecycle import FINISHED_WELL
from raytrain.types.runs import COMMAND, Run
from raytrain.types.scores import Difference

_SEEDS = ("train.seed", "data.seed")


def trials_of(store: Store, run_ids: Sequence[str]) -> list[ComparedRun]:
    with store.snapshot():
        trials = [(_command if store.runs.kind(each) == COMMAND else _trial)(store, each) for each in run_ids]
    return settled(trials)


def _command(store: Store, run_id: str) -> ComparedRun:
    """Its environment and its files may differ from another's, so each is a setting of its own."""
    run, last = store.views.get(run_id), store.curves.last(run_id, validated=True)
    seconds, gpu_seconds = store.attempts.time_of(run_id, time.time())
    return ComparedRun(
        id=run.id,
        name=run.name,
        state=run.state,
        settings={"command": shlex.join(store.runs.spec(run_id)["command"]), OWN_SETTING: run.id},
        seed=(0, 0),
        overrides={},
        is_complete=run.state in FINISHED_WELL,
        has_diverged=False,
        val_loss=last.get("val_loss"),
        val_bpb=None,
        validation=COMMAND,
        tokenizer=None,
        parameters=0,
        non_embedding_parameters=0,
        tokens=0,
        flops=0,
        seconds=seconds,
        gpu_hours=gpu_seconds / 3600,
    )


def _trial(store: Store, run_id: str) -> ComparedRun:
    run, spec = store.views.get(run_id), spec_of(store, run_id)
    text, last = store.runs.data_plan(run_id), store.curves.last(run_id, validated=True)
    plan = DataPlan.from_json(text) if text else None
    seconds, gpu_seconds = store.attempts.time_of(run_id, time.time())
    written = _settings_that_matter(submitted_spec_of(store, run_id))
    return ComparedRun(
        id=run.id,
        name=run.name,
        state=run.state,
        settings={key: value for key, value in written if key not in _SEEDS},
        resolved=dict(_settings_that_matter(spec)) | _preset_of(spec),
        contents=_contents(spec, plan) if plan else {},
        seed=(spec.train.seed, spec.train.seed if spec.data.seed is None else spec.data.seed),
        overrides=store.sweeps.overrides_of(run_id),
        is_complete=run.state in FINISHED_WELL and (run.step == spec.last_step or spec.is_endless),
        has_diverged=(run.reason or "").startswith(DIVERGED),
        val_loss=last.get("val_loss"),
        val_bpb=last.get("val_bpb"),
        validation=validation_key(spec, plan) if plan else None,
        tokenizer=plan.tokenizer if plan else None,
        parameters=run.parameters,
        non_embedding_parameters=cost.non_embedding_parameters(spec),
        tokens=run.tokens,
        flops=run.step * cost.flops_per_step(spec),
        others=dict(_other_values(store, run, spec, plan)) if plan else {},
        seconds=seconds,
        gpu_hours=gpu_seconds / 3600,
    )


def _preset_of(spec: Spec) -> dict[str, str]:
    shape = spec.model.layers, spec.model.hidden
    names = [name for name, each in PRESETS.items() if (each.layers, each.hidden) == shape]
    return {"model.preset": names[0]} if names else {}


def _contents(spec: Spec, plan: DataPlan) -> dict[str, str]:
    """The hash of what each name stood for."""
    named = {f"data.sources.{n}": source.corpus or source.key for n, source in enumerate(plan.sources)}
    named |= {"model.from": plan.base_model} if plan.base_model else {}
    is_given = isinstance(spec.data.tokenizer, str) and spec.data.tokenizer not in BUILT_IN_TOKENIZERS
    named |= {"data.tokenizer": plan.tokenizer} if plan.tokenizer and is_given else {}
    return {key: digest if "-" in digest else digest[:12] for key, digest in named.items()}


def _other_values(store: Store, run: Run, spec: Spec, plan: DataPlan) -> Iterator[tuple[str, Value]]:
    """Those of its last step, or of the last that is scored while it trains."""
    last = store.curves.last(run.id)
    test = scoring_keys(spec, plan)[1] if "test_loss" in last else ""
    for name, data in (("test_loss", f"{test}:{plan.tokenizer}"), ("test_bpb", test)):
        if name in last:
            yield name, Value(last[name], data)
    for step, task, score in store.scores.of(run.id):
        for name, value in score.as_record.items() if step == run.step or not run.state.is_final else ():
            is_by_token = "loss" in score.metrics and not name.endswith("bits_per_byte")
            yield name, Value(value, f"{task}:{plan.tokenizer}" if is_by_token else task)


def differences_of(store: Store, comparison: Comparison) -> list[Difference]:
    """The first row's first run against that of each other row, on the items of the task that ranks them."""
    from raytrain.evaluation.measures import difference

    measured = []
    for row in (row for row in comparison.rows[:21] if row.score is not None):
        for run_id in row.runs:
            if own := [
                each for each in store.scores.of(run_id) if comparison.measure in each.score.as_record
            ]:
                measured.append((run_id, store.scores.get(run_id, own[-1].number, own[-1].task)))
                break
    metric, pairs = comparison.measure.rpartition("/")[2], product(measured[:1], measured[1:])
    found = (a and b and difference(a, b, metric, (first, second)) for (first, a), (second, b) in pairs)
    return [each for each in found if each]


def _settings_that_matter(spec: Spec) -> Iterator[tuple[str, Any]]:
    values = spec.to_json()  # for values as JSON has them
    for setting in settings_of(spec):
        if setting.affects not in (Affects.NOTHING, Affects.EXECUTION):
            yield from _flat(dotted(setting.key), reduce(getitem, setting.key, values))  # type: ignore[arg-type]


def _flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _flat(f"{key}.{name}", inner)
    if not isinstance(value, dict):
        yield key, value
