"""Runs side by side: the settings that differ, the scores, the curves and the verdict."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median_low, stdev
from typing import Any, Literal

from raytrain.experiments.data_differences import data_notes
from raytrain.experiments.directions import MAX, MIN, direction_of, metric_of
from raytrain.experiments.lengths import are_equally_long, length_of
from raytrain.experiments.ranking import (
    Group,
    Incomparable,
    by_settings,
    counted,
    is_contender,
    named_measure,
    ranked,
    require_comparable,
    require_direction,
    scores_of,
    sign_of,
)
from raytrain.experiments.runs import OWN_SETTING, SEED_KEYS, ComparedRun, Measure
from raytrain.experiments.verdicts import Entry, gaps_to_first, verdict_on
from raytrain.metrics import METRICS, Record, is_custom, is_of_a_source, is_score
from raytrain.types.comparisons import CODE_KEYS, Comparison, Line, Mean, Overlay, Row, Verdict, name_of
from raytrain.utils import formatting as fmt

MAX_LINES = 8  # as many as colours tell apart
MAX_LABEL = 60
BLOWN_UP = 4  # times the best row's highest loss
_SHAPE = ("model.layers", "model.hidden", "model.heads", "model.kv_heads", "model.ffn", "model.init")


def compare(
    trials: Sequence[ComparedRun],
    curve_of: Callable[[str], Sequence[Record]],
    *,
    is_one_sweep: bool = False,
    metrics: Sequence[str] = (),
    winner_id: str | None = None,
) -> Comparison:
    """Each metric is a column, and the first ranks. `winner_id` is a run that won a halving sweep."""
    measures, refusal = _measures(trials, metrics)
    measure = measures[0]
    groups = by_settings(trials) if refusal else ranked(trials, measure)
    contenders = [] if refusal else [group for group in groups if is_contender(group, measure)]

    settings = _differences([group[0] for group in groups], is_one_sweep)
    labels = _labels(groups, settings)
    keys = list(settings[0]) if settings else []
    rows = [_row(*parts, measures) for parts in zip(groups, labels, settings, strict=True)]
    gaps = gaps_to_first([scores_of(group, measure) for group in contenders])
    for index, gap in enumerate(gaps, start=1):
        rows[index] = replace(rows[index], gap=gap)

    entries = list(map(Entry, rows, groups))
    if refusal:
        verdict = Verdict("refused", f"These runs cannot be ranked: {refusal}.")
    else:
        verdict = verdict_on(entries, measure, winner_id)
    # The first letter is left out, since a note begins with a capital where the refusal has a clause.
    notes = [note for note in data_notes(trials) if note[1:-1] not in verdict.message]
    notes += _column_notes(trials, measures)
    notes += _notes(trials, rows, measure, len(contenders))
    notes += _code_notes(rows, keys)
    notes += _length_notes(entries[len(contenders) :])
    return Comparison(
        measure=measure,
        measures=measures,
        keys=keys,
        rows=rows,
        verdict=verdict,
        notes=notes,
        overlays=_overlays(groups[:MAX_LINES], rows, measure, curve_of),
        metrics=_offered(trials),
        is_by_name=len(rows) > 1 and (not keys or _has_a_hash(keys)),
    )


def _offered(trials: Sequence[ComparedRun]) -> list[Measure]:
    """The results that could rank these runs. Any other metric, such as a timing, can still be asked for."""
    offered = []
    for name in dict.fromkeys(name for each in trials for name in each.others):
        is_result = name in ("test_loss", "test_bpb") or not (name in METRICS or is_of_a_source(name))
        if is_result:
            offered += [name] if direction_of(name) else [MAX + name, MIN + name]
    return offered


def _measures(trials: Sequence[ComparedRun], metrics: Sequence[str]) -> tuple[list[Measure], str | None]:
    """Returns the columns, and why the runs cannot be ranked, if that is so."""
    measures = []
    refusals = []
    wanted: Sequence[str | None] = metrics or [None]
    for metric in wanted:
        try:
            measures.append(named_measure(trials, metric))
        except Incomparable as error:
            refusals.append(str(error))
    if not refusals:
        try:
            require_direction(measures[0])
            require_comparable(trials, measures[0])
        except Incomparable as error:
            refusals.append(str(error))
    return list(dict.fromkeys(measures)) or ["val_loss"], "; ".join(refusals) or None


def _differences(firsts: Sequence[ComparedRun], is_one_sweep: bool) -> list[dict[str, Any]]:
    """For each, the settings that differ, less those that follow from a sweep's overrides or a preset."""

    def varying(tables: Sequence[dict[str, Any]]) -> list[str]:
        keys = dict.fromkeys(key for table in tables for key in table if key not in (*SEED_KEYS, OWN_SETTING))
        return [key for key in keys if len({repr(table.get(key)) for table in tables}) > 1]

    def variants(tables: Sequence[dict[str, Any]], *keys: str) -> int:
        return len({repr([table.get(key) for key in keys]) for table in tables})

    tables = [each.overrides for each in firsts]
    keys = varying(tables)
    if not is_one_sweep or variants(tables, *keys) < len(tables):
        tables = [each.settings for each in firsts]
        keys = varying(tables)
        presets = variants(tables, "model.preset")
        if all(table.get("model.preset") for table in tables):
            keys = [k for k in keys if k not in _SHAPE or variants(tables, "model.preset", k) > presets]
    return [{key: table.get(key) for key in keys} for table in tables]


