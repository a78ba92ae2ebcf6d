"""Reads runs from the store in the form in which `raytrain.experiments` ranks and compares them."""

import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raytrain.control.experiments.pinned_data import PinnedDataReader, scoring_settings
from raytrain.control.specs import scoring_keys, spec_of, submitted_spec_of
from raytrain.data.loading.plans import DataPlan
from raytrain.errors import DIVERGED, dotted
from raytrain.experiments.command_lines import SEED
from raytrain.experiments.halving import HALVED
from raytrain.experiments.runs import OWN_SETTING, ComparedRun, Value
from raytrain.experiments.settings import settled
from raytrain.metrics import is_score
from raytrain.spec import Spec, cost
from raytrain.spec.presets import PRESETS
from raytrain.spec.sections.sources import BUILT_IN_TOKENIZERS
from raytrain.spec.traits import Affects, settings_of
from raytrain.store import Store
from raytrain.store.results.scores import StoredScore
from raytrain.types.comparisons import Comparison
from raytrain.types.lifecycle import FINISHED_WELL
from raytrain.types.runs import COMMAND, Run
from raytrain.types.scores import Difference, Measured
from raytrain.utils import formatting as fmt

_SEEDS = ("train.seed", "data.seed")
_NOT_AMONG_OTHERS = ("val_loss", "val_bpb")
_OF_THE_VALIDATION_TEXT = (
    "val_loss",
    "val_bpb",
    "val_accuracy",
    "val_entropy",
    "val_reward_accuracy",
    "val_reward_margin",
)
_PER_TOKEN = ("loss", "best_loss", "accuracy", "entropy")
MAX_COMPARED = 20  # rows that are compared with the first


def trials_of(store: Store, run_ids: Sequence[str]) -> list[ComparedRun]:
    trials = []
    reader = PinnedDataReader(store)
    with store.snapshot():
        for run_id in run_ids:
            if store.runs.kind(run_id) == COMMAND:
                trials.append(_command(store, run_id))
            else:
                trials.append(_training_run(store, run_id, reader))
    return settled(trials)


def _command(store: Store, run_id: str) -> ComparedRun:
    """Two equal command lines may differ in their environment and files, so only a sweep's are grouped."""
    run = store.views.get(run_id)
    latest = store.curves.latest(run_id)
    seconds, gpu_seconds = store.attempts.time_of(run_id, time.time())
    overrides = store.sweeps.overrides_of(run_id)
    seed = overrides.get(SEED, 0)
    # A member of a sweep has its command as it was written, with `{name}` in it.
    settings = {"command": shlex.join(store.runs.written_spec(run_id)["command"])}
    settings |= {key: value for key, value in overrides.items() if key != SEED}
    code = store.command_records.summary(run_id)
    return ComparedRun(
        id=run.id,
        name=run.name,
        state=run.state,
        settings=settings | {OWN_SETTING: run.sweep or run.id},
        contents={"code": code.script_hash} if code and code.script_hash else {},
        seed=(seed, seed),
        overrides=overrides,
        others={
            name: Value(value, COMMAND) for name, value in latest.items() if name not in _NOT_AMONG_OTHERS
        },
        is_complete=run.state in FINISHED_WELL,
        has_diverged=False,
        val_loss=latest.get("val_loss"),
        val_bpb=latest.get("val_bpb"),
        validation=COMMAND,
        tokenizer=None,
        parameters=0,
        non_embedding_parameters=0,
        tokens=0,
        steps=run.step,
        is_validated="val_loss" in latest,
        flops=0,
        seconds=seconds,
        gpu_hours=gpu_seconds / 3600,
    )


def _training_run(store: Store, run_id: str, reader: PinnedDataReader) -> ComparedRun:
    run = store.views.get(run_id)
    spec = spec_of(store, run_id)
    stored_plan = store.runs.data_plan(run_id)
    plan = DataPlan.from_json(stored_plan) if stored_plan else None
    last = store.curves.last(run_id, validated=True)
    seconds, gpu_seconds = store.attempts.time_of(run_id, time.time())
    submitted = _settings_that_matter(submitted_spec_of(store, run_id))
    is_complete = run.state in FINISHED_WELL and (run.step == spec.last_step or spec.is_endless)
    has_had_its_time = spec.train.time and run.step == spec.planned_steps
    trial = ComparedRun(
        id=run.id,
        name=run.name,
        state=run.state,
        settings={key: value for key, value in submitted if key not in _SEEDS},
        resolved=dict(_settings_that_matter(spec)) | _preset_of(spec),
        seed=(spec.train.seed, spec.data_seed),
        overrides=store.sweeps.overrides_of(run_id),
        is_complete=is_complete,
        time_in_steps=_time_on_its_hardware(store, run_id, spec) if has_had_its_time else None,
        has_diverged=(run.reason or "").startswith(DIVERGED),
        val_loss=last.get("val_loss"),
        val_bpb=last.get("val_bpb"),
        is_validated=bool(last),
        was_halved=(run.reason or "").startswith(HALVED),
        validation=None,
        tokenizer=None,
        parameters=run.parameters,
        non_embedding_parameters=cost.non_embedding_parameters(spec),
        tokens=run.tokens,
        steps=run.step,
        flops=run.step * cost.flops_per_step(spec),
        seconds=seconds,
        gpu_hours=gpu_seconds / 3600,
    )
    if not plan:
        return trial
    validation_key, test_key = scoring_keys(spec, plan)
    scores = store.scores.of(run_id)
    return replace(
        trial,
        validation=validation_key,
        test=test_key if spec.data.test else None,
        tokenizer=plan.tokenizer,
        contents=_contents(spec, plan),
        data=(*reader.sources(plan), *reader.tasks(run_id, spec, scores)),
        scoring=scoring_settings(spec, plan),
        others=dict(_test_values(store, run, plan, test_key))
        | dict(_task_values(run, plan, scores))
        | dict(_logged_values(store, run, plan, validation_key)),
    )


