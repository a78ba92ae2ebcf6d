"""Makes runs' settings equal where they mean the same, and different where one name had two contents."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raytrain.experiments.ranking import by_settings
from raytrain.experiments.runs import ComparedRun

PREPARATION_KEY = "preparation"


def settled(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    return _with_variants(_with_contents(_with_autos_resolved(trials)))


def _with_autos_resolved(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    """Only to a value that another run states, so that the seeds of one `auto` stay together."""
    stated = {(key, repr(value)) for each in trials for key, value in each.settings.items()}

    def same_as_stated(trial: ComparedRun) -> dict[str, object]:
        left_open = (key for key in trial.resolved if trial.settings.get(key, "auto") == "auto")
        return {key: trial.resolved[key] for key in left_open if (key, repr(trial.resolved[key])) in stated}

    return [replace(each, settings=each.settings | same_as_stated(each)) for each in trials]


def _with_contents(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    """A hash is a setting only where the name does not tell."""
    contents = {trial.id: _contents_of(trial) for trial in trials}
    found = defaultdict[tuple[str, str], set[Any]](set)
    for trial in trials:
        for key, value in contents[trial.id].items():
            stem = key.removesuffix(".content")
            names = [trial.settings.get(stem + end) for end in ("", ".path", ".hub", ".builtin")]
            found[key, repr(names)].add(value)
    unclear = sorted({key for (key, _), values in found.items() if len(values) > 1})

    added = defaultdict[str, dict[str, Any]](dict)
    for group in by_settings(trials):
        for key in unclear:
            # A seed that is not pinned yet, or lacks a task's score, stays with the others if those agree.
            known = {contents[trial.id][key] for trial in group if key in contents[trial.id]}
            shared = known.pop() if len(known) == 1 else None
            for trial in group:
                added[trial.id][key] = contents[trial.id].get(key, shared)
    return [replace(trial, settings=trial.settings | added[trial.id]) for trial in trials]


def _contents_of(trial: ComparedRun) -> dict[str, Any]:
    hashes = {data.key: data.hash for data in trial.data} | trial.contents
    contents: dict[str, Any] = {f"{key}.content": value for key, value in hashes.items()}
    versions = [data.preparation for data in trial.data if data.preparation]
    if versions:
        contents[PREPARATION_KEY] = min(versions)
    return contents


def _with_variants(trials: Sequence[ComparedRun]) -> list[ComparedRun]:
    """The keys that decide what can be ranked also decide the rows, even where no setting shows why."""
    variants = {}
    for group in by_settings(trials):
        numbers: dict[object, int] = {}
        for trial in group:
            if trial.validation is not None:
                sources = tuple(data.identity for data in trial.data if data.use != "task")
                identity = (trial.validation, trial.test, trial.tokenizer, sources)
                variants[trial.id] = numbers.setdefault(identity, len(numbers))
    return [replace(trial, variant=variants.get(trial.id, 0)) for trial in trials]