def _labels(groups: Sequence[Group], settings: Sequence[dict[str, Any]]) -> list[str]:
    """The settings where they are short and hold no hash, or else the names. An id tells equal ones apart."""
    labels = [_spelt(each) for each in settings]
    names = [fmt.shortened(_name_without_seed(group[0]), MAX_LABEL) for group in groups]
    if settings and _has_a_hash(settings[0]):
        labels = [
            name if names.count(name) == 1 else fmt.shortened(f"{name} {label}".strip(), MAX_LABEL)
            for name, label in zip(names, labels, strict=True)
        ]
    elif not all(0 < len(label) <= MAX_LABEL for label in labels):
        labels = names
    uses = Counter(labels)
    return [
        f"{label} ({group[0].id})" if uses[label] > 1 else label
        for label, group in zip(labels, groups, strict=True)
    ]


def _has_a_hash(keys: Iterable[str]) -> bool:
    return any(key in CODE_KEYS or key.endswith(".content") for key in keys)


def _spelt(settings: dict[str, Any]) -> str:
    readable = {key: value for key, value in settings.items() if not _has_a_hash([key])}
    return " ".join(f"{key}={fmt.setting(value)}" for key, value in readable.items())


def _name_without_seed(trial: ComparedRun) -> str:
    """A row stands for all of its seeds, and a sweep ends each member's name with its own."""
    if trial.overrides.keys().isdisjoint(SEED_KEYS):
        return trial.name
    return re.sub(r"[-,]seed=\d+$", "", trial.name)


