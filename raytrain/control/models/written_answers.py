"""Finds the answers that a model wrote for one of its scores."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from raytrain.errors import BadInput, Forbidden, NotFound
from raytrain.evaluation.answers import answers_in
from raytrain.store import Store
from raytrain.store.results.scores import StoredScore
from raytrain.types.scores import Score, WrittenAnswers
from raytrain.types.users import Caller
from raytrain.utils.formatting import some_of


def chosen_score(
    store: Store, run_id: str, task: str | None, model: str | None, step: int | None
) -> StoredScore:
    """The task and the model may be left out where there is only one, and the step for the last."""
    stored = [each for each in store.scores.of(run_id) if each.score.asked_as]
    if not stored:
        raise NotFound(f"run {run_id} has no score of written answers")
    if task not in {each.score.label for each in stored}:
        stored = _only(stored, "task", task, lambda score: [score.label, score.task])
    else:
        stored = [each for each in stored if each.score.label == task]
    stored = _only(stored, "model", model, lambda score: _names_of(store, score))
    if step is None:
        return stored[-1]
    return _only(stored, "step", str(step), lambda score: [str(score.step)])[-1]


def _only(
    stored: list[StoredScore], what: str, wanted: str | None, names_of: Callable[[Score], list[str]]
) -> list[StoredScore]:
    """Those of one task, model or step. The first of its names is the one that tells it from all others."""

    def listed(scores: list[StoredScore]) -> list[str]:
        return list(dict.fromkeys(names_of(each.score)[0] for each in scores))

    matching = [each for each in stored if wanted is None or wanted in names_of(each.score)]
    if not matching:
        raise NotFound(f'it has no written answers for the {what} "{wanted}", only {some_of(listed(stored))}')
    if len(listed(matching)) > 1:
        raise BadInput(f"name one {what}: {some_of(listed(matching))}")
    return matching


def _names_of(store: Store, score: Score) -> list[str]:
    if score.step is None:
        return [score.model, PurePosixPath(score.model).name]
    return (
        [score.model, store.views.get(score.model).name] if store.runs.exists(score.model) else [score.model]
    )


def answers_of(
    store: Store, run_id: str, chosen: StoredScore, caller: Caller, *, only_wrong: bool, part: slice
) -> WrittenAnswers:
    # An admin may score a member's run on items that the member is not to see.
    if not (caller.is_admin or store.scores.has_given(str(caller.name), chosen.task)):
        raise Forbidden(
            f"no run or evaluation of yours has the task {chosen.score.task}, so only admins read its items"
        )
    measured = store.scores.get(run_id, chosen.number, chosen.task, chosen.score.label)
    assert measured
    answers = [each for each in answers_in(measured) if not (only_wrong and each.is_right)]
    score = chosen.score
    if score.step is not None and store.runs.exists(score.model):
        score = replace(score, name=store.views.get(score.model).name)
    return WrittenAnswers(score, len(answers), answers[part])
