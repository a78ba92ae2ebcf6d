"""Files scores under the names that were asked for, with their folders' means, and reads them back."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from raytrain.evaluation.measures import difference, main_metric, mean_of
from raytrain.store import Store
from raytrain.store.results.scores import StoredScore
from raytrain.types.runs import EVALUATION
from raytrain.types.scores import (
    Difference,
    Measured,
    PinnedMean,
    PinnedModel,
    PinnedTask,
    Score,
    Scores,
    Scoring,
    TrainingOverlap,
    is_higher_better,
)
from raytrain.utils.formatting import plural

MAX_COMPARED = 20  # models that are compared with the best one on a task


def still_to_score(store: Store, job: str, only: int | None = None) -> list[tuple[int, PinnedTask]]:
    """Reuses every score that is known by now, and returns the rest, each as a model's number and a task.

    `only` limits it to the model with that number. Call it in a transaction.
    """
    scoring = store.scores.scoring_of(job)
    assert scoring
    numbers = range(len(scoring.models)) if only is None else [only]
    remaining = []
    for number in numbers:
        for task in scoring.tasks:
            if store.scores.get(job, number, task.digest, task.label):
                continue
            known = store.scores.known(scoring.models[number], task)
            if known:
                reused = Measured(replace(known.score, reused=True), known.items)
                keep_result(store, job, scoring, number, task, reused)
            else:
                remaining.append((number, task))
    return remaining


def keep_result(
    store: Store, job: str, scoring: Scoring, number: int, task: PinnedTask, measured: Measured
) -> None:
    """Stores a score with the evaluation, and with the run that made the model. Call it in a transaction."""
    model = scoring.models[number]
    _keep(store, job, number, model, task.digest, _filed(measured, task, scoring.overlaps.get(model.name)))
    for mean, averaged in _means_completed_by(
        task, scoring, lambda part: store.scores.get(job, number, part.digest, part.label)
    ):
        _keep(store, job, number, model, mean.digest, averaged)
    store.runs.set_step(job, store.scores.count(job))


def _keep(store: Store, job: str, number: int, model: PinnedModel, digest: str, measured: Measured) -> None:
    measured = Measured(replace(measured.score, model=model.name, step=model.step), measured.items)
    store.scores.add(job, number, digest, model.digest, measured)
    if model.step is not None and store.runs.exists(model.name):
        run_score = store.scores.add_to_run(model.name, model.step, digest, model.digest, measured)
        tokens = model.step * store.runs.size(model.name).tokens_per_step
        store.curves.annotate(model.name, {"step": model.step, "tokens": tokens} | run_score.as_record)
        store.archiving.note_change(model.name)


def keep_own_result(
    store: Store, run_id: str, step: int, task: PinnedTask, measured: Measured
) -> list[Score]:
    """For a run that scores itself. Returns the score as it was filed, and any mean that it completes."""
    scoring = store.scores.scoring_of(run_id)
    assert scoring
    scores = [store.scores.add_to_run(run_id, step, task.digest, None, _filed(measured, task, None))]
    for mean, averaged in _means_completed_by(
        task, scoring, lambda part: store.scores.get(run_id, step, part.digest)
    ):
        scores.append(store.scores.add_to_run(run_id, step, mean.digest, None, averaged))
    return scores


def _filed(measured: Measured, task: PinnedTask, overlap: TrainingOverlap | None) -> Measured:
    """A score that is reused may have been made under another name, or for a copy of the weights."""
    notes = list(task.departures)
    if measured.score.joined_in_a_token:
        notes.append(
            f"In {plural(measured.score.joined_in_a_token, 'item')}, a token holds both the context's end "
            "and the answer's start. It is scored with the answer, and lm-eval would lose its letters."
        )
    if measured.score.asked_as:
        way = "through the chat template" if measured.score.asked_as == "chat" else "as plain text"
        notes.append(f"The prompts were given {way}.")
    if measured.score.cut_off:
        notes.append(f"The limit on tokens cut off {plural(measured.score.cut_off, 'answer')}.")
    if overlap and overlap.note:
        notes.append(overlap.note)
    seen = overlap.items.get(task.digest) if overlap else None
    score = replace(measured.score, task=task.name, label=task.label, notes=notes, seen_in_training=seen)
    return Measured(score, measured.items)


def _means_completed_by(
    task: PinnedTask, scoring: Scoring, result_of: Callable[[PinnedTask], Measured | None]
) -> Iterator[tuple[PinnedMean, Measured]]:
    by_label = {each.label: each for each in scoring.tasks}
    for mean in scoring.means:
        if task.label not in mean.parts:
            continue
        results: list[Measured] = []
        for label in reversed(mean.parts):  # The last is most likely to be missing.
            result = result_of(by_label[label])
            if result is None:
                break
            results.insert(0, result)
        else:
            yield mean, mean_of(results, mean)


def scores_of(store: Store, run_id: str) -> Scores:
    """Returns a run's scores. For an evaluation of several models, it also compares them on each task."""
    stored = store.scores.of(run_id)
    differences = []
    if store.runs.kind(run_id) == EVALUATION:
        for label in dict.fromkeys(each.score.label for each in stored):
            on_the_task = [each for each in stored if each.score.label == label]
            differences += _differences_from_the_best(store, run_id, on_the_task)
    scored_runs = {each.score.model for each in stored if each.score.step is not None}
    names = {run: store.views.get(run).name for run in scored_runs if store.runs.exists(run)}
    results = [replace(each.score, name=names.get(each.score.model)) for each in stored]
    return Scores(results, differences)


def _differences_from_the_best(store: Store, job: str, stored: Sequence[StoredScore]) -> list[Difference]:
    """Compares the best model on a task with each other one. A run counts with its last scored step."""
    complete = [each for each in stored if None not in each.score.metrics.values()]
    ranking = [list(steps)[-1] for _, steps in groupby(complete, key=lambda each: each.score.model)]
    if len(ranking) < 2:
        return []
    metric = main_metric(ranking[0].score)
    ranking.sort(key=lambda each: each.score.metrics[metric] or 0, reverse=is_higher_better(metric))
    best, *others = (
        store.scores.get(job, each.number, each.task, each.score.label)
        for each in ranking[: 1 + MAX_COMPARED]
    )
    differences = []
    for other in others:
        assert best and other
        found = difference(best, other, metric, (title_of(best.score), title_of(other.score)))
        if found:
            differences.append(found)
    return differences


def title_of(score: Score) -> str:
    """Names a score's model. A folder goes by its last part, since an upload's full path is the service's."""
    name = re.sub(r"^/.*/(?=[^/]+$)", "", score.model)
    return name if score.step is None else f"{name}@{score.step}"