def _code_notes(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    for key in set(CODE_KEYS).intersection(keys):
        for row in rows[1:]:
            if row.settings[key] != rows[0].settings[key]:
                return [f"Their code differs: `raytrain diff {row.runs[0]} {rows[0].runs[0]}` shows how."]
    return []


def _row(group: Group, label: str, settings: dict[str, Any], measures: Sequence[Measure]) -> Row:
    speakers = counted(group)
    states = "/".join(dict.fromkeys(each.state.value for each in speakers))
    means = {measure: _mean(group, measure) for measure in measures}
    return Row(
        label=label,
        runs=[each.id for each in group],
        settings=settings,
        state="diverged" if any(each.has_diverged for each in group) else states,
        seeds=len({each.seed for each in speakers}),
        score=means[measures[0]].score,
        deviation=means[measures[0]].deviation,
        scores=means,
        gap=None,
        tokens=max(each.tokens for each in speakers),
        min_tokens=min(each.tokens for each in speakers),
        seconds=sum(each.seconds for each in group),
        gpu_hours=sum(each.gpu_hours for each in group),
        parameters=max(each.parameters for each in group),
        run_seeds=[each.seed[0] for each in group],
    )


def _mean(group: Group, measure: Measure) -> Mean:
    """There is none unless every seed has the score, since the row says how many seeds it stands for."""
    scores = list(scores_of(group, measure).values())
    if not all(map(math.isfinite, scores)):
        return Mean(score=None, deviation=None)
    return Mean(
        score=fmean(sign_of(measure) * score for score in scores),
        deviation=stdev(scores) if len(scores) > 1 else None,
    )


def _column_notes(trials: Sequence[ComparedRun], measures: Sequence[Measure]) -> list[str]:
    notes = []
    for measure in measures[1:]:
        try:
            require_comparable(trials, measure)
        except Incomparable as error:
            notes.append(f"The rows cannot be compared in {name_of(measure)}: {error}.")
    for measure in filter(is_score, map(metric_of, measures)):
        lacking = fmt.some_of([each.id for each in trials if measure not in each.others])
        if lacking:
            notes.append(f"The last step of {lacking} has no {name_of(measure)}: `raytrain eval` makes it.")
    return notes


def _length_notes(entries: Sequence[Entry]) -> list[str]:
    """For the rows that take no part in the verdict, which says this of the others."""
    return [
        f"The runs of {row.label} are of unequal length: {length_of(counted(runs))}."
        for row, runs in entries[:MAX_LINES]
        if row.score is not None and not are_equally_long(counted(runs))
    ]


def _notes(trials: Sequence[ComparedRun], rows: Sequence[Row], measure: Measure, finishers: int) -> list[str]:
    notes = []
    if measure == "val_bpb" and _tokenizers_differ(trials):
        notes.append("The tokenizers differ, so the score is bits per byte.")
    if any(each.is_command for each in trials):
        notes.append(
            "A command's scores are those that it printed. Check that all were scored on the same data."
        )
    diverged = sum(each.has_diverged for each in trials)
    if diverged:
        notes.append(f"{fmt.plural(diverged, 'run')} diverged. A setting with such a run ranks last.")
    short = sum(not (each.is_complete or each.has_diverged) for each in trials)
    if short:
        notes.append(f"The verdict leaves out {fmt.plural(short, 'run')}, unfinished or ended early.")
    if finishers > 2 and any(row.gap and row.gap.method for row in rows):
        notes.append(f"The intervals are widened for picking the best of {finishers}.")
    if len(rows) > MAX_LINES:
        notes.append(f"The curves are those of the first {MAX_LINES} rows of {len(rows)}.")
    return notes


def _overlays(
    groups: Sequence[Group],
    rows: Sequence[Row],
    measure: Measure,
    curve_of: Callable[[str], Sequence[Record]],
) -> list[Overlay]:
    curves = []
    for group in groups:
        runs = counted(group)
        # Timed seeds end at different steps, and the one that got furthest would flatter its row.
        choose = median_low if all(each.time_in_steps for each in runs) else max
        tokens = choose([each.tokens for each in runs])
        curves.append([curve_of(each.id) for each in runs if each.tokens == tokens])
    overlays = []
    axis: Literal["tokens", "step"] = "step" if any(group[0].is_command for group in groups) else "tokens"
    # A training loss is for each token, so it cannot be overlaid across tokenizers.
    has_loss = metric_of(measure) != "loss" and not _tokenizers_differ([group[0] for group in groups])
    for metric in (measure, "loss") if has_loss else (measure,):
        lines = [
            _line(row.label, each, metric_of(metric), axis, group[0])
            for row, each, group in zip(rows, curves, groups, strict=False)
        ]
        peaks = [max(value for _, value in line.points) for line in lines if line.points]
        if peaks:
            tame = [peak for peak in peaks if peak <= BLOWN_UP * abs(peaks[0]) or sign_of(metric) < 0]
            is_verbatim = is_score(metric_of(metric)) or is_custom(metric_of(metric))
            title = name_of(metric) if is_verbatim else name_of(metric).capitalize()
            overlays.append(Overlay(metric, title, lines, max(tame) + 0.02 * abs(max(tame)), axis))
    return overlays


def _tokenizers_differ(trials: Sequence[ComparedRun]) -> bool:
    return len({each.tokenizer for each in trials if each.tokenizer}) > 1


def _line(label: str, curves: Sequence[Sequence[Record]], metric: str, axis: str, trial: ComparedRun) -> Line:
    """Only where every seed has a value, since a mean over fewer would jump."""
    seeds = [
        {each.get(axis) or 0: value for each in curve if (value := each.get(metric)) is not None}
        for curve in curves
    ]
    values = {x: [seed[x] for seed in seeds] for x in seeds[0] if all(x in seed for seed in seeds)}
    band = [(min(each), max(each)) for each in values.values()] if len(seeds) > 1 else []
    return Line(label, [(x, fmean(each)) for x, each in values.items()], band, _factors(curves, axis, trial))


def _factors(curves: Sequence[Sequence[Record]], axis: str, trial: ComparedRun) -> dict[str, float]:
    """Time is that of its steps at their mean pace, so it has no start, pause or validation."""
    last = next((each for each in reversed(curves[0]) if each.get("step") and each.get(axis)), None)
    if not last:
        return {axis: 1.0}
    steps = float(last["step"] or 0) / float(last[axis] or 1)
    paces = [pace for curve in curves for each in curve[1:] if (pace := each.get("step_ms"))]
    factors = {axis: 1.0, "step": steps} | ({"seconds": steps * fmean(paces) / 1000} if paces else {})
    return factors | ({"flops": trial.flops / trial.tokens} if axis == "tokens" and trial.tokens else {})