def _time_on_its_hardware(store: Store, run_id: str, spec: Spec) -> str:
    """Such as `300 s on 2 cores of AMD EPYC`. Times on other hardware are not equal."""
    demand = store.runs.demand(run_id)
    devices = sorted({each.device for each in store.attempts.environments(run_id)})
    amount = f"{demand.gpus:g}" if demand.gpu else fmt.plural(demand.workers * demand.cpus, "core")
    return f"{spec.train.time:,.10g} s on {amount} of {', '.join(devices)}"


def _preset_of(spec: Spec) -> dict[str, str]:
    shape = spec.model.layers, spec.model.hidden
    names = [name for name, each in PRESETS.items() if (each.layers, each.hidden) == shape]
    return {"model.preset": names[0]} if names else {}


def _contents(spec: Spec, plan: DataPlan) -> dict[str, str]:
    """Returns the hashes of the model and the tokenizer that the spec names, as they were pinned."""
    hashes = {}
    if plan.base_model:
        hashes["model.from"] = plan.base_model
    if plan.teacher:
        hashes["distill.teacher"] = plan.teacher
    names_a_tokenizer = (
        isinstance(spec.data.tokenizer, str) and spec.data.tokenizer not in BUILT_IN_TOKENIZERS
    )
    if plan.tokenizer and names_a_tokenizer:
        hashes["data.tokenizer"] = plan.tokenizer
    return hashes


def _test_values(store: Store, run: Run, plan: DataPlan, test_key: str) -> Iterator[tuple[str, Value]]:
    """Each value says what it was measured on. A loss per token also depends on the tokenizer."""
    last = store.curves.last(run.id)
    if "test_loss" in last:
        yield "test_loss", Value(last["test_loss"], f"{test_key}:{plan.tokenizer}")
    if "test_bpb" in last:
        yield "test_bpb", Value(last["test_bpb"], test_key)


def _logged_values(
    store: Store, run: Run, plan: DataPlan, validation_key: str
) -> Iterator[tuple[str, Value]]:
    """Yields the last value of every other metric, with what it was measured on."""
    for name, value in store.curves.latest(run.id).items():
        if name in (*_NOT_AMONG_OTHERS, "test_loss", "test_bpb") or is_score(name):
            continue
        metric = name.partition("/")[0]
        text = validation_key if metric in _OF_THE_VALIDATION_TEXT else ""
        tokenizer = plan.tokenizer if metric.removeprefix("val_") in _PER_TOKEN else ""
        yield name, Value(value, f"{text}:{tokenizer}")


def _task_values(run: Run, plan: DataPlan, scores: Sequence[StoredScore]) -> Iterator[tuple[str, Value]]:
    """Yields the scores of the run's last step, or its newest while it trains."""
    for step, task, score in scores:
        if run.state.is_final and step != run.step:
            continue
        for name, value in score.as_record.items():
            is_per_token = "loss" in score.metrics and not name.endswith("bits_per_byte")
            yield name, Value(value, f"{task}:{plan.tokenizer}" if is_per_token else task)


def differences_of(store: Store, comparison: Comparison) -> list[Difference]:
    """Compares the first row with each other row, item by item, on the task that ranks them."""
    from raytrain.evaluation.measures import difference

    results = []
    for row in comparison.rows[: 1 + MAX_COMPARED]:
        if row.score is not None:
            result = _first_result(store, row.runs, comparison.measure)
            if result:
                results.append(result)
    if not results:
        return []
    metric = comparison.measure.rpartition("/")[2]
    best_id, best = results[0]
    differences = []
    for other_id, other in results[1:]:
        found = difference(best, other, metric, (best_id, other_id)) if best and other else None
        if found:
            differences.append(found)
    return differences


def _first_result(store: Store, run_ids: Sequence[str], measure: str) -> tuple[str, Measured | None] | None:
    """Returns the first of these runs that was scored on the measure, with its last result."""
    for run_id in run_ids:
        scored = [stored for stored in store.scores.of(run_id) if measure in stored.score.as_record]
        if scored:
            return run_id, store.scores.get(run_id, scored[-1].number, scored[-1].task)
    return None


def _settings_that_matter(spec: Spec) -> Iterator[tuple[str, Any]]:
    """Yields each setting that affects the result, as its dotted key and its JSON value."""
    values = spec.to_json()
    for setting in settings_of(spec):
        if setting.affects not in (Affects.NOTHING, Affects.EXECUTION):
            value: Any = values
            try:
                for part in setting.key:
                    value = value[part]
            except KeyError:  # The JSON gives a length in tokens while the sequence length is open.
                value = setting.value
            yield from _flattened(dotted(setting.key), value)


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}", inner)
    else:
        yield key, value
